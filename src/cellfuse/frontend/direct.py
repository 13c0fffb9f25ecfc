"""A known call on tensors of known forms, as one generated function: guard, prologue, program."""

from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from ..ir import Node
from ..runtime.cpu.tape import same_forms, same_settings
from ..runtime.folding import Fold, Folded, is_brief
from ..runtime.generated import Source, flattening, joined, unflattening
from .binding import Binding
from .plain_loop import PlainLoop
from .running import kernel_arguments
from .trace import Constant, Op, Ref, each

Direct = Callable[[Any, tuple], Any]  # from a cell and `(inputs, state)` to the results, or to None


def direct_call(binding: Binding, loop: PlainLoop) -> Direct | None:
    """For calls like the loop's, which has not begun. None if they need more than views of their tensors."""
    step, program, given, axes = (
        binding.step,
        binding.program,
        (loop.inputs, loop.state),
        binding.step.lowered.axes,
    )
    whole = (
        {*axes.inputs, *axes.states, *axes.outputs} == {None} and axes.size == 1 and loop.layout.time_major
    )
    if not (axes.are_first or whole) or step.lowered.checked or step.carrying or program.calls_pytorch:
        return None
    xs, states, run, layout = kernel_arguments(loop, binding, loop.left)
    if not is_brief(program, run):
        return None
    leaves, tree = optree.tree_flatten(given)  # type: ignore[arg-type, var-annotated]
    count, dtype = len(optree.tree_leaves(given[0])), program.arithmetic.dtype
    types = {*(t.dtype for t in leaves), *(kind for _, kind in step.outputs)}
    drawn_or_computed = any(type(x.attr) is not int for _, x in program.varying)
    if (
        step.refilled
        or step.writes
        or step.reads_flags
        or drawn_or_computed
        or types != {dtype}
        or not all(map(_is_simple, step.prologue))
    ):
        return None

    writer, known = _Writer(), binding.sources(xs, states, run)
    forms = {
        ref.number: ref for ref in (*step.trace.captures, *(r for op in step.prologue for r in op.results))
    }
    captured, arguments, folds, borrowed = {ref.number for ref in step.trace.captures}, [], [], []
    for i, (source, t) in enumerate(zip(program.sources, known, strict=True)):
        shape, is_callers = tuple(t.shape), True
        if isinstance(source, Node) and source.op in ("input", "state"):
            at = source.attr + count * (source.op == "state")
            if t.requires_grad != leaves[at].requires_grad and torch.is_grad_enabled():
                return None
            arguments.append(f"leaves[{at}]")
            folds.append(Fold(tuple(leaves[at].shape), shape))
        else:
            view = step.lowered.views[source if isinstance(source, int) else source.attr]
            ref, is_callers = forms[view.number], view.number in captured or t._is_view()
            if view.pick is None and view.copies == 1 and ref.dtype == view.dtype == t.dtype:
                arguments.append(f"v{view.number}")
                folds.append(Fold(tuple(ref.shape), shape, *(view.order or ())))
            else:
                arguments.append(f"{writer.constant(view.of)}(v{view.number}).to({writer.constant(t.dtype)})")
                folds.append(Fold(tuple(view.shape), shape))
        if is_callers and source in step.borrowed:
            borrowed.append(i)
    leading = layout.axes if axes.are_first else (layout.steps,)
    results = [(*leading, *shape) for shape, _ in step.outputs] + [tuple(t.shape) for t in leaves[count:]]
    rows = [layout.rows] * len(step.outputs) + [layout.batch] * (len(leaves) - count)
    ends = [Fold(shape, (n, torch.Size(shape).numel() // n)) for shape, n in zip(results, rows, strict=True)]

    lines = [
        "if not fits(*leaves) or not settings(): return",
        "if (found := guard(cell)) is None: return",
        f"[{', '.join(f'v{ref.number}' for ref in step.trace.captures)}] = found",
        "try:",
        *(f"    {writer.statement(op)}" for op in step.prologue),
        f"    tensors = [{', '.join(arguments)}]",
        "except (RuntimeError, IndexError): return  # a real step will raise it again, or catch it",
        f"results = program(tensors, run, {borrowed})",
    ]
    constants = {
        "fits": same_forms(leaves),
        "settings": same_settings(),
        "guard": step.guard,
        "program": Folded(program, folds, ends),
        "run": run._replace(replays=True),
    }
    body = Source(lines, constants | writer.constants)
    return joined("cell, given", flattening(tree), body, unflattening(optree.treespec_tuple(step.trees)))


def _is_simple(op: Op) -> bool:
    """An operator whose results' forms follow from those of the weights."""
    tags = getattr(op.func, "tags", None)
    return (
        tags is not None
        and not {torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded} & set(tags)
        and op.answer is None
        and (op.tracks_gradient or not torch.is_grad_enabled())
        and bool(op.results)
        and all(ref.number >= 0 for ref in op.refs())
    )


class _Writer:
    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def statement(self, op: Op) -> str:
        named = (f"{name}={self._argument(x)}" for name, x in op.kwargs.items())
        call = f"{self.constant(op.func)}({', '.join([*map(self._argument, op.args), *named])})"
        names, returns = ", ".join(f"v{ref.number}" for ref in op.results), op.func._schema.returns  # type: ignore[attr-defined]
        if [str(result.type) for result in returns] == ["Tensor"]:
            return f"{names} = {call}"
        return f"[{names}] = {self.constant(each)}({self.constant(Tensor)}, {call})"

    def _argument(self, x: Any) -> str:
        if type(x) is Ref:
            return f"v{x.number}"
        if type(x) is tuple:
            return f"({''.join(f'{self._argument(item)}, ' for item in x)})"
        return self.constant(x.tensor if type(x) is Constant else x)
