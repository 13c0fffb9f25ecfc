"""The CPU's kernels: matmuls, functions, threads, targets and the disk cache."""

import itertools
import math
import os
import subprocess
import sys

import pytest
import torch
from plain_loop import assert_close, assert_compiles, plain_loop, with_gradients
from user_cells import Formula, H, I, make

import cellfuse as cf
from cellfuse import shortcuts
from cellfuse.calls import Call
from cellfuse.codegen.llvm import target
from cellfuse.codegen.llvm.tiles import BLOCK_ROWS, BLOCK_WORDS
from cellfuse.ops import matmuls
from cellfuse.passes.partition import Loop, partition
from cellfuse.runtime import spans
from cellfuse.runtime.cpu import loop, native
from cellfuse.runtime.cpu import threads as pool
from cellfuse.runtime.devices import kernel_for
from cellfuse.runtime.layout import Layout
from cellfuse.runtime.program import program_for

ORDERS = {
    "rows": lambda t: t,
    "columns": lambda t: t.T.contiguous().T,
    "padded": lambda t: torch.cat([t, t * math.nan], 1)[:, : t.shape[1]],
    "scattered": lambda t: torch.stack([t, t * math.nan], 2)[..., 0],
}
ROUNDINGS = [(torch.float64, None), *((torch.float32, r) for r in (None, torch.bfloat16, torch.float16))]


@pytest.mark.parametrize(("dtype", "operands"), ROUNDINGS, ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 70, 131), (7, 1, 3), (13, 37, 65), (5, 0, 4), (210, 1401, 270)]
)
def test_matmul(shape, dtype, operands, threads):
    threads(3)
    rows, inner, columns = shape
    a, b, c = (torch.randn(size, dtype=dtype) for size in ((rows, inner), (inner, columns), (rows, columns)))
    want = a.to(operands or dtype).double() @ b.to(operands or dtype).double()

    def compare(got, want):
        assert (got - want).abs().max() <= 8 * torch.finfo(dtype).eps * max(inner, 1)

    for left, right in itertools.product(ORDERS.values(), repeat=2):
        compare(matmuls.matmul(left(a), right(b), operands=operands), want)
    for order in ORDERS.values():
        compare(matmuls.matmul(order(a), matmuls.prepare(order(b), operands), operands=operands), want)
        compare(matmuls.matmul(order(a), b, order(c), operands=operands), want + c)
        compare(matmuls.matmul(a, b, c[0], out=order(c * math.nan), operands=operands), want + c[0])
        matmuls.matmul(a.T.contiguous().T, b, out := order(c.clone()), out=out, operands=operands)
        compare(out, want + c)
    compare(matmuls.matmul(a[:1].expand_as(a), b, operands=operands), want[:1])


@pytest.mark.parametrize(("dtype", "operands"), ROUNDINGS, ids=str)
def test_a_full_block_stays_inside_its_workspace(dtype, operands, threads, monkeypatch):
    """What lies behind one thread's copies is the next one's."""
    threads(1)
    space = torch.ones(1 << 22, dtype=torch.uint8)
    sizes = []
    monkeypatch.setattr(native, "workspace", lambda size: sizes.append(size) or space)
    a, b = (
        torch.randn(2 * BLOCK_ROWS, 2 * BLOCK_WORDS, dtype=dtype),
        torch.randn(2 * BLOCK_WORDS, 70, dtype=dtype),
    )
    for left, right in itertools.product(ORDERS.values(), repeat=2):
        matmuls.matmul(left(a), right(b), operands=operands)
    assert (space[max(sizes) :] == 1).all()


@pytest.mark.parametrize(("dtype", "operands"), ROUNDINGS[:3], ids=str)
def test_kernels_write_nothing_past_their_buffers(dtype, operands, threads, monkeypatch):
    """Vectors are written whole wherever a buffer leaves room, so sizes lie around their multiples."""
    guards = []

    def guarded(size):
        block = torch.full((size + 4096,), 0xAB, dtype=torch.uint8)
        guards.append(block[size:])
        return block[:size]

    def empty(rows, width, dtype, device):
        return guarded(rows * width * dtype.itemsize).view(dtype).view(rows, width)

    threads(1)
    monkeypatch.setattr(native, "workspace", guarded)
    monkeypatch.setattr(loop.gemm.memory, "empty", empty)
    for rows, inner, columns in itertools.product((1, 17, 419), (1, 33, 351, 703), (1, 63, 65)):
        a, b = torch.ones(rows, inner, dtype=dtype), torch.ones(inner, columns, dtype=dtype)
        for left, right in itertools.product((ORDERS["rows"], ORDERS["columns"]), repeat=2):
            for matrix in (right(b), matmuls.prepare(right(b), operands)):
                assert matmuls.matmul(left(a), matrix, operands=operands).eq(inner).all()
    with torch.autocast("cpu", torch.bfloat16, enabled=operands is not None):
        for name in ("layer_norm_lstm", "matrix_memory", "noisy"):
            cf.check(make(name).to(dtype), torch.randn(5, 3, I, dtype=dtype))
    assert len(guards) > 500 and all(guard.eq(0xAB).all() for guard in guards)


