"""What only a checkpoint's graph knows about a model: forget bias, activation, clipping, row order.

The nodes are found by following the data from a cell's kernel, since their names vary with the version.
"""

import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .messages import Damage, parse
from .names import Layer
from .table import blaming
from .tensors import STORED, values_of

COPIES = {"Identity", "ReadVariableOp", "Enter", "RefEnter", "Switch", "RefSwitch", "Cast"}
CONCATS, ADDS, _CLIPS = {"Concat", "ConcatV2"}, {"Add", "AddV2"}, {"Minimum", "ClipByValue"}
_BLOCKS = {"LSTMBlockCell", "BlockLSTM"}
ACTIVATIONS = {
    *("Tanh", "Sigmoid", "Relu", "Relu6", "LeakyRelu"),
    *("Elu", "Selu", "Softplus", "Softsign", "Maximum"),
}
SCALINGS, _MASKS = {"Mul", "RealDiv", "Div"}, {"Floor", "GreaterEqual"}
_PRODUCTS, _STEP_ENDS = {"MatMul", *_BLOCKS}, {"NextIteration", "Shape"}
_GRADIENT = re.compile(r"(^|/)gradients(_\d+)?/")
_ENDS = _PRODUCTS | _STEP_ENDS | ACTIVATIONS


def read_graph(prefix: Path) -> "Graph | None":
    """The graph that was saved with a checkpoint or a SavedModel's variables, if any."""
    meta, model = Path(f"{prefix}.meta"), prefix.absolute().parent.parent / "saved_model.pb"
    path = model if prefix.name == "variables" and model.is_file() else meta
    if not path.is_file():
        return None
    with blaming(path):
        data = path.read_bytes()
        metas = [parse("MetaGraph", data)] if path == meta else parse("SavedModel", data).meta_graphs
        if not metas or not metas[0].graph_def.node:
            raise Damage("it holds no graph")
    return Graph(path, metas[0].graph_def.node)


