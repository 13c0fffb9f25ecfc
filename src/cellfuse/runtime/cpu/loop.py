"""A whole time loop as one native call.

Each thread group takes a range of the batch through all steps, with no word to the others.
A group has several workers only if rows are few or the weights outgrow a core's cache: they then share the
columns of each matmul, and pass a barrier after every phase.
"""

import ctypes
from array import array
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, chain, pairwise

import torch
from torch import Tensor

from ...codegen.llvm import target
from ...codegen.llvm.across import AcrossRenderer
from ...codegen.llvm.barrier import FLAG_WORDS
from ...codegen.llvm.functions import BY_LANE
from ...codegen.llvm.render import GROUP_GAP, LoopTask, Renderer
from ...ir import Weight
from ...passes.narrow import block_instructions, rows_to_repay
from ...passes.partition import Loop
from ...passes.plan import Plan
from ...passes.planner import lay_out
from .. import memory
from ..arithmetic import Arithmetic
from ..layout import Layout
from . import chunks, gemm, native
from .bounds import address, region
from .threads import launch, thread_flushes_denormals, threads_for

_TASK = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_CORE_CACHE = 0.6 * target.core_cache_bytes()  # bytes of weights that stay in one core's own cache
_MOST_ROWS_TO_REPAY = 24  # that make up for reading weights from beyond that cache, however large they are
_WORTH_A_LAUNCH = 10_000_000  # at a single step, whose operands lie in the calling thread's cache
_WORTH_A_BARRIER = 90_000  # multiplications for each worker at a step
_WORTH_SHARING = 600  # instructions for each thread at a step, whose narrow rows share cache lines
_COST_OF_A_COLUMN = 100  # in a fused loop, counted in a matmul's multiplications
_COST_OF_AN_OPERATION = 8  # on one column, likewise


def _constants(values: list[float], dtype: torch.dtype) -> Tensor:
    """Denormal ones are kept, because a kernel outlives the setting under which it was made."""
    flushing = thread_flushes_denormals()
    torch.set_flush_denormal(False)
    try:
        return torch.tensor(values, dtype=torch.float64, device="cpu").to(dtype)
    finally:
        torch.set_flush_denormal(flushing)


class Kernel:
    """Vectors run along a row or, where rows are narrow and many enough, across the batch."""

    def __init__(self, loop: Loop, arithmetic: Arithmetic) -> None:
        self.loop, self.arithmetic, self.reuses = loop, arithmetic, loop.reuses
        self.plan = plan = lay_out(loop, through_indices=True)
        self.lanes = target.current().vector_bytes // arithmetic.dtype.itemsize
        self.rows_stand_alone = all(buffer.kind != "row" for buffer in plan.arguments)
        self._rows_to_repay = rows_to_repay(plan, self.lanes, BY_LANE[native.ELEMENTS[arithmetic.dtype]])
        self.weight_bytes = self._along.weight_bytes if plan.matmuls else 0

    def suited_to(self, layout: Layout) -> "Launcher":
        rows = layout.rows if self.rows_stand_alone else layout.rows / max(layout.steps, 1)
        # A lone row takes as long as two, since nothing else hides its latencies.
        return self._across if min(rows + 1, 0.7 * self.lanes) >= self._rows_to_repay else self._along

    @cached_property
    def _along(self) -> "Launcher":
        plan, library = self.plan, gemm.library_for(self.arithmetic.dtype, self.arithmetic.operands)
        return Launcher(plan, Renderer(plan, target.current(), library.tiling), self.arithmetic, 1, library)

    @cached_property
    def _across(self) -> "Launcher":
        plan = lay_out(self.loop, through_indices=True, across=True)
        code = AcrossRenderer(plan, target.current(), native.ELEMENTS[self.arithmetic.dtype], self.lanes)
        return Launcher(plan, code, self.arithmetic, self.lanes)


