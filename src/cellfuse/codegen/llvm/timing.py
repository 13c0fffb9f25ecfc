"""The machine code around each share of a parallel launch. It times the launching thread's own."""

from .emit import Function, Module, Pointer, Value
from .target import Target

# The context of `timed`: a task, that one's context, two `timespec`s, and 1 + the launching thread's core.
BEFORE, AFTER, _CORE, WORDS = 2, 4, 6, 7
_MASK_WORDS = 16  # of a `cpu_set_t`


def timed(target: Target, clock: int) -> Module:
    module = Module(target._replace(checked=False))  # its words are the launcher's own
    f = module.entry("timed")
    begin, end, address = f.integers
    context = Pointer(address, "i64")

    def note_time(place: Pointer) -> None:
        with f.when(begin.equals(0)):
            f.call("clock_gettime", f.constant(clock, "i32"), place.address, like=f.constant(0, "i32"))

    if "linux" in target.triple:
        core = f.call("sched_getcpu", like=f.constant(0, "i32")).cast("sext", "i64")
        with f.when(begin.equals(0)):
            (context + _CORE).store(core + 1)
        with f.when((begin > 0) & (core >= 0) & (context + _CORE).load().equals(core + 1)):
            _leave(f, core)
    note_time(context + BEFORE)
    f.call(context.load(), begin, end, (context + 1).load())
    note_time(context + AFTER)
    return module


def _leave(f: Function, core: Value) -> None:
    """Move this thread to any other core that it may use. It may come back.

    While no core is idle, Linux can leave two of OpenMP's threads on one, where each spins for its whole time
    slice waiting for the other. Even a job of the lowest priority on the other cores has that effect.
    """
    mask = Pointer(f.allocate(f"[{_MASK_WORDS} x i64]").cast("ptrtoint", "i64"), "i64")

    def affinity(verb: str) -> Value:
        zero = f.constant(0, "i32")
        return f.call(f"sched_{verb}affinity", zero, 8 * _MASK_WORDS, mask.address, like=zero)

    with f.when((core < 64 * _MASK_WORDS) & affinity("get").equals(0)):
        word = mask + core // 64
        allowed = word.load()
        word.store(allowed & ((f.constant(1) << (core & 63)) ^ -1))
        with f.when(affinity("set").equals(0)):
            word.store(allowed)
            affinity("set")
