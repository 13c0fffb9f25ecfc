"""What describes a model and its training, and the published recipes as presets."""

import dataclasses
import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

MAX_VOCABULARY = 1_000_000
_LARGEST_FLOAT = 3e38  # that float32 holds
_MOST_LAYERS = 100  # and rounds of a Mogrifier cell, which are modules too
CELL_ALIASES = {"lstm": "BasicLSTMCell", "gru": "GRUCell", "rnn": "BasicRNNCell"}
PLAIN_LSTM_CELLS = ("BasicLSTMCell", "LSTMCell", "LSTMBlockCell")
LSTM_CELLS = (*PLAIN_LSTM_CELLS, "LayerNormBasicLSTMCell", "MogrifierLSTMCell", "SLSTMCell")
BUILT_IN_CELLS = (
    *LSTM_CELLS,
    "GRUCell",
    "CudnnCompatibleGRUCell",
    "MinGRUCell",
    "BasicRNNCell",
    "IndRNNCell",
)


def option(default: Any, help: str, **limits: Any) -> Any:
    """A field with its help text and `choices`, or any of the limits `ge`, `gt` and `le`."""
    return field(default=default, metadata={"help": help, **limits})


@dataclass(frozen=True)
class Config:
    """The fields of TensorFlow's Penn Treebank tutorial, and what other texts and cells need.

    A folder that lacks a field gets the default here, so defaults never change: recipes are presets.
    """

    # Text
    tokens: str = option(
        "word",
        "what the model predicts; 'auto' is bpe for raw text, and word for text that is cut into words; "
        "'verbatim' is the characters of imported models",
        choices=("auto", "word", "char", "bpe", "verbatim"),
    )
    lowercase: bool = option(False, "lower-case all text")
    split_punctuation: bool = option(False, "make each punctuation mark a word")
    keep_whitespace: bool = option(False, "indentation and tabs are part of the text, as in source code")
    spoken: bool = option(False, "read prose as transcripts: sentences, in lower case, without punctuation")
    # 1 has subwords without bytes, takes <UNK> for a word, and lower-cases İ to two characters.
    tokenizer_version: int = field(default=2, metadata={"ge": 1, "le": 2})
    # False for an imported model that never saw a line end. Its <eos> only starts a text.
    line_ends: bool = True
    vocab_size: int | None = option(
        None, "keep at most this many tokens (default: all; for bpe, by the text)", ge=2, le=MAX_VOCABULARY
    )
    min_count: int | None = option(
        None, "rarer tokens become <unk> (default: 2, or 1 if the text already has <unk>)", ge=1
    )
    context: str = option(
        "stream", "'sentence' resets the state at each line", choices=("stream", "sentence")
    )

    # Model
    cell: str = option("BasicLSTMCell", "lstm, gru, rnn, a built-in cell's name, or your own as module:Class")
    cell_args: dict[str, Any] = field(
        default_factory=dict, metadata={"help": "keyword arguments of the cell, as a JSON object"}
    )
    forget_bias: float = option(0.0, "added to the forget gate of built-in LSTM cells")
    num_layers: int = option(2, "stacked cells", ge=1, le=_MOST_LAYERS)
    hidden_size: int = option(200, "units in each cell", ge=1)
    embedding_size: int | None = option(None, "default: hidden_size; 0 means one-hot input", ge=0)
    tie_embeddings: bool = option(False, "use the embedding as the output layer's weights too")
    recency: bool = option(False, "make recent words likelier; for one layer with tied embeddings")
    init_scale: float = option(0.1, "weights start uniform in ± this", ge=0)
    init: str = option(
        "tutorial",
        "'unigram' starts the output bias at the tokens' log frequency, and the cells at their own weights",
        choices=("tutorial", "unigram"),
    )

    # Fitted after training, with `calibrate`. `infer.cache` has the equations.
    softmax_temperature: float = field(default=1.0, metadata={"ge": 0.1, "le": 10})
    cache_size: int = field(default=0, metadata={"ge": 0, "le": 1 << 14})
    cache_sharpness: float = field(default=0.0, metadata={"ge": 0, "le": 30})  # so that weights stay finite
    cache_fit: float = field(default=0.0, metadata={"ge": 0, "le": 20})
    cache_surprise: float = field(default=0.0, metadata={"ge": 0, "le": 15})
    cache_rise: float = field(default=0.0, metadata={"ge": -1, "le": 1})
    cache_fade: float = field(default=0.0, metadata={"ge": 0, "le": 20})
    cache_gain: float = field(default=1.0, metadata={"ge": 0.3, "le": 1})
    cache_bias: float = field(default=0.0, metadata={"ge": -100, "le": 100})

    # Training
    batch_size: int = option(20, "rows in a step, over all processes together", ge=1)
    num_steps: int = option(20, "tokens in a row of a step", ge=1)
    line_resets: bool = option(
        False, "start a window from a zero state if it starts a line, as scoring and sampling do"
    )
    keep_prob: float = option(1.0, "share that dropout keeps of embedding and layer outputs", gt=0, le=1)
    state_keep_prob: float = option(
        1.0, "share that dropout keeps of the output that an LSTM feeds back, one mask a window", gt=0, le=1
    )
    softmax_samples: int = option(
        0, "train the softmax on the step's own tokens and this many more; 0 means on all", ge=0
    )
    optimizer: str = option(
        "sgd", "'muon' comes with AdamW and RMSprop for what is no matrix of a cell", choices=("sgd", "muon")
    )
    weight_decay: float = option(0.0, "of the optimizer muon", ge=0)
    learning_rate: float = option(1.0, "the learning rate before it declines", ge=0)
    schedule: str = option(
        "tutorial",
        "'tutorial' follows max_epoch and lr_decay; 'linear' warms up, holds, and declines to 0",
        choices=("tutorial", "linear"),
    )
    lr_decay: float = option(0.5, "factor on the learning rate for each epoch after max_epoch", gt=0)
    max_epoch: int = option(4, "epochs at the initial learning rate", ge=0)
    max_max_epoch: int = option(13, "epochs in all", ge=1)
    max_steps: int | None = option(None, "stop after this many steps in all", ge=0)
    minutes: float | None = option(None, "fit the run and its schedule into this time", gt=0)
    max_grad_norm: float = option(5.0, "gradients are clipped to this global norm", gt=0)
    calibrate: bool = option(False, "at the end, fit a softmax temperature and a neural cache on validation")
    seed: int = option(0, "seed of the initial weights and of dropout", ge=0, le=2**32 - 1)
    precision: str = option(
        "float32", "type of the operands of matrix products", choices=("float32", "bfloat16", "float16")
    )
    rnn_mode: str = option(
        "auto",
        "basic: the plain loop; block: compiled; cudnn: PyTorch's LSTM kernel; auto: compiled if possible",
        choices=("auto", "basic", "block", "cudnn"),
    )

    def __post_init__(self) -> None:
        for spec in dataclasses.fields(self):
            _check(spec, getattr(self, spec.name))
        object.__setattr__(self, "cell", CELL_ALIASES.get(self.cell.lower(), self.cell))
        if self.imports_code and not {".", ":"} & set(self.cell):
            raise ValueError(
                f"There is no built-in cell {self.cell!r}. Choose from "
                f"{', '.join([*CELL_ALIASES, *BUILT_IN_CELLS])}, or name your own as module:Class."
            )
        _check_cell_args(self)
        if self.keep_whitespace and (self.tokens == "word" or self.split_punctuation):
            raise ValueError(
                "Words and split punctuation lose the white space that keep_whitespace asks for. "
                "Use --tokens bpe or --tokens char, without --split-punctuation."
            )
        if self.spoken and (
            self.tokens in ("char", "verbatim") or self.keep_whitespace or self.split_punctuation
        ):
            raise ValueError(
                "spoken keeps nothing but words, so it goes with --tokens bpe or word, and without "
                "--keep-whitespace and --split-punctuation."
            )
        if not self.line_ends and (self.tokens != "word" or self.embedding_size == 0):
            raise ValueError("Only an imported model of words with an embedding can do without line_ends.")
        if self.cache_size and self.context == "sentence":
            raise ValueError("A model with context 'sentence' has no cache. Set cache_size to 0.")
        if self.tie_embeddings and self.embedding_size == 0:
            raise ValueError(
                "One-hot input (embedding_size 0) leaves no embedding to tie. Drop one of the two."
            )
        if self.state_keep_prob < 1 and not self.can_drop_state:
            raise ValueError(
                "state_keep_prob needs a built-in LSTM cell with a tuple state, and not rnn_mode cudnn. "
                "Set it to 1."
            )
        plain_lstm = self.cell in PLAIN_LSTM_CELLS and not (self.cell_args or self.recency)
        if self.rnn_mode == "cudnn" and not (plain_lstm and self.context == "stream"):
            raise ValueError(
                "rnn_mode cudnn runs only a plain LSTM with context 'stream'. Use rnn_mode auto."
            )

    @property
    def embedding_width(self) -> int:
        """0 for one-hot input."""
        return self.hidden_size if self.embedding_size is None else self.embedding_size

    @property
    def can_drop_state(self) -> bool:
        """Other cells keep their memory in the state that they feed back, where dropout would compound."""
        paired = self.cell in LSTM_CELLS and self.cell_args.get("state_is_tuple", True)
        return bool(paired) and self.rnn_mode != "cudnn"

    @property
    def imports_code(self) -> bool:
        """Whether the cell is a user's own, so that building the model runs their module."""
        return self.cell not in BUILT_IN_CELLS

    def replace(self, /, **changes: Any) -> "Config":
        """A copy with some fields changed; a misspelled name gets a suggestion."""
        names = [spec.name for spec in dataclasses.fields(self)]
        for name in changes.keys() - set(names):
            close = difflib.get_close_matches(name, names, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The fields are {', '.join(names)}."
            raise ValueError(f"The config has no field {name!r}. {hint}")
        return dataclasses.replace(self, **changes)


CACHE_FIELDS = {spec.name: spec.metadata for spec in dataclasses.fields(Config) if spec.name[:6] == "cache_"}


def field_type(spec: dataclasses.Field[Any]) -> Any:
    """The class of a field's values, None aside."""
    return dict if get_origin(spec.type) is dict else (get_args(spec.type) or [spec.type])[0]


def _check(spec: dataclasses.Field[Any], value: Any) -> None:
    if value is None and spec.default is None:
        return
    kind, limits = field_type(spec), {k: v for k, v in spec.metadata.items() if k in ("ge", "gt", "le")}
    if choices := spec.metadata.get("choices"):
        _validate(spec.name, value, Literal[choices], f" Choose from {', '.join(choices)}.")
    else:
        _validate(spec.name, value, _bounded(kind, **limits))


def _bounded(kind: type, **limits: Any) -> Any:
    if kind is float:  # NaN fails any limit
        limits = {"le": _LARGEST_FLOAT, **({} if "gt" in limits else {"ge": -_LARGEST_FLOAT}), **limits}
    return Annotated[kind, msgspec.Meta(**limits)]


def _validate(name: str, value: Any, kind: Any, remedy: str = "") -> None:
    try:
        msgspec.convert(float(value) if isinstance(value, float) else value, kind)  # NumPy's floats too
    except msgspec.ValidationError as error:
        raise ValueError(f"{name} cannot be {value!r:.60}. {error}.{remedy}") from None


def _check_cell_args(config: Config) -> None:
    if config.imports_code:
        try:
            json.dumps(config.cell_args, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"cell_args are saved as JSON, so they must be plain and finite: {error}."
            ) from None
        return
    for name, value in config.cell_args.items():
        special = {"activation": str | None, "rounds": _bounded(int, le=_MOST_LAYERS)}
        _validate(f"{name} in cell_args", value, special.get(name, bool | _bounded(float) | None))


# `fitting.presets.fit` completes this as `fast`, `good` or `best`, when the text has been read.
_SIZED = {
    "tokens": "auto",
    "num_layers": 1,
    "forget_bias": 1.0,
    "init": "unigram",
    "init_scale": 0.2,
    "batch_size": 32,
    "num_steps": 32,
    "line_resets": True,
    "softmax_samples": 256,
    "optimizer": "muon",
    "learning_rate": 0.03,
    "schedule": "linear",
    "calibrate": True,
}

# Those of TensorFlow's Penn Treebank tutorial, after Zaremba et al. (2014).
TUTORIAL_PRESETS = ("small", "medium", "large", "test")

PRESETS: dict[str, Mapping[str, Any]] = {
    "fast": _SIZED,
    "good": _SIZED,
    "best": _SIZED,
    "small": {},
    "medium": {
        "hidden_size": 650,
        "num_steps": 35,
        "keep_prob": 0.5,
        "init_scale": 0.05,
        "max_epoch": 6,
        "max_max_epoch": 39,
        "lr_decay": 0.8,
    },
    "large": {
        "hidden_size": 1500,
        "num_steps": 35,
        "keep_prob": 0.35,
        "init_scale": 0.04,
        "max_grad_norm": 10.0,
        "max_epoch": 14,
        "max_max_epoch": 55,
        "lr_decay": 1 / 1.15,
    },
    "char": {
        "tokens": "char",
        "line_resets": True,
        "embedding_size": 64,
        "hidden_size": 256,
        "num_layers": 1,
        "batch_size": 16,
        "num_steps": 50,
        "learning_rate": 0.4,
        "keep_prob": 0.9,
        "max_epoch": 4,
        "max_max_epoch": 8,
    },
    "demo": {
        "split_punctuation": True,
        "line_resets": True,
        "num_layers": 1,
        "tie_embeddings": True,
        "keep_prob": 0.6,
        "max_epoch": 8,
        "max_max_epoch": 12,
    },
    "test": {
        "num_layers": 1,
        "hidden_size": 2,
        "num_steps": 2,
        "max_grad_norm": 1.0,
        "max_epoch": 1,
        "max_max_epoch": 1,
    },
}
