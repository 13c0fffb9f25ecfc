"""A frozen cell's recurring calls: a guard and one native call, in front of `Call`."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import optree
import torch
from torch import Tensor
from torch.autograd import forward_ad

from .calls import Call
from .frontend.watchpoints import Unwatchable, Watchpoints
from .ir.calls import CallFailed
from .kept import Entry, Frozen
from .runtime.cpu import chunks, tape
from .runtime.generated import Source, flattening, joined, unflattening
from .runtime.program import is_transformed

Form = tuple[bool, bool] | None  # a driver's `time_major` and `reverse`; None for a single step
_CALLS_BEFORE_RECORDING = 2
_CALLS_BEFORE_WATCHING = 64  # after a false alarm
_CALLS_BEFORE_RETRYING = 256  # of a single step that could not be compiled
_MOST_SHAPES, _MOST_PER_SHAPE = 1024, 8
_flatten: Callable[[Any], tuple[list[Any], optree.PyTreeSpec]] = optree._C.flatten
_function_modes = torch._C._len_torch_function_stack


class _Shortcut:
    """For tensors of these very forms, under these settings of PyTorch's.

    `run(shortcut, cell, given)` is generated, and again once there are watchpoints or a tape. It gives None
    for other arguments, after a change to anything that the cell uses, or if a run-time check fails.
    """

    def __init__(self, call: Call, entry: Entry, leaves: list[Tensor], tree: Any, single: bool) -> None:
        binding, run, count = entry.binding, call.kernel_run(), len(call.flat_inputs[0])
        step, program = binding.step, binding.program
        self.entry, self.captures = entry, tuple(binding.captures)
        self.calls, self.watch_at = 0, _CALLS_BEFORE_RECORDING
        self.records = chunks.is_brief(run.layout, program.row_cost) and not program.calls_pytorch
        # A single step returns one object twice where the cell does, as an LSTM does with `h`.
        numbers = [ref.number for ref in (*step.trace.outputs, *step.trace.updates)]
        firsts = {number: i for i, number in enumerate(numbers)}

        def compute(tensors: Sequence[Tensor]) -> Any:
            """The results, then the status of any run-time checks."""
            raw: list[Tensor] = []

            def execute(sources: list[Tensor]) -> list[Tensor]:
                raw.extend(program(sources, run))
                return raw

            xs = [x[None] for x in tensors[:count]] if single else [*tensors[:count]]
            ys, finals = binding.run(xs, [*tensors[count:]], run, execute=execute)
            found = [y[0] for y in ys] + finals if single else ys + finals
            found = [found[firsts[number]] for number in numbers] if single else found
            return [*found, raw[len(ys)]] if step.lowered.checked else found

        self.compute = compute
        checks = [
            "if not fits(*leaves + captures) or not settings() or owner() is not cell: return",
            "if function_modes() or forward_ad._current_level >= 0: return",
            *["if not holds(captures): return"] * any(copy is not None for copy in entry.copies),
        ]
        constants = {
            "fits": tape.same_forms([*leaves, *binding.captures]),
            "captures": self.captures,
            "settings": tape.same_settings(),
            "owner": weakref.ref(call.given),  # a shallow copy of it would share this shortcut
            "function_modes": _function_modes,
            "forward_ad": forward_ad,
            "holds": entry.holds,
        }
        status = ["*results, status = results", "if status.numel() and status.min().item() < 0: return"]
        self.parts = {
            "flatten": flattening(tree),
            "check": Source(checks, constants),
            "guard": Source(["if not shortcut.passes_guard(cell): return"], {}),
            "compute": Source(["if (results := shortcut.computed(leaves)) is None: return"], {}),
            "status": Source(status * step.lowered.checked, {}),
            "unflatten": unflattening(optree.treespec_tuple(step.trees)),
        }
        self._generate()

    def _generate(self, **parts: Source) -> None:
        self.parts |= parts
        self.run = joined("shortcut, cell, given", *self.parts.values())

    def computed(self, leaves: Sequence[Tensor]) -> Any:
        with suppress(CallFailed):
            if not self.records or self.calls < _CALLS_BEFORE_RECORDING:
                return self.compute(leaves)
            self.records = False
            results, recorded = tape.record(self.compute, leaves)
            if recorded:
                self._generate(compute=recorded.source)
            return results
        return None

    def passes_guard(self, cell: Frozen) -> bool:
        guard, captures, step = self.entry.binding.step.guard, self.captures, cell.plain_step()
        if (found := guard(step)) is None or any(a is not b for a, b in zip(found, captures, strict=False)):
            return False
        self.calls += 1
        if self.calls >= self.watch_at:
            self.watch_at = self.calls + _CALLS_BEFORE_WATCHING
            with suppress(Unwatchable):
                test, constants = Watchpoints(guard, step, captures, (step, cell, vars(cell))).alarm()
                line = f"if ({test}) and not shortcut.passes_guard(cell): return"
                self._generate(guard=Source([line], constants))
        return True


def known_call(cell: Frozen, form: Form, given: tuple) -> Any:
    """The results for `given`, the inputs and the state, or None if no such call has been made before."""
    shortcuts = cell.kept[False].shortcuts
    if (last := shortcuts.get(form)) and (results := last.run(last, cell, given)):
        return results
    leaves = _flatten(given)[0]
    for known in (
        shortcuts.get((form, leaves[0].shape), ()) if leaves and isinstance(leaves[0], Tensor) else ()
    ):
        if known is not last and (results := known.run(known, cell, given)):
            shortcuts[form] = known
            return results
    return None


def remember(cell: Frozen, form: Form, given: tuple, call: Call) -> _Shortcut | None:
    """Only a call that does nothing but compute, and needs no gradient."""
    entry, (leaves, tree) = call.entry, _flatten(given)
    if entry is None or not entry.binding.step.is_direct or entry.binding.step.refilled or _function_modes():
        return None
    needs = any(t.requires_grad for t in leaves) and (torch.is_grad_enabled() or entry.flags is not None)
    if needs or not all(t.is_cpu and t.layout is torch.strided for t in (*leaves, *entry.binding.captures)):
        return None
    shortcuts, key = cell.kept[False].shortcuts, (form, leaves[0].shape)
    if len(shortcuts) >= _MOST_SHAPES:
        shortcuts.clear()
    new = _Shortcut(call, entry, leaves, tree, form is None)
    shortcuts[key] = (new, *shortcuts.get(key, ()))[:_MOST_PER_SHAPE]
    return new


def new_step(cell: Frozen, x: Any, state: Any) -> Any:
    """One step that `known_call` did not know. Whatever no kernel can take goes to the cell's own code."""
    kept, leaves = cell.kept[False], _flatten((x, state))[0]
    batched = all(
        type(t) is Tensor and t.is_cpu and t.dim() and t.shape[0] == leaves[0].shape[0] for t in leaves
    )
    if (
        not batched
        or not optree.tree_leaves(x)
        or state is None
        or torch.is_autocast_enabled("cpu")
        or (torch.is_grad_enabled() and any(t.requires_grad for t in leaves))
    ):
        return cell.plain_step()(x, state)
    key = "plain", *[(t.shape, t.dtype) for t in leaves]
    if kept.shortcuts.get(key):
        kept.shortcuts[key] = kept.shortcuts.get(key, 1) - 1
        return cell.plain_step()(x, state)
    call = Call(cell, optree.tree_map(lambda t: t[None], x), None, state, time_major=True)
    binding = call.decide(insist=False).binding
    if known := remember(cell, None, (x, state), call):
        return known.run(known, cell, (x, state)) or cell.plain_step()(x, state)
    if call.entry and kept.operands:
        outputs, state = call.run("auto")
        return optree.tree_map(lambda y: y[0], outputs), state
    if not (kept.operands or is_transformed() or len(kept.shortcuts) >= _MOST_SHAPES):
        kept.shortcuts[key] = _CALLS_BEFORE_RETRYING
    return call.single_step(binding) or cell.plain_step()(x, state)
