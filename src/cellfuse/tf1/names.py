"""What a checkpoint's variable names mean, in any of TensorFlow's three eras.

Up to 0.12: `MultiRNNCell/Cell0/GRUCell/Gates/Linear/Matrix`. In 1.0 and 1.1:
`multi_rnn_cell/cell_0/gru_cell/gates/weights`. Since then the same with `kernel`.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

_SLOT = re.compile(
    r"(.*/)?(beta[12]_power|(Adam|AdamW|AdaMax|LazyAdam|Nadam|(Proximal)?Adagrad|AdagradDA|Adadelta|Momentum"
    r"|RMSProp|Ftrl|ExponentialMovingAverage)|adam_[mv])(_\d+)?|.*/\.OPTIMIZER_SLOT/.*"
)
_ALIASES = {
    "matrix": "kernel",
    "weights": "kernel",
    "w": "kernel",
    "biases": "bias",
    "b": "bias",
    "w_p": "projection/kernel",
    "wci": "w_i_diag",
    "wcf": "w_f_diag",
    "wco": "w_o_diag",
    "w_ru": "gates/kernel",
    "b_ru": "gates/bias",
    "w_c": "candidate/kernel",
    "b_c": "candidate/bias",
}
_SHARD = re.compile(r"(.*\b(?:w|w_p|matrix|weights|kernel))(?:_|/part_)(\d+)")
_STACK = re.compile(r"multi_?rnn_?cell(_\d+)?", re.IGNORECASE)
_LAYER = re.compile(r"cell_?(\d+)", re.IGNORECASE)
_CELL = re.compile(r"(\w+cell(v2)?|lstm_?block_?wrapper)(_\d+)?", re.IGNORECASE)

# TensorFlow's cells by their scope, in lower case without underscores, and the cell here that equals each.
CLASSES = {
    "basicrnncell": "BasicRNNCell",
    "basiclstmcell": "BasicLSTMCell",
    "lstmcell": "LSTMCell",
    "lstmblockcell": "LSTMCell",
    "lstmblockwrapper": "LSTMCell",
    "lstmfusedcell": "LSTMCell",
    "cudnncompatiblelstmcell": "LSTMCell",
    "layernormbasiclstmcell": "LayerNormBasicLSTMCell",
    "grucell": "GRUCell",
    "grublockcell": "GRUCell",
    "grublockcellv": "GRUCell",
    "cudnncompatiblegrucell": "CudnnCompatibleGRUCell",
}


@dataclass
class Layer:
    """One cell's variables."""

    scope: str  # in full, such as "rnn/multi_rnn_cell/cell_0/basic_lstm_cell"
    # Today's name within the cell -> the checkpoint's names. Several are blocks of rows, in order.
    variables: dict[str, list[str]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.scope.rpartition("/")[2]

    @property
    def cell_class(self) -> str | None:
        return CLASSES.get(re.sub(r"[_\d]", "", self.name.lower()))

    @property
    def from_cudnn(self) -> bool:
        return self.name.lower().startswith("cudnn")


Stack = dict[tuple[int, ...], Layer]  # by position: () for a bare cell, (1,) for a stack's second cell


def is_slot(name: str, names: Collection[str] = ()) -> bool:
    """Whether an optimiser made this variable. One with a name of its own hangs below another variable."""
    return bool(_SLOT.fullmatch(name)) or name.rpartition("/")[0] in names


def model_variables(names: Collection[str]) -> list[str]:
    return [name for name in names if not is_slot(name.removesuffix(":0"), names)]


def find_cells(names: Iterable[str]) -> list[str]:
    """The full scope of each outermost cell or stack, such as `rnn/multi_rnn_cell`."""
    roots = set()
    for name in names:
        scopes = name.split("/")[:-1]
        # A user's scope may also end in "cell", so TensorFlow's own names come first.
        ends = [i for i, scope in enumerate(scopes) if _STACK.fullmatch(scope) or Layer(scope).cell_class]
        ends += [i for i, scope in enumerate(scopes) if _CELL.fullmatch(scope)][-1:]
        stacks = [i for i in ends if _STACK.fullmatch(scopes[i])]
        if ends:
            roots.add("/".join(scopes[: (stacks or ends)[0] + 1]))
    return sorted(roots, key=natural_order)


def read_stack(names: Iterable[str], root: str) -> Stack:
    """Sort the variables below `root` into layers, under today's names."""
    stack: Stack = {}
    for name in sorted(names, key=natural_order):
        if root and not name.startswith(root + "/"):
            continue
        parts = name.removesuffix(":0")[len(root) :].strip("/").split("/")
        scopes, position = [root], tuple[int, ...]()
        while len(parts) > 1 and (index := _LAYER.fullmatch(parts[0])):
            position = (*position, int(index[1]))
            scopes.append(parts.pop(0))
            if len(parts) > 1 and not _LAYER.fullmatch(parts[0]):
                scopes.append(parts.pop(0))
        layer = stack.setdefault(position, Layer("/".join(scopes)))
        # Old versions put "Linear", and some the cell's name again, before the variable's.
        inner = "/".join(part.lower() for part in parts if part not in ("Linear", "linear", layer.name))
        shard = _SHARD.fullmatch(inner)
        scope, slash, leaf = (shard[1] if shard else inner).rpartition("/")
        today = scope + slash + _ALIASES.get(leaf, leaf)
        # A second spelling of a variable stays under its own name, where it counts as left over.
        layer.variables.setdefault(name if today in layer.variables and not shard else today, []).append(name)
    return dict(sorted(stack.items()))


def natural_order(name: str) -> list[tuple[int, str]]:
    """Sorts cell_10 after cell_9."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", name)]
