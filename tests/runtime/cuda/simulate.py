"""Run the CUDA backend on CPU tensors in Triton's interpreter: `simulate.py NAME:MODE...`.

It is a process of its own because Triton decides at import, from TRITON_INTERPRET, whether to interpret.
"""

import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import optree
import torch
from codegen import operations
from plain_loop import assert_close, plain_loop, with_gradients
from runtime.cuda import linear_cases
from runtime.cuda.cases import build
from triton.language import tensor
from triton.runtime import interpreter
from user_cells import random_state

import cellfuse as cf
from cellfuse.codegen.triton import geometry
from cellfuse.ops import rows
from cellfuse.ops.softmax_loss import loss_and_gradients
from cellfuse.passes.partition import partition
from cellfuse.runtime import program, schedule, stages
from cellfuse.runtime.cuda import launching, loop, parallel


class Libdevice:
    """The interpreter has no libdevice, so its functions are the references of the primitives' tests."""

    def __getattr__(self, name):
        name = {"rint": "round"}.get(name, name.removesuffix("_rn"))

        def call(*args):
            given = [np.array(x.handle.data) for x in args]
            with np.errstate(all="ignore"):
                data = operations.reference(name, [*map(torch.from_numpy, given)]).astype(given[0].dtype)
            return tensor(interpreter.TensorHandle(data, args[0].dtype), args[0].type)

        return call


class Together:
    """The interpreter runs programs one after another; ours wait for each other, so each gets a thread."""

    def __init__(self, text):
        self.kernel = define(text)
        self.kernel.fn.__globals__.update(libdevice=Libdevice(), prefetch=lambda pointers: None)

    def __getitem__(self, grid):
        if "chunk_steps" in self.kernel.arg_names:  # these never wait
            return self.kernel[grid]
        body, names, failures = self.kernel.rewrite(), self.kernel.arg_names, []

        def worker(number, arguments):
            try:
                local.number = number
                body(**arguments)
            except BaseException as error:
                failures.append(error)

        def all_at_once(**arguments):
            threads = [
                threading.Thread(target=worker, args=(n, arguments), daemon=True) for n in range(grid[0])
            ]
            for thread in threads:
                thread.start()
            while any(thread.is_alive() for thread in threads) and not failures:
                time.sleep(0.002)
            if failures:
                raise failures[0]

        wrapper = eval(
            f"lambda {', '.join(names)}: run(**locals())", {**body.__globals__, "run": all_at_once}
        )
        return interpreter.GridExecutor(wrapper, names, (1,))


def atomic(*args):
    time.sleep(0)  # let the others run while this one waits
    return atomic_rmw(*args)


def own_program_id(axis):
    if not hasattr(local, "number"):
        return program_id(axis)
    return interpreter.TensorHandle(np.array([local.number], np.int32), interpreter.tl.int32)


def patch_tensor(cls, scope):
    """NumPy 2.4 no longer converts an array of one element to an integer."""

    def set_attr(owner, name, value):  # at once, since other programs' threads are running
        scope.set_attr(owner, name, (lambda t: int(t.handle.data.item())) if name == "__index__" else value)

    patch_lang_tensor(cls, SimpleNamespace(set_attr=set_attr))


def cast(source, to):
    """The interpreter rounds to bfloat16 in its own way, and reads no denormal back."""
    if to.scalar.is_bf16():
        bits = torch.from_numpy(source.data).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), to.scalar)
    if source.dtype.is_bf16():
        return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), to.scalar)
    return cast_impl(source, to)


def check_operations():
    with mock.patch.object(rows, "kernel_for", loop.Kernel):
        for dtype in operations.DTYPES:
            for name in operations.PRIMITIVES:
                operations.check_primitive(name, dtype, count=4)
            operations.check_exact_points(dtype)
            for shape in operations.SCAN_SHAPES:
                operations.check_scans(*shape, dtype)


def check_softmax():
    """The language model's loss, over some of the words, against the CPU's kernel."""
    layer = torch.randn(3, 5), torch.randn(37, 5), torch.randn(37), torch.tensor([0, 1, 36])
    want = loss_and_gradients(*layer, negatives=(negatives := torch.arange(37) % 3 == 1))
    with mock.patch.object(rows, "kernel_for", loop.Kernel):
        torch.testing.assert_close(loss_and_gradients(*layer, negatives=negatives), want)