class Graph:
    def __init__(self, path: Path, nodes: Iterable[Any]) -> None:
        self.path = path
        self.nodes = {node.name: node for node in nodes if not _GRADIENT.search(node.name)}
        self.ops = {node.op for node in self.nodes.values()}
        self.users = defaultdict(list)  # by node name, and by "name:output"
        for node in self.nodes.values():
            for tensor in node.input:
                name, _, output = tensor.partition(":")
                self.users[name].append(node)
                self.users[f"{name}:{output or 0}"].append(node)

    def __str__(self) -> str:
        return str(self.path)

    def is_dealt(self, name: str) -> bool:
        """By default, embedding_lookup deals ids out to a table's partitions in turn, like cards."""
        lookup = self.after([f"{name}/part_0"], {"Gather", "GatherV2", "ResourceGather"}, COPIES)
        dealer = lookup and self.source(lookup, 1)
        rule = dealer and dealer.op == "DynamicPartition" and self.source(dealer, 1)
        return bool(rule and rule.op in ("FloorMod", "Mod"))

    def settings(self, layer: Layer) -> dict[str, Any]:
        """The cell's arguments that the graph shows."""
        product = next(iter(self.products(layer, "kernel", "candidate/kernel")), None)
        if product is None:
            return {}
        if product.op in _BLOCKS:
            found = {"forget_bias": 1.0, "cell_clip": 3.0}  # the operation's defaults, which exports strip
            found |= {a.key: _decimal(np.float32(a.value.f)) for a in product.attr if a.key in found}
            return {key: value for key, value in found.items() if key == "forget_bias" or value > 0}

        settings: dict[str, Any] = {}
        # An LSTM splits its product into i, j, f, o: output 1 is the candidate, and 2 the forget gate.
        split = self.after([product.name], {"Split"}, {"BiasAdd", *ADDS})
        activation = self.after([f"{split.name}:1" if split else product.name], ACTIVATIONS)
        if not activation or activation.op != "Tanh":
            settings["activation"] = activation.op.lower() if activation else "none"
        if split and activation:
            forget_gate = self.after([f"{split.name}:2"], {"Sigmoid"})
            settings["forget_bias"] = forget_gate and self.added_constant(self.source(forget_gate, 0))
            clip = self.after([activation.name], _CLIPS)
            settings["cell_clip"] = clip and self.constant(self.source(clip, -1))
        for projection in self.products(layer, "projection/kernel")[:1]:
            clip = self.after([projection.name], _CLIPS, ())
            settings["proj_clip"] = clip and self.constant(self.source(clip, -1))
        return {key: value for key, value in settings.items() if value is not None}

    def is_residual(self, layer: Layer) -> bool:
        inputs = (self.undropped(self.nodes.get(self.input_of(p))) for p in self.products(layer)[:1])
        return any(x and self.after([x.name], ADDS, COPIES) for x in inputs)

    def repeats(self, layer: Layer) -> int:
        """How many layers share this one's weights, as `MultiRNNCell([cell] * n)` does since 1.2."""
        products = self.products(layer)
        fed_by = {self.input_of(product): product for product in products}
        ops = self.ops - _PRODUCTS - CONCATS - _STEP_ENDS
        product, count = next(iter(products), None), 1
        while product and count <= len(products):
            cell = [product, *self.downstream([product.name], ops, ops)]
            if product := next((fed_by[node.name] for node in cell if node.name in fed_by), None):
                count += 1
        return count

    def input_of(self, product: Any) -> str:
        """The node that gives x, in [x, h] · kernel or in a block."""
        joined = product if product.op in _BLOCKS else self.source(product, 0)
        x = joined and joined.op in (*_BLOCKS, "ConcatV2") and self.source(joined, 0)
        return x.name if x else ""

    def products(self, layer: Layer, *kernels: str) -> list[Any]:
        """The operations that multiply by these kernels, by default the one that the gates come from."""
        names = [name for k in kernels or ("kernel", "gates/kernel") for name in layer.variables.get(k, [])]
        starts = [name + part for name in names for part in ("", "/part_0")]
        return list(self.downstream(starts, _PRODUCTS, COPIES | CONCATS))

    def after(
        self, starts: Iterable[str], ops: Collection[str], through: Collection[str] | None = None
    ) -> Any:
        """The nearest node downstream that is one of `ops`, by default within the same gate."""
        return next(self.downstream(starts, ops, self.ops - _ENDS if through is None else through), None)

    def downstream(
        self, starts: Iterable[str], ops: Collection[str], through: Collection[str]
    ) -> Iterator[Any]:
        queue, seen = deque(starts), set()
        while queue:
            for node in self.users.get(queue.popleft(), ()):
                if node.name in seen:
                    continue
                seen.add(node.name)
                if node.op in ops:
                    yield node
                if node.op in through:
                    queue.append(node.name)

    def source(self, node: Any, index: int) -> Any:
        """The node behind an input, copies aside."""
        for _ in self.nodes:  # bounded, because a damaged graph may loop
            inputs = [name for name in node.input if not name.startswith("^")]
            if not -len(inputs) <= index < len(inputs):
                return None
            node, index = self.nodes.get(inputs[index].partition(":")[0]), 0
            if node is None or node.op not in COPIES:
                return node
        return None

    def undropped(self, node: Any) -> Any:
        """The node behind dropout, x / keep · mask, or behind a factor that is fed or 1; else `node`."""
        factor = node and node.op in SCALINGS and self.source(node, 1)
        if not factor:
            return node
        x = self.source(node, 0)
        if factor.op in _MASKS:
            return self.source(x, 0) if x and x.op in SCALINGS else x
        return x if factor.op.startswith("Placeholder") or self.constant(factor) == 1 else node

    def added_constant(self, node: Any, depth: int = 2) -> float | None:
        """The number b in f + b, or in (f + b) + peephole."""
        if not depth or node is None or node.op not in ADDS:
            return None
        number = self.constant(self.source(node, 1))
        return self.added_constant(self.source(node, 0), depth - 1) if number is None else number

    def constant(self, node: Any) -> float | None:
        for attribute in node.attr if node and node.op == "Const" else ():
            tensor = attribute.value.tensor
            if attribute.key == "value" and not tensor.shape.dim and "f" in STORED.get(tensor.dtype, ""):
                with blaming(self.path):
                    return _decimal(next(iter(values_of(tensor, tensor.dtype)), 0.0))
        return None


def _decimal(number: Any) -> float:
    """0.7 as it was typed, not float32's 0.699999988."""
    return float(str(number))
