"""A lowered step over whole sequences, forward and backward, as one autograd function."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir import Node, Step, add_to_table, walk
from ..ir.calls import is_call, matrices_of
from ..ir.interpreter import Values
from ..passes.autodiff import Backward, differentiate
from ..passes.influence import Influence, reach
from .arithmetic import Arithmetic
from .checkpoints import checkpoint_rows, from_checkpoints
from .devices import backend_for
from .listing import Listing, Namer
from .schedule import Schedule
from .spans import in_spans, is_stream, span_rows
from .stages import Run, stream
from .unrolled import unroll

_MOST_VARIANTS = 64  # of one program's passes, by what needs a gradient and what is given one
_MOST_LENGTHS = 1024
_COST_OF_AN_OPERATION = 16  # on one column, counted in a matmul's multiplications
Flags = tuple[bool, ...]  # `needs`: one for each source. `given`: one for each output, then each state


class _Training(NamedTuple):
    forward: Schedule
    saved: tuple[Node, ...]
    saved_leaves: tuple[Node, ...]
    read: frozenset[int]  # the places among the sources of those that the backward pass reads
    sizes: tuple[int, int, float]  # as `checkpoint_rows` takes them


class _Gradient(NamedTuple):
    backward: Backward
    schedule: Schedule
    idles: bool  # whether some step computes a state that nothing uses


class Program:
    """`sources` name the tensors that it is called with: leaves of the step, and numbers of matrices."""

    def __init__(self, step: Step, arithmetic: Arithmetic) -> None:
        self.step, self.arithmetic, self.backend = step, arithmetic, backend_for(arithmetic.device)
        nodes = step.nodes()
        leaves = [x for x in nodes if not x.args and x.op != "const"]
        matrices = sorted({number for x in nodes for number in matrices_of(x)})
        self.calls_pytorch = any(map(is_call, nodes))
        self.sources: list[Node | int] = [*leaves, *matrices]
        # By their places among the sources: the numbers of vectors and matrices, and the other leaves.
        self.constant = [(i, x.attr) for i, x in enumerate(leaves) if x.op == "vector"]
        self.constant += enumerate(matrices, len(leaves))
        self.varying = [(i, x) for i, x in enumerate(leaves) if x.op != "vector"]
        self.recordings: dict = {}  # whatever speeds up its calls, and should go when it goes
        self._influence = Influence(step)
        self.multiplications = sum(
            x.args[0].width * x.width // x.attr.groups for x in nodes if x.op == "matmul"
        )
        self.row_cost = self.multiplications + _COST_OF_AN_OPERATION * sum(max(x.width, 16) for x in nodes)
        # Flushing would turn a guard such as `+ 1e-38` into nothing.
        limits = torch.finfo(arithmetic.dtype)
        self._flushes = not any(x.op == "const" and 0 < abs(x.attr) < limits.tiny / limits.eps for x in nodes)
        self.training = lru_cache(_MOST_VARIANTS)(self._training)
        self.history = lru_cache(_MOST_LENGTHS)(self._history)
        self.gradient = lru_cache(_MOST_VARIANTS)(self._gradient)

    def __call__(self, tensors: list[Tensor], run: Run, borrowed: Sequence[int] = ()) -> Sequence[Tensor]:
        """The output streams, then the final states.

        The caller may change the `borrowed` tensors before the backward pass, as the plain loop would allow.
        """
        if not run.replays and self.may_replay(run):
            run = run._replace(replays=True)
        if torch.is_grad_enabled() and any(needs := tuple([t.requires_grad for t in tensors])):
            read, unsaved, span = self.training(needs).read, [], self._checkpoint_rows(needs, run)
            for i in borrowed:
                # Autograd would not notice a change to memory that belongs to NumPy, or the like.
                if span or i in read or not tensors[i].untyped_storage().resizable():
                    tensors[i] = tensors[i].clone()
                elif not has_saved_tensor_hooks():
                    unsaved.append(i)
            if span:
                given = dict(zip(self.sources, tensors, strict=True))
                return from_checkpoints(self._span, self.step, given, run._replace(replays=False), span)
            return _Recurrence.apply(self, run, unsaved, *tensors)
        return self._infer(tensors, run)

    def may_replay(self, run: Run) -> bool:
        frozen = run.prepared is not None
        return not self.calls_pytorch and self.backend.may_replay(run.layout, self.row_cost, frozen)

    def _infer(self, tensors: list[Tensor], run: Run) -> Sequence[Tensor]:
        schedule = self._without_gradients(run)
        if self.backend.cache_bytes and (rows := span_rows(schedule.widest, run.layout)):
            given = dict(zip(self.sources, tensors, strict=True))
            return in_spans(partial(self.forward, schedule, ()), self.step, given, run, rows)
        return _launched(self.forward, (schedule, ()), tensors, run)

    def _checkpoint_rows(self, needs: Flags, run: Run) -> int | None:
        """PyTorch keeps what its own operators need, of which the size is not known."""
        return None if self.calls_pytorch else checkpoint_rows(run.layout, *self.training(needs).sizes)

    def _span(self, run: Run, tensors: list[Tensor]) -> Sequence[Tensor]:
        return _Recurrence.apply(self, run, [], *tensors)

    def listing(self, needs: Flags, run: Run, namer: Namer) -> str:
        """The stages that a call runs if those sources need a gradient, and then its backward pass."""
        listing, step = Listing(namer), self.step
        trains = torch.is_grad_enabled() and any(needs)
        listing.add(self.training(needs).forward if trains else self._without_gradients(run))
        listing.mention("outputs", step.outputs)
        if trains:
            kept = "computed again, span by span," if self._checkpoint_rows(needs, run) else "saved"
            listing.mention(f"{kept} for the backward pass", self.training(needs).saved)
            gradient = self.gradient(needs, (True,) * (len(step.outputs) + len(step.states)))
            listing.add(gradient.schedule, "backward loop")
        return str(listing)

    @cached_property
    def _inference(self) -> Schedule:
        return Schedule(self.step, self.arithmetic)

    @cached_property
    def _unhoisted(self) -> Schedule:
        return Schedule(self.step, self.arithmetic, hoist=False)

    @cached_property
    def _largest_frozen_loop(self) -> int:
        """In bytes of weights. This compiles both frozen schedules, so that no later shape has to."""
        kernels = self._unhoisted.kernels + self._inference.kernels
        return max((kernel.weight_bytes for kernel in kernels), default=0)

    def _without_gradients(self, run: Run) -> Schedule:
        """A frozen stack is one native call where hoisting gains nothing.

        That is so for a single step, and where each thread has enough rows to repay reading cached weights.
        """
        layout, cache_bytes = run.layout, self.backend.cache_bytes
        if run.prepared is None or not cache_bytes:
            return self._inference
        hoisted, whole = self._inference, self._unhoisted
        busy = layout.rows >= 4 * torch.get_num_threads() * layout.steps
        cached = self._largest_frozen_loop <= cache_bytes
        near = layout.batch > 2 and self._largest_frozen_loop <= cache_bytes // 32  # in a core's own cache
        return whole if layout.steps == 1 or near or (busy and cached) else hoisted

    def _wanted(self, needs: Flags) -> frozenset[Node | int]:
        return frozenset(x for x, needed in zip(self.sources, needs, strict=True) if needed)

    def _training(self, needs: Flags) -> _Training:
        wanted = self._wanted(needs)
        backward = differentiate(self.step, wanted)
        saving = Schedule(self.step._replace(outputs=(*self.step.outputs, *backward.saved)), self.arithmetic)
        nodes = set(backward.step.nodes())
        read = frozenset(i for i, x in enumerate(self.sources) if x in nodes or isinstance(x, int))
        saved = sum(x.width for x in backward.saved)
        streams = sum(x.width for x in self.step.nodes() if is_stream(x) or x in self.step.outputs)
        size = self.arithmetic.dtype.itemsize
        sizes = saved * size, streams * size, self.multiplications / max(saved, 1)
        return _Training(saving, tuple(backward.saved), backward.saved_leaves, read, sizes)

    def _history(self, needs: Flags, steps: int, holds: bool) -> list[frozenset[int]]:
        """For each result, the places of the sources to which the plain loop would pass its gradient."""
        places = {x: i for i, x in enumerate(self.sources) if needs[i]}
        return [
            frozenset(places[x] for x in found if x in places)
            for found in self._influence.after(steps, holds)
        ]

    def _gradient(self, needs: Flags, given: Flags) -> _Gradient:
        """The backward pass from the results that were `given` a gradient."""
        reached = set().union(*compress(self._influence.ever(), given))
        used = [*given[: len(self.step.outputs)], *(x in reached for x in self.step.states)]
        unused = frozenset(i for i, flag in enumerate(used) if not flag)
        backward = differentiate(self.step, self._wanted(needs), unused)
        results = (*self.step.outputs, *self.step.updates)
        idle = set(compress(results, used)).difference(walk(list(compress(results, given))))
        # A final state that leads to no later result counts only at the last step.
        outputs = len(self.step.outputs)
        read = set().union(*map(reach, compress(self.step.outputs, given)))
        for x, update in compress(self.step.update_of().items(), given[outputs:]):
            if x not in read and x not in reach(update):
                idle.add(update)
        return _Gradient(backward, Schedule(backward.step, self.arithmetic), any(x.args for x in idle))

    def forward(
        self, schedule: Schedule, saved: tuple[Node, ...], tensors: Sequence, run: Run
    ) -> list[Tensor]:
        """The results, then the values to be `saved`."""
        values = dict(zip(self.sources, tensors, strict=True))
        finals = schedule.run(values, run).finals
        outputs = []
        for i, x in enumerate(self.step.outputs):
            t = stream(values, x, run.layout)
            # A result must own its memory, since the caller may change it in place.
            shared = not x.args or x.op in ("detach", "cast") or t._is_view() or x in self.step.outputs[:i]
            shared |= self.calls_pytorch and bool(saved)  # the record of a call may hold a view of it
            outputs.append(t.clone(memory_format=torch.contiguous_format) if shared else t)
        kept = [stream(values, x, run.layout) for x in saved]
        return [*outputs, *[finals[x] for x in self.step.states], *kept]

    def backward(self, needs: Flags, tensors: Sequence, run: Run) -> list[Tensor | None]:
        """From the sources, the saved values and the results' gradients, a gradient for each source."""
        leaves = [*self.sources, *self.training(needs).saved_leaves]
        grads = tensors[len(leaves) :]
        backward, schedule, _ = self.gradient(needs, tuple([g is not None for g in grads]))
        values: Values = dict(zip(leaves, tensors, strict=False))
        values.update(zip([*backward.incoming, *backward.step.states], grads, strict=False))
        layout = run.layout
        finals, found = schedule.run(
            values, Run(layout, not run.reverse, run.prepared, flush_denormals=self._flushes)
        )
        for x, carry in zip(self.step.states, backward.step.states, strict=False):
            found[x] = finals[carry]
        for total, starts in backward.totals.items():
            t, taken = finals[total], set()
            t = self.backend.column_sums(t) if next(iter(starts)).op == "vector" else t
            for x, start in starts.items():
                part = t.narrow(-1, start, x.width)
                found[x] = part.clone() if start in taken else part  # either may become a leaf's `grad`
                taken.add(start)
        for x, g in backward.gradients.items():
            t = stream(values, g, layout)
            if x.op == "vector":
                t = self.backend.column_sums(t)
            elif x.op == "fixed":
                t = layout.total(t)
            found[x] = t
        for x, index, g in backward.table_reads:
            if (table := x.args[0]) not in found:
                found[table] = torch.zeros(table.width, dtype=self.arithmetic.dtype, device=layout.device)
            add_to_table(found[table], stream(values, index, layout), stream(values, g, layout), x.attr)
        return [found.get(x) if needed else None for x, needed in zip(self.sources, needs, strict=True)]

    def unrolled_backward(self, needs: Flags, tensors: Sequence[Tensor], grads: tuple, run: Run) -> Any:
        """Gradients from the IR run step by step, which can be differentiated again, batched or traced."""
        create_graph = torch.is_grad_enabled()
        wanted = [x for x, needed in zip(self.sources, needs, strict=True) if needed]
        with torch.enable_grad(), torch.autocast(self.arithmetic.device.type, enabled=False):
            # A view of each, or one tensor given twice would collect both of its gradients twice.
            given = {
                x: t.view_as(t) if t.requires_grad else t for x, t in zip(self.sources, tensors, strict=False)
            }
            results = unroll(self.step, given, run.layout, run.reverse)
        used = [i for i, g in enumerate(grads) if g is not None and results[i].requires_grad]
        sources, ends, weights = (
            [given[x] for x in wanted],
            [results[i] for i in used],
            [grads[i] for i in used],
        )
        found = torch.autograd.grad(ends, sources, weights, create_graph=create_graph, allow_unused=True)
        # Steps that lie wholly in the padding are not run, but the plain loop has zeros from them.
        filled = [torch.zeros_like(t) if g is None else g for t, g in zip(sources, found, strict=True)]
        return list(map(dict(zip(wanted, filled, strict=True)).get, self.sources))


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_transformed() -> bool:
    """Whether something needs to see each operator, as `vmap` and tracers do. Kernels would bypass it."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def _is_plain(g: Tensor | None) -> bool:
    return g is None or (type(g) is Tensor and torch._C._has_storage(g) and not g._is_zerotensor())


def _has_nan(tensors: Sequence[Tensor | None]) -> bool:
    """False while a CUDA graph is captured, which cannot wait for the answer."""
    present = [t for t in tensors if t is not None]
    if not present or (present[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    if present[0].is_cpu:
        return any(math.isnan(t.sum()) for t in present)
    return bool(torch.stack([t.sum() for t in present]).isnan().any())


def _launched(method: Any, settings: tuple, tensors: Sequence, run: Run) -> Any:
    """`method(*settings, tensors, run)`, for a method of a program."""
    if not run.replays:
        return method(*settings, tensors, run)
    layout = run.layout
    name = (method, *settings, layout.axes, layout.time_major, run.reverse)

    def function(given: Sequence) -> Any:
        # A graph outlives a frozen cell's packed weights, so it packs its own.
        return method(*settings, given, run if given is tensors else Run(layout, run.reverse))

    return backend_for(layout.device).replayed(name, function, tensors, method.__self__.recordings)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, run: Run, unsaved: list[int], *tensors: Tensor) -> Any:
        """Only `unrolled_backward` needs the `unsaved` tensors, so only it objects if they have changed."""
        needs, layout = ctx.needs_input_grad[3:], run.layout
        schedule, saved, *_ = program.training(needs)
        ctx.history = program.history(needs, layout.plain_steps, layout.table is not None)
        found = _launched(program.forward, (schedule, saved), tensors, run)
        count = len(found) - len(saved)
        results, kept = tuple(found[:count]), [*tensors, *([] if run.recomputes else found[count:])]
        ctx.program, ctx.run, ctx.unsaved = program, run, [(i, kept[i], kept[i]._version) for i in unsaved]
        for i in unsaved:
            kept[i] = None
        ctx.save_for_backward(*kept)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[t for t, places in zip(results, ctx.history, strict=True) if not places]
        )
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        program, needs, tensors = ctx.program, ctx.needs_input_grad[3:], ctx.saved_tensors
        found = None
        if not torch.is_grad_enabled() and not is_transformed() and all(map(_is_plain, grads)):
            if ctx.run.recomputes:
                schedule, saved, *_ = program.training(needs)
                tensors += tuple(program.forward(schedule, saved, tensors, ctx.run)[len(grads) :])
            found = _launched(program.backward, (needs,), tensors + grads, ctx.run)
            # Kernels pass zeros through an unused state, where the loop passes nothing. A NaN can tell.
            if program.gradient(needs, tuple([g is not None for g in grads])).idles and _has_nan(found):
                found = None
        if found is None:
            found = program.unrolled_backward(needs, _with_unsaved(tensors, ctx.unsaved), grads, ctx.run)
        gradients: list[Tensor | None] = [None] * len(found)
        for places, g in zip(ctx.history, grads, strict=True):
            for i in () if g is None else places:
                gradients[i] = found[i]
        return None, None, None, *gradients


def _with_unsaved(saved: Sequence[Tensor], unsaved: list[tuple[int, Tensor, int]]) -> list[Tensor]:
    tensors = list(saved)
    for i, t, version in unsaved:
        if t._version != version:
            raise RuntimeError(
                "an input or a state of a compiled cell was modified by an inplace operation, but second "
                'or batched derivatives need it. Pass a clone, or backend="reference".'
            )
        tensors[i] = t
    return tensors


program_for = lru_cache(maxsize=256)(Program)
