"""The machine code that tells whether anything in a list of watched words has changed."""

from .emit import Module, Pointer, Variable
from .target import Target

HEADER = ("changed", "get_item", "words", "entries")


def watchpoints(target: Target) -> Module:
    """`look` takes a table, and sets its first word if something differs. It needs the interpreter's lock.

    After the `HEADER` come so many words, each an address and its content; then so many entries, each a dict,
    a key and what `get_item` finds. It stops at the first difference, since later addresses may be stale.
    """
    module = Module(target._replace(checked=False))  # the addresses are not those of buffers
    f = module.function("look", "i64", 1, 0)
    (table,) = f.pointers
    get_item, words, entries = ((table + i).load() for i in range(1, len(HEADER)))
    position, same = Variable(f.constant(len(HEADER))), Variable(f.constant(1, "i1"))
    for size, end in ((2, words * 2), (3, words * 2 + entries * 3)):
        with f.repeat(lambda end=end: same.get() & (position.get() < end + len(HEADER))):  # type: ignore[misc]
            first, *rest = ((table + position.get() + i).load() for i in range(size))
            found = (
                f.call(get_item, first, rest[0], like=first) if size == 3 else Pointer(first, "i64").load()
            )
            with f.when(found.differs(rest[-1])):
                same.set(0)
                table.store(f.constant(1))
            position.set(position.get() + size)
    return module
