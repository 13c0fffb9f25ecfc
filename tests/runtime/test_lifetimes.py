"""Machine code lives exactly as long as something can run it, and caches have limits."""

import gc
import linecache
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from plain_loop import assert_close, plain_loop

import cellfuse as cf
from cellfuse.codegen.llvm import target
from cellfuse.codegen.llvm.uniform import uniform
from cellfuse.runtime import cache
from cellfuse.runtime.cpu import loop, native
from cellfuse.runtime.cuda import launching
from cellfuse.runtime.devices import kernel_for
from cellfuse.runtime.program import program_for


def empty_caches():
    for cached in (program_for, kernel_for):
        assert cached.cache_info().maxsize
        cached.cache_clear()
    gc.collect()


@pytest.fixture
def engines(monkeypatch):
    """Weak references to the machine code of the loops that are compiled."""
    found, make = [], loop.Launcher.__init__

    def note(kernel, *given):
        make(kernel, *given)
        found.append(weakref.ref(kernel.task.engine))

    empty_caches()
    monkeypatch.setattr(loop.Launcher, "__init__", note)
    return found


def test_code_lasts_through_a_pending_backward_pass_and_no_longer(engines):
    cell, x = cf.GRUCell(3, 21), torch.randn(2, 4, 3)
    want = torch.autograd.grad(plain_loop(cell, x)[0].sum(), cell.gates.kernel)
    loss = cf.dynamic_rnn(cell, x, backend="compiled")[0].sum()
    for _ in range(2):
        empty_caches()
        assert_close(torch.autograd.grad(loss, cell.gates.kernel, retain_graph=True), want, 1e-5)
    assert len(engines) >= 2 and all(engine() for engine in engines)
    del loss, cell
    empty_caches()
    assert not any(engine() for engine in engines)


def test_code_lasts_while_another_thread_runs_it(engines, monkeypatch):
    cell, x, launch = cf.GRUCell(3, 22), torch.randn(2, 4, 3), loop.launch

    def evict_then_launch(task, *given, **options):
        with ThreadPoolExecutor() as pool:
            pool.submit(empty_caches).result()
        assert not task.engine.closed
        launch(task, *given, **options)

    monkeypatch.setattr(loop, "launch", evict_then_launch)
    assert_close(cf.dynamic_rnn(cell, x, backend="compiled"), plain_loop(cell, x), 1e-5)
    assert engines


def test_compiling_leaves_nothing_behind():
    source, sizes = str(uniform(target.current(), "float")), []
    for _ in range(120):
        native.object_code(source, target.current())
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[20] < 2 << 20


def test_the_source_of_a_gpu_kernel_goes_with_it():
    text = "def kernel():\n    pass\n"
    kernel = launching.define(text)
    name = kernel.__code__.co_filename
    assert launching.define(text) is kernel and name in linecache.cache
    del kernel
    gc.collect()
    assert name not in linecache.cache


def test_the_oldest_code_on_disk_makes_room(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLFUSE_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_MOST_BYTES", 300)
    for age, name in enumerate("abcd"):
        monkeypatch.setattr(cache, "_WRITES_PER_TRIM", 1)
        cache.write(name, bytes(100))
        os.utime(cache.folder() / name, (age, age))
    assert [len(cache.read(name)) for name in "abcd"] == [0, 100, 100, 100]
