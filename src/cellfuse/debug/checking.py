"""Compare a cell's compiled run with its own plain loop."""

from typing import Any

import optree
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..calls import Call
from ..frontend.comparison import Case, compare
from ..frontend.compiled import Binding
from ..frontend.draws import Draws
from ..frontend.errors import NotCompilable
from ..frontend.recorder import Recorder
from .models import is_model_call, survey
from .names import capture_names

_ULPS = 32
_OPTIONS = ("dtype", "time_major", "reverse", "reset")


def check(cell: Any, *arguments: Any, **options: Any) -> dict[str, float]:
    """Raise `AssertionError` if the kernels and the plain loop differ in a result or a gradient.

    Arguments are `dynamic_rnn`'s, except `backend`. Both runs see the same random numbers. The gradients are
    those of the inputs, the state, and every tensor that the step uses and that needs one. A difference is
    allowed if a run in float64 shows that rounding can cause it. Returns each error, relative to the largest
    value of its result. No `.grad` changes, and PyTorch's generator stays where it is. Raises `NotCompilable`
    for a cell that only the plain loop can run.

    For a drop-in or a whole model the arguments are its own. It runs once, and each of its recurrences is
    checked on the tensors that reach it.
    """
    if not is_model_call(cell, arguments, options):
        return _check_cell(cell, *arguments, **options)

    def verdict(backend: str, *call: Any) -> Any:
        try:
            return _check_cell(*call[:4], **dict(zip(_OPTIONS, call[4:], strict=True)))
        except (AssertionError, NotCompilable) as error:  # which the model might catch
            return error

    found, others = survey(cell, arguments, options, verdict)
    if not found:
        reasons = "".join(f" {name}: {reason}." for name, reason in others.items())
        raise NotCompilable(f"No recurrence reached a driver, so there is nothing to check.{reasons}")
    for name, errors in found.items():
        if isinstance(errors, Exception):
            raise type(errors)(f"{name}: {errors}")
    return {f"{name}: {part}": error for name, errors in found.items() for part, error in errors.items()}


def _check_cell(
    cell: Any, inputs: Any, sequence_length: Any = None, initial_state: Any = None, **options: Any
) -> dict[str, float]:
    def fresh(t: Any) -> Any:
        """Autograd cannot keep a tensor that was made in inference mode."""
        return t.detach().clone().requires_grad_(t.is_floating_point()) if isinstance(t, Tensor) else t

    first = Call(cell, inputs, sequence_length, initial_state, **options)
    found: dict[str, tuple[float, bool]] = {}
    with torch.inference_mode(False):
        x: Any = optree.tree_map(fresh, first.inputs)
        state = optree.tree_map(fresh, first.state)
        given = x if first.packed is None else first.packed._replace(data=x)
        options = {name: fresh(value) for name, value in options.items()}
        for training in (True, False):  # inference has kernels of its own
            calls = [Call(cell, given, sequence_length, state, **options) for _ in range(2)]
            with torch.set_grad_enabled(training), torch.autocast(first.layout.device.type, enabled=False):
                verdicts = _verdicts(calls)
            found |= {name + " under no_grad" * (not training): verdict for name, verdict in verdicts.items()}
    if wrong := [f"{name} by {error:.1e}" for name, (error, is_wrong) in found.items() if is_wrong]:
        raise AssertionError(
            f"the compiled run differs from the plain loop in {', '.join(wrong)} (relative)."
        )
    return {name: error for name, (error, _) in found.items()}


def _verdicts(calls: list[Call]) -> dict[str, tuple[float, bool]]:
    """The second call is for a step that sets something up in the first."""
    for call in calls:
        binding, reason = call.decide(insist=True, dry=True)
        if reason:
            raise call.refusal(reason)
        if binding and not call.taken:
            break
    else:
        if call.layout.rows:
            raise call.refusal("its first step differs from the others, so a kernel runs only the rest")
        return {}
    results, noise = _plain_loop(call, binding)
    want = _named(dict(zip(("outputs", "state"), results, strict=True)))
    sources = {}
    if torch.is_grad_enabled():
        held: dict[str, Tensor] = (
            dict(call.cell.named_parameters()) if isinstance(call.cell, nn.Module) else {}
        )
        held |= zip(capture_names(call, binding), binding.captures, strict=True)
        tensors = _named({"inputs": call.inputs, "initial state": call.state}) | held
        sources = {f"gradient of {name}": t for name, t in tensors.items() if t.requires_grad}
    case = Case(
        binding, call.flat_inputs[0], call.flat_state[0], call.kernel_run(), noise, [*sources.values()]
    )
    return dict(zip((*want, *sources), compare(case, list(want.values()), _ULPS), strict=True))


def _plain_loop(call: Call, binding: Binding) -> tuple[Any, list[Tensor]]:
    """Its results, and its draws as the streams of noise that would give them."""
    call.loop, step, layout = None, binding.step, call.kernel_run().layout
    if not step.lowered.draws:
        return call.plain(), []
    draws, by_step = Draws(dry=True), []

    def stepper(cell: Any, x: Any, state: Any, within: Any) -> Any:
        recorder = Recorder(optree.tree_leaves(x) + optree.tree_leaves(state), draws)
        with recorder.recording(), within:
            result = cell(x, state)
        draws.pending.clear()
        pairs = zip(step.lowered.draws, recorder.noise, strict=True)
        by_step.append([t.reshape(layout.batch, -1) if step.any_batch else o.by_row(t) for o, t in pairs])
        return result

    results, axis = call.plain(stepper), 0 if call.layout.time_major else 1
    padded = [torch.stack(steps[:: -1 if call.reverse else 1], axis) for steps in zip(*by_step, strict=True)]
    return results, [layout.pack(t) for t in _named(call.from_padded(padded)).values()]


def _named(trees: Any) -> dict[str, Tensor]:
    paths, leaves, _ = optree.tree_flatten_with_path(trees, is_leaf=lambda t: isinstance(t, PackedSequence))
    return {
        "/".join(map(str, path)): t if isinstance(t, Tensor) else t.data
        for path, t in zip(paths, leaves, strict=True)
    }
