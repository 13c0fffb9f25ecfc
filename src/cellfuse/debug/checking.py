"""Compare a cell's compiled run with its own plain loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import compress
from typing import Any

import optree
import torch
from torch import Tensor, nn

from ..calls import Call
from ..frontend.binding import Binding
from ..frontend.comparison import Case, compare
from ..frontend.compiled import CompiledStep
from ..frontend.draws import Draws
from ..frontend.errors import NotCompilable
from ..frontend.observation import observe
from ..frontend.plain_loop import PlainLoop
from ..frontend.running import as_kernel_results, kernel_arguments
from .models import is_model_call, same_generators, survey
from .names import capture_names
from .restoring import restored

_ULPS = 32
_POSITIONAL = ("inputs", "sequence_length", "initial_state", "dtype")
_CALLS = 6  # the earlier ones set things up, and show which ways the step's branches go


def check(cell: Any, *arguments: Any, **options: Any) -> dict[str, float]:
    """Raise `AssertionError` if the kernels and the plain loop differ in a result or a gradient.

    Arguments are `dynamic_rnn`'s, except `backend`. Both runs see the same random numbers. The gradients are
    those of the inputs, the state, and every tensor that the step uses and that needs one. A difference is
    allowed if a run in float64 shows that rounding can cause it. Returns each error, relative to the largest
    value of its result, or of all gradients for one that is zero but for rounding. No `.grad` changes,
    PyTorch's generator stays where it is, and what the step does to its modules and variables is undone.
    Raises `NotCompilable` for a cell that only the plain loop can run.

    For a drop-in or a whole model the arguments are its own. It runs once, and each of its recurrences is
    checked on the tensors that reach it.
    """
    if not is_model_call(cell, arguments, options):
        make = partial(Call, cell, **dict(zip(_POSITIONAL, arguments, strict=False)), **options)
        with restored(make):
            return _check(make)

    def verdict(backend: str, make: partial) -> Any:
        try:
            return _check(_of_fixed_length(make) if make.keywords.get("stops") else make)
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


def _of_fixed_length(make: partial) -> partial:
    """The steps that a scan with `until` takes."""
    call = make()
    with same_generators():
        count = len(call.run_as_asked("reference")[0][1])
    inputs = optree.tree_map(lambda x: x[-count:] if call.reverse else x[:count], call.inputs)
    return partial(make, inputs=inputs, steps=count, stops=False)


def _check(make: partial) -> dict[str, float]:
    """`make` gives the call, and has its arguments as keywords."""

    def fresh(t: Any) -> Any:
        """Autograd cannot keep a tensor that was made in inference mode."""
        return t.detach().clone().requires_grad_(t.is_floating_point()) if isinstance(t, Tensor) else t

    first = make()
    found: dict[str, tuple[float, bool]] = {}
    with torch.inference_mode(False):
        x: Any = optree.tree_map(fresh, first.inputs)
        state = optree.tree_map(fresh, first.state)
        options = {name: fresh(value) for name, value in make.keywords.items()}

        def new_call() -> Call:
            """The step may change its arguments in place."""
            given, start = optree.tree_map(torch.clone, x), optree.tree_map(torch.clone, state)
            given = given if first.packed is None else first.packed._replace(data=given)
            return make(**options | {"inputs": given, "initial_state": start})

        for t in compress(optree.tree_leaves(x), _overwritten(new_call)):
            t.requires_grad_(False)
        for training in (True, False):  # inference has kernels of its own
            with torch.set_grad_enabled(training):
                calls = [new_call() for _ in range(_CALLS)]
            with torch.set_grad_enabled(training), torch.autocast(first.layout.device.type, enabled=False):
                verdicts = _verdicts(calls, _named({"inputs": x, "initial state": state}))
            found |= {name + " under no_grad" * (not training): verdict for name, verdict in verdicts.items()}
    if wrong := [f"{name} by {error:.1e}" for name, (error, is_wrong) in found.items() if is_wrong]:
        raise AssertionError(
            f"the compiled run differs from the plain loop in {', '.join(wrong)} (relative)."
        )
    return {name: error for name, (error, _) in found.items()}


def _overwritten(new_call: Callable[[], Call]) -> list[bool]:
    """Which inputs the step changes in place. Those compile only without a gradient."""
    call = new_call()
    with torch.no_grad(), same_generators(), suppress(RuntimeError):  # the real runs raise what they should
        call.run_as_asked("reference")
    return [t._version > 0 for t in call.loop.filled[0]] if call.loop else []


def _verdicts(calls: list[Call], given: dict[str, Tensor]) -> dict[str, tuple[float, bool]]:
    if not calls[0].layout.rows:
        return {}
    call, binding = _compiled_from_the_start(calls)
    loop = call.begin()
    xs, states, run, padded = kernel_arguments(loop, binding, loop.left)
    if binding.step.carrying:
        states = [t.clone() for t in states]
    (outputs, state), draws = _plain_loop(loop, binding.step)
    inputs = optree.tree_leaves(loop.inputs)
    want = _named({"outputs": outputs})
    want |= {f"overwritten input {i}": inputs[i] for i in sorted(binding.step.carrying.inputs)}
    want |= _named({"state": state})
    if count := binding.step.carrying.own:
        start = len(binding.captures) + len(binding.scopes)
        found = binding.step.guard(loop.cell) or ()
        want |= {f"kept state {i}": t for i, t in enumerate(found[start : start + count])}
    sources = {}
    if torch.is_grad_enabled():
        held = dict[str, Tensor](call.cell.named_parameters() if isinstance(call.cell, nn.Module) else ())
        held |= zip(capture_names(call, binding), binding.captures, strict=True)
        sources = {f"gradient of {name}": t for name, t in (given | held).items() if t.requires_grad}
    noise = [run.layout.pack(torch.stack(steps, 1 - padded.time_major)) for steps in draws]
    case = Case(binding, xs, states, run, noise, [*sources.values()])
    with _without_hooks(case.sources):
        verdicts = compare(case, as_kernel_results(loop, binding, list(want.values())), _ULPS)
    return dict(zip((*want, *sources), verdicts, strict=True))


@contextmanager
def _without_hooks(tensors: list[Tensor]) -> Iterator[None]:
    """The user's hooks are not meant for these gradients."""
    tables = [(hooks, hooks.copy()) for t in tensors if (hooks := t._backward_hooks)]
    try:
        for hooks, _ in tables:
            hooks.clear()
        yield
    finally:
        for hooks, kept in tables:
            hooks.update(kept)


