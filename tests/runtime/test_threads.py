import ctypes
import os
import sys
from array import array

import pytest

from cellfuse.codegen.llvm import timing
from cellfuse.runtime.cpu import threads

TASK = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems place threads their own way")
@pytest.mark.parametrize("pinned", [False, True])
def test_a_worker_on_the_callers_core_does_its_share_and_keeps_its_affinity(pinned):
    allowed, seen = os.sched_getaffinity(0), []
    wanted = {min(allowed)} if pinned else allowed
    task = TASK(lambda begin, *_: seen.append((begin, os.sched_getaffinity(0))))
    context = array("q", [ctypes.cast(task, ctypes.c_void_p).value] + [0] * (timing.WORDS - 1))
    os.sched_setaffinity(0, wanted)
    try:
        for share in (0, 1):
            TASK(threads._timed_task())(share, share + 1, context.buffer_info()[0])
    finally:
        os.sched_setaffinity(0, allowed)
    assert seen == [(0, wanted), (1, wanted)]