@contextmanager
def parallel_over_time(form):
    """In chunks of three steps. Gives a list that grows by each launch's flags of the sequences run again."""
    again = []

    def suited_to(kernel, layout):
        launcher = form(kernel, layout) if kernel.chunked else kernel

        def noting(*args):
            if args[5:] and args[5].number == 1:
                again.append(args[5].arguments[0].flatten().bool().tolist())
            launcher.launch(*args)

        return SimpleNamespace(weights=launcher.weights, prepare=launcher.prepare, launch=noting)

    with (
        mock.patch.multiple(
            parallel, _LEAST_STEPS=0, _SHORTEST_CHUNK=3, _CHUNKS_PER_PASS=1, _MOST_PROGRAMS=9
        ),
        mock.patch.object(stages, "kernel_for", parallel.ParallelKernel),
        mock.patch.object(loop.Kernel, "suited_to", suited_to),
    ):
        yield again


def check_linear(name, form):
    make, steps, options = linear_cases.CALLS[name]
    cell, x = make(), torch.randn(2, steps, 2, requires_grad=True)
    state = optree.tree_map(torch.Tensor.requires_grad_, random_state(cell, 2))
    sources = [x, *optree.tree_leaves(state), *cell.parameters()]
    want = with_gradients(plain_loop(cell, x, state=state, **options), sources)
    options = dict(options)
    lengths, axis = options.pop("lengths", None), int(name == "state_space")  # which is time-major
    with parallel_over_time(form) as again:
        y, last = cf.dynamic_rnn(cell, x.transpose(0, axis), lengths, state, time_major=bool(axis), **options)
        assert_close(with_gradients((y.transpose(0, axis), last), sources), want, 1e-5)
    assert again == [[False, False]] * 2, again


def check_extremes(form):
    """All at once, a sequence to each. Only those that need it are run again."""
    gates, terms, first = (torch.tensor(part) for part in zip(*linear_cases.EXTREMES.values(), strict=True))
    cell, x = linear_cases.Affine(), torch.stack([gates, terms], -1)
    with parallel_over_time(form) as again:
        got = cf.dynamic_rnn(cell, x, None, first[:, None], backend="compiled")
    torch.testing.assert_close(got, plain_loop(cell, x, None, first[:, None]), rtol=0, atol=0, equal_nan=True)
    assert again == [[False, *[True] * 8, False]], again


local, define, builder = threading.local(), launching.define, interpreter.interpreter_builder
atomic_rmw, builder.create_atomic_rmw = builder.create_atomic_rmw, atomic
cast_impl, builder.cast_impl = builder.cast_impl, cast
patch_lang_tensor, interpreter._patch_lang_tensor = interpreter._patch_lang_tensor, patch_tensor
program_id, builder.create_get_program_id = builder.create_get_program_id, own_program_id
launching.define, stages.kernel_for = Together, loop.Kernel
schedule.partition = lambda step, hoist, fuse: partition(step, hoist)  # the stages that a GPU gets
np.seterr(all="ignore")

FORMS = {
    "in_registers": lambda self, layout: self._in_registers,
    "stepped": lambda self, layout: self._stepped,
}
SHARED_BYTES = {"in_registers": 0, "alone": 1 << 22, "thread_group": 40_000, "streamed": 0, "stepped": 0}
for case in sys.argv[1:]:
    name, mode = case.split(":")
    loop.chip_of = lambda device, mode=mode: geometry.Chip(6, SHARED_BYTES[mode])
    loop.Kernel.suited_to = FORMS.get(mode, lambda self, layout: self)
    program.program_for.cache_clear()
    if name == "softmax":
        check_softmax()
    elif name in linear_cases.CALLS:
        torch.manual_seed(0)
        check_linear(name, loop.Kernel.suited_to)
    elif name == "extremes":
        check_extremes(loop.Kernel.suited_to)
    elif name == "operations":
        check_operations()
    else:
        cell, x, lengths, state, options = build(name, "cpu", torch.float32)
        cf.check(cell, x, lengths, state, **options)
    print(case, "agrees", flush=True)