@pytest.mark.parametrize("rows", [BLOCK_ROWS + 7, 1 << 12], ids=["in place", "copied"])
def test_a_transposed_operand_across_several_blocks(rows, threads):
    """Small whole numbers, whose sums are exact."""
    threads(1)
    a, b = (torch.randint(-3, 4, (BLOCK_WORDS + 40, n)).float() for n in (rows, 1100))
    assert torch.equal(matmuls.matmul(a.T, b), a.T @ b)


def test_matmul_checks_its_operands():
    a = torch.ones(3, 4)
    for b, out in ((a, None), (a.T.double(), None), (a.T, torch.ones(2, 3))):
        with pytest.raises(ValueError, match="do not match"):
            matmuls.matmul(a, b, out=out)


def test_offsets_beyond_32_bits(tmp_path):
    """In a sparse file, of which only two pages are touched."""
    far = torch.from_file(str(tmp_path / "sparse"), shared=True, size=2**31 + 8).as_strided(
        (2, 4), (2**31, 1)
    )
    b = torch.randn(4, 3)
    assert_close(matmuls.matmul(far.copy_(torch.randn(2, 4)), b), far.contiguous() @ b, 1e-5)


@pytest.mark.parametrize("count", [2, 3, 4, 5])
@pytest.mark.parametrize("batch", [1, 3, 40])
def test_any_number_of_threads(count, batch, threads, monkeypatch):
    """Few rows on weights beyond a core's cache make threads share each step."""
    cell, x, shapes = cf.GRUCell(I, 333).double(), torch.randn(batch, 6, I).double(), []
    groups = loop.Launcher._thread_groups
    monkeypatch.setattr(
        loop.Launcher, "_thread_groups", lambda *given: shapes.append(groups(*given)) or shapes[-1]
    )
    monkeypatch.setattr(pool, "_account", pool.Account())
    monkeypatch.setattr(pool, "_LONGEST_PAUSE", 0)  # or more threads than cores would soon be left idle
    threads(count)
    assert_compiles(cell, x)
    assert_compiles(cell, x, torch.randint(3, 7, (batch,)), reverse=True)
    assert torch.get_num_threads() == count
    assert any(group_size > 1 if batch < 40 else groups * group_size > 1 for groups, group_size in shapes)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("lengths", [None, [23, 0, 9]])
def test_inference_in_spans_equals_one_pass(lengths, time_major, reverse, monkeypatch):
    def step(m, x, state):
        h = torch.dropout(m.wide(x.repeat(1, 8)) * m.gain + m.rec(state[0]), 0.5, True).tanh()
        return (h, x), (h, state[1] + 1)

    cell, x, found = Formula(step, (H, 1)), torch.randn((23, 3, I) if time_major else (3, 23, I)), []
    cell.wide, cell.gain = torch.nn.Linear(8 * I, H), torch.rand(3, H)
    launches, launch = [], loop.Launcher.launch
    monkeypatch.setattr(loop.Launcher, "launch", lambda *given: launches.append(1) or launch(*given))
    monkeypatch.setattr(spans, "_LEAST_ROWS", 1)
    for numbers in (1 << 20, 1):
        monkeypatch.setattr(spans, "_NUMBERS", numbers)
        torch.manual_seed(0), launches.clear()
        with torch.no_grad():
            results = cf.dynamic_rnn(cell, x, lengths, time_major=time_major, reverse=reverse)
        found.append((results, len(launches)))
    (whole, few), (cut, many) = found
    assert many >= 3 * few > 0
    assert_close(cut, whole, 1e-5)


def test_threads_rest_only_once_waiting_has_cost_more_than_they_saved():
    account = pool.Account()
    for launch in range(100):
        account.book(0.001 if launch % 10 else -0.05)
    assert account.alone_until == 0
    pauses = []
    for saved in [-0.004] * 9 + [0.001] * 10 + [-0.004] * 3:
        account.book(saved)
        pauses.append(account.pause)
    assert pauses[:9] == sorted(pauses[:9]) and pauses[8] == pool._LONGEST_PAUSE
    assert pauses[-1] == pool._SHORTEST_PAUSE and account.alone_until > 0