def _compiled_from_the_start(calls: list[Call]) -> tuple[Call, Binding]:
    dense = rehearsed = False
    for call in calls:
        call = call.on_reals()
        call = call.with_masks(call.begin()) if dense else call
        binding, reason = call.decide(insist=True, dry=True)
        if reason:
            raise call.refusal(reason)
        if not binding or call.taken:
            continue
        if (call.lengths is not None or call.packed is not None) and not binding.step.by_row:
            dense = True
        elif binding.step.lowered.checked and not rehearsed:
            with same_generators():
                call.run("compiled")
            rehearsed = True
        else:
            return call, binding
    raise call.refusal("its first step differs from the others, so a kernel runs only the rest")


def _plain_loop(loop: PlainLoop, step: CompiledStep) -> tuple[Any, list[tuple[Tensor, ...]]]:
    """Its results and, for each draw, the noise at each time that would give it."""
    if not step.lowered.draws:
        return loop.finish(), []
    draws, by_step = Draws(dry=True), []

    def stepper(cell: Any, x: Any, state: Any, within: Any) -> Any:
        result, seen = observe(cell, x, state, draws, within, device=loop.layout.device)
        draws.pending.clear()
        pairs = zip(step.lowered.draws, seen.recorder.noise, strict=True)
        by_step.append(
            [t.reshape(loop.layout.batch, -1) if step.any_batch else o.by_row(t) for o, t in pairs]
        )
        return result

    return loop.finish(stepper), list(zip(*by_step[:: -1 if loop.reverse else 1], strict=True))


def _named(trees: Any) -> dict[str, Tensor]:
    paths, leaves, _ = optree.tree_flatten_with_path(trees)
    return {"/".join(map(str, path)): t for path, t in zip(paths, leaves, strict=True)}