class Launcher:
    """The machine code of a plan, which takes `block` rows in the time of one."""

    def __init__(
        self,
        plan: Plan,
        code: LoopTask,
        arithmetic: Arithmetic,
        block: int,
        library: gemm.Library | None = None,
    ) -> None:
        device, dtype, self.operands, _ = arithmetic
        (self.task,) = native.load(code.module, "loop")
        self.block, self.rows_stand_alone = block, all(buffer.kind != "row" for buffer in plan.arguments)
        self.weights = [matmul.weight for matmul in plan.matmuls]
        self.row_bytes = code.scratch_width * dtype.itemsize
        self.worker_bytes = code.private_size * dtype.itemsize
        self.constants = _constants(plan.constants, dtype)
        self.indices = torch.tensor(plan.indices, dtype=torch.int64, device=device)
        self.matmul, per_word = (library.matmul, library.tiling.per_word) if library else (0, 1)
        # An instruction takes a word at a time, however many numbers are in it.
        self.multiplications = sum(p.weight.groups * p.inner * p.columns for p in plan.matmuls) // per_word
        weights = sum(p.weight.alone().groups * p.inner * p.columns for p in plan.matmuls)
        self.weight_bytes = weights * dtype.itemsize // per_word
        columns = sum(fused.columns for fused in plan.fused_loops)
        self.row_work = self.multiplications + _COST_OF_A_COLUMN * columns
        self.block_instructions = block_instructions(plan)
        # A bound on a row's time, which holds for very long expressions and very narrow rows too.
        operations = sum(fused.runs * max(fused.width, 16) * len(fused.nodes()) for fused in plan.fused_loops)
        self.row_cost = self.multiplications * per_word + _COST_OF_AN_OPERATION * operations

    def prepare(self, matrix: Tensor, weight: Weight) -> gemm.Packed:
        return gemm.pack(matrix[0] if weight.shared else matrix, self.operands)

    def launch(
        self,
        arguments: list[Tensor],
        weights: list[gemm.Packed],
        layout: Layout,
        reverse: bool,
        flush_denormals: bool,
    ) -> None:
        if self.rows_stand_alone:  # then steps can be shared out too
            layout = Layout(1, layout.rows, True, layout.device)
        groups, group_size = self._thread_groups(layout)
        workers = groups * group_size
        space = native.workspace(sum(self._sizes(workers, layout)))
        words = self._words(arguments, weights, layout, reverse, workers, group_size, space)
        for shares in chunks.launches(layout, groups, reverse, self.row_cost):
            if group_size > 1:
                space[: workers * FLAG_WORDS * 8].zero_()  # which a recording sees
            launch(self.task, workers, [*words, *chain(*shares)], flush_denormals=flush_denormals)

    def by_step(
        self, arguments: list[Tensor], weights: list[gemm.Packed], layout: Layout, flush_denormals: bool
    ) -> Callable[[int], None]:
        """A function that runs the step at one time. Other kernels may run between its calls."""
        groups = group_size = 1
        if (layout.batch + 4) * self.row_work > _WORTH_A_LAUNCH:
            groups, group_size = self._thread_groups(Layout(1, layout.batch, True, layout.device))
        workers, shares = groups * group_size, list(pairwise(layout.shares(groups)))
        space = memory.empty(1, sum(self._sizes(workers, layout)) // 4, torch.float32, layout.device)
        words = self._words(arguments, weights, layout, False, workers, group_size, space)

        def run(t: int, _alive: object = (arguments, weights, layout)) -> None:
            if group_size > 1:
                ctypes.memset(space.data_ptr(), 0, workers * FLAG_WORDS * 8)
            chunk = [word for share in shares for word in (*share, t, t + 1)]
            launch(self.task, workers, words + chunk, flush_denormals=flush_denormals)

        if workers > 1 or target.CHECKED:
            return run
        context = array("q", [flush_denormals or thread_flushes_denormals(), *words, *shares[0], 0, 0])
        task, start = _TASK(self.task), context.buffer_info()[0]

        def run_alone(t: int, _alive: object = run) -> None:
            context[-2], context[-1] = t, t + 1
            task(0, 1, start)

        return run_alone

    def _sizes(self, workers: int, layout: Layout) -> tuple[int, int, int]:
        """In bytes: of the flags, the workers' own memory and the rows' scratch."""
        return (
            workers * FLAG_WORDS * 8,
            workers * self.worker_bytes,
            layout.batch * self.row_bytes + workers * GROUP_GAP * 8,
        )

    def _words(
        self,
        arguments: list[Tensor],
        weights: list[gemm.Packed],
        layout: Layout,
        reverse: bool,
        workers: int,
        group_size: int,
        space: Tensor,
    ) -> list[int]:
        """The renderer's INTEGERS and POINTERS in their order, then the plan's arguments and weights."""
        table, sizes = layout.table, self._sizes(workers, layout)
        return [
            *(layout.steps, reverse, layout.pitch, layout.stride, group_size, self.matmul),
            0 if table is None else region(table.ctypes.data, table.nbytes),
            *map(region, accumulate(sizes, initial=space.data_ptr()), sizes),
            *map(address, (self.constants, self.indices, *arguments)),
            *[address(packed.panels) for packed in weights],
        ]

    def _thread_groups(self, layout: Layout) -> tuple[int, int]:
        """How many thread groups, of how many workers. Thread groups grow for as long as that helps."""
        if self.block > 1:
            blocks = -(-layout.batch // self.block)
            work = blocks * self.block_instructions
            threads = threads_for(layout.steps * work * _COST_OF_AN_OPERATION)
            return max(min(threads, blocks, work // _WORTH_SHARING), 1), 1
        reading = (
            4 if self.weight_bytes < 1.5 * _CORE_CACHE else 12
        )  # the weights, in the time of so many rows
        threads = threads_for((layout.rows + reading) * self.row_work // 2)  # their operands change cores too
        group_size = 1
        for larger in range(2, threads + 1):
            if threads % larger == 0:
                rows = layout.rows / layout.steps * group_size / threads  # of one thread group at one step
                caches = self.weight_bytes / group_size / _CORE_CACHE
                streams_weights = caches > 1 and rows < min(1.3 * caches, _MOST_ROWS_TO_REPAY)
                leaves_threads_idle = rows < 1 and self.multiplications / larger >= _WORTH_A_BARRIER
                if not streams_weights and not leaves_threads_idle:
                    break
                group_size = larger
        return min(threads // group_size, layout.batch), group_size