@pytest.mark.parametrize("batch", [1, 40])
def test_caller_alone_reaches_the_same_bits(batch, threads, monkeypatch):
    cell, x, found = cf.GRUCell(I, 333).double(), torch.randn(batch, 6, I).double(), []
    threads(2)
    for alone_until in (0, math.inf):
        account, booked = pool.Account(), []
        account.alone_until, account.book = alone_until, booked.append
        monkeypatch.setattr(pool, "_account", account)
        found.append(with_gradients(cf.dynamic_rnn(cell, x, backend="compiled"), [*cell.parameters()]))
        assert bool(booked) == (alone_until == 0)
        assert all(abs(saved) < 60 for saved in booked)
    assert_close(*found, 0)


def test_thread_group_finishes_when_only_one_of_its_threads_runs(threads, monkeypatch):
    threads(1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert_compiles(cf.GRUCell(I, 333).double(), torch.randn(2, 6, I).double())


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="counts threads in /proc")
def test_no_thread_pool_of_our_own(threads):
    threads(2)
    torch.ones(1 << 20).sin()
    before = len(os.listdir("/proc/self/task"))
    cf.dynamic_rnn(cf.GRUCell(I, 333).double(), torch.randn(40, 6, I).double(), backend="compiled")
    assert len(os.listdir("/proc/self/task")) <= before


def test_arm_code_is_generated(monkeypatch):
    neon, objects = target.NAMED["neon"], []

    def generate(module, *names):
        objects.append(native.object_code(str(module), module.target))
        return [0] * len(names)

    programs = {
        operands: Call(make(name), torch.zeros(2, 2, I)).decide(insist=True).binding.program
        for name, operands in (("layer_norm_lstm", None), ("mathematics", torch.bfloat16))
    }
    monkeypatch.setattr(target, "current", lambda: neon)
    monkeypatch.setattr(native, "load", generate)
    monkeypatch.setattr(loop.gemm, "library_for", loop.gemm.library_for.__wrapped__)
    for operands, program in programs.items():
        for stage in partition(program.step):
            if isinstance(stage.work, Loop):
                kernel = loop.Kernel(stage.work, program.arithmetic._replace(operands=operands))
                kernel.suited_to(Layout(2, 9, True, program.arithmetic.device))
    assert len(objects) >= 4 and {code[18] for code in objects} == {183}  # ELF's number for AArch64


SCRIPT = """
import torch, cellfuse as cf
from cellfuse.codegen.llvm import target
cell, x = cf.LayerNormBasicLSTMCell(5, 37), torch.randn(7, 4, 5)
cf.check(cell, x, [4, 0, 1, 2, 3, 4, 4])
with torch.autocast("cpu", torch.bfloat16):
    cf.check(cell, x)
cf.check(cf.GRUCell(2, 3), torch.randn(11, 19, 2), [*range(11)])
print(target.current().vector_bytes)
"""


@pytest.mark.skipif(not target.current().has("avx2"), reason="needs AVX2")
def test_avx2_code_runs():
    environment = os.environ | {"CELLFUSE_CPU": "avx2"}
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True) == "32\n"


@pytest.fixture
def reload(tmp_path, monkeypatch):
    """Run a small cell as a new process would, and return how many objects had to be compiled."""
    monkeypatch.setenv("CELLFUSE_CACHE", str(tmp_path))
    cell, x, built, build = (
        Formula(lambda m, x, h: h.cos() + x, I),
        torch.randn(2, 3, I),
        [],
        native.object_code,
    )
    matmuls.matmul(x[0], x[0].T)  # loads the code that all cells share
    monkeypatch.setattr(native, "object_code", lambda *given: built.append(given) or build(*given))

    def run():
        shortcuts._known.clear()
        built.clear(), native._engines.clear(), kernel_for.cache_clear(), program_for.cache_clear()
        assert_close(cf.dynamic_rnn(cell, x, backend="compiled"), plain_loop(cell, x), 1e-6)
        return len(built)

    return run


@pytest.mark.parametrize(
    "damage", [lambda code: b"", lambda code: code[:-9], lambda code: code[:99] + code[100:]]
)
def test_damaged_cache_is_repaired(reload, tmp_path, damage):
    assert (reload(), reload()) == (1, 0)
    for file in tmp_path.glob("kernels/*"):
        file.write_bytes(damage(file.read_bytes()))
    assert (reload(), reload()) == (1, 0)


def test_cache_that_cannot_be_written_only_costs_time(reload, tmp_path):
    (tmp_path / "kernels").write_text("a file in the folder's place stops even root")
    assert (reload(), reload()) == (1, 1)


def test_cache_tells_processors_apart(reload, monkeypatch):
    assert reload() == 1
    other = target.current()._replace(features=target.current().features + ",-prfchw")
    monkeypatch.setattr(target, "current", lambda: other)
    assert reload() == 1
