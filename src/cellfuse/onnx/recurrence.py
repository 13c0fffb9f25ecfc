"""A cell run over time: ONNX's own operator for each layer that fits one, a Scan for any other."""

from typing import Any

import onnx
import optree
import torch
from torch import Tensor, nn

from ..cells.base import TorchCell
from ..cells.regularizers import WeightDropWrapper
from ..cells.wrappers import DropoutWrapper, MultiRNNCell, ResidualWrapper
from .graph import OPSET, Graph
from .operators import Operator, operator_for
from .writing import quiet


class Recurrence:
    """Adds cells in eval mode to `graph`, over time-major values of `lengths` real steps in `steps`."""

    def __init__(self, graph: Graph, lengths: str, steps: str, reverse: bool = False) -> None:
        self.graph, self.lengths, self.reverse = graph, lengths, reverse
        self.live = graph("Less", graph("Unsqueeze", graph("Range", 0, steps, 1), [1]), lengths)  # [T, B]

    def run(self, cell: Any, x: Any, state: Any, example: Any) -> tuple[Any, Any]:
        """The outputs and the last state, as trees of names like `x` and `state`.

        `example` is one step of input, with at least two rows: PyTorch takes a size of one to be fixed.
        """
        g, kind = self.graph, type(cell)
        flat = isinstance(example, Tensor) and example.dim() == 2
        if _has_hooks(cell):
            return self._scan(cell, x, state, example)
        if kind in (DropoutWrapper, WeightDropWrapper):
            return self.run(cell.cell, x, state, example)
        if kind is MultiRNNCell:
            return self._stack(cell, x, state, example)
        if kind is ResidualWrapper and cell.residual_fn is None and flat:
            y, state = self.run(cell.cell, x, state, example)
            return g("Where", g("Unsqueeze", self.live, [2]), g("Add", x, y), 0.0), state

        core = cell.cell if kind is TorchCell else cell
        hooked = any(map(_has_hooks, core.modules()))
        if not flat or hooked or not (operator := operator_for(core)):
            return self._scan(cell, x, state, example)
        if operator.op != "LSTM":
            return self._apply(operator, x, state)  # type: ignore[return-value]
        if kind is TorchCell:
            y, h, c = self._apply(operator, x, *state)
            return y, (h, c)
        c, h = state if cell.state_is_tuple else g.many(2, "Split", state, axis=1, num_outputs=2)
        y, h, c = self._apply(operator, x, h, c)
        return y, type(cell.state_size)(c, h) if cell.state_is_tuple else g("Concat", c, h, axis=1)

    def _stack(self, cell: Any, x: Any, state: Any, example: Any) -> tuple[Any, Any]:
        if not cell.state_is_tuple:
            sizes = [layer.state_size for layer in cell.cells]
            state = self.graph.many(len(sizes), "Split", state, sizes, axis=1)
        states = []
        for layer, old in zip(cell.cells, state, strict=True):
            x, new = self.run(layer, x, old, example)
            example = layer(example, layer.zero_state(_rows(example)))[0]
            states.append(new)
        return x, tuple(states) if cell.state_is_tuple else self.graph("Concat", *states, axis=1)

    def _apply(self, operator: Operator, x: str, *state: str) -> tuple[str, ...]:
        g = self.graph
        y, *last = g.many(
            1 + len(state),
            operator.op,
            x,
            *operator.weights(),
            g("Cast", self.lengths, to=onnx.TensorProto.INT32),
            *(g("Unsqueeze", part, [0]) for part in state),
            *([] if operator.peepholes is None else [operator.peepholes[None]]),
            hidden_size=operator.state_weight.shape[1],
            direction="reverse" if self.reverse else "forward",
            **operator.attributes,
        )
        # For a row of length 0 the operators return zeros, and drivers the initial state.
        ran = g("Unsqueeze", g("Greater", self.lengths, 0), [1])
        kept = [g("Where", ran, g("Squeeze", new, [0]), old) for new, old in zip(last, state, strict=True)]
        return g("Squeeze", y, [1]), *kept

    def _scan(self, cell: Any, x: Any, state: Any, example: Any) -> tuple[Any, Any]:
        g, rows = self.graph, _rows(example)
        zero = cell.zero_state(rows)
        outputs = optree.tree_structure(cell(example, zero)[0])
        g.reserve(sum(weight.nbytes for weight in cell.parameters()))
        body = onnx.compose.add_prefix_graph(_step_graph(cell, example, zero), g.name("step") + ".")
        carried, scanned = optree.tree_leaves(state), [*optree.tree_leaves(x), self.live]
        results = g.many(
            len(carried) + outputs.num_leaves,
            "Scan",
            *carried,
            *scanned,
            body=body,
            num_scan_inputs=len(scanned),
            scan_input_directions=[int(self.reverse)] * len(scanned),
            scan_output_directions=[int(self.reverse)] * outputs.num_leaves,
        )
        layout = optree.tree_structure(zero)
        return outputs.unflatten(results[len(carried) :]), layout.unflatten(results[: len(carried)])


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _rows(example: Any) -> int:
    return len(optree.tree_leaves(example)[0])


class _MaskedStep(nn.Module):
    """A Scan's body: (*state, *inputs, live) to (*state, *outputs). A row that is not live stands still."""

    def __init__(self, cell: Any, layout: Any) -> None:
        super().__init__()
        self.cell, self.unflatten = cell, layout.unflatten

    def forward(self, *leaves: Tensor) -> tuple[Tensor, ...]:
        state, x, live = self.unflatten(leaves)

        def masked(new: Tensor, old: Tensor | None = None) -> Tensor:
            mask = live.view(-1, *[1] * (new.dim() - 1))
            return torch.where(mask, new, new.new_zeros(()) if old is None else old)

        y, new = self.cell(x, state)
        carried = map(masked, optree.tree_leaves(new), optree.tree_leaves(state))
        return *carried, *map(masked, optree.tree_leaves(y))


def _step_graph(cell: nn.Module, example: Any, state: Any) -> onnx.GraphProto:
    given: Any = (state, example, torch.ones(_rows(example), dtype=torch.bool))
    leaves, layout = optree.tree_flatten(given)
    try:
        with quiet():
            program = torch.onnx.export(
                _MaskedStep(cell, layout).eval(),
                tuple(map(torch.clone, leaves)),  # the exporter would merge a tensor that is given twice
                dynamo=True,
                dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in leaves),),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(
            f"PyTorch cannot export a step of {type(cell).__name__} with a free batch size: {cause} "
            "Write the step without branches on tensors' values, in operations that torch.onnx supports."
        ) from error
    assert program is not None
    body = program.model_proto.graph
    body.ClearField("value_info")
    for part in (body, *body.node, *body.input, *body.output, *body.initializer):
        part.ClearField("metadata_props")  # stack traces, with the paths of the user's files
    return body
