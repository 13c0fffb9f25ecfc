"""The machine code that tells whether anything in a list of watched words has changed."""

from .emit import Module, Pointer, Value, Variable
from .target import Target

HEADER = ("changed", "get_item", "words", "entries")
ENTRY = 4  # words
DICT_VERSION = 3  # the place of that word in a dict


def watchpoints(target: Target) -> Module:
    """`look` takes a table, and sets its first word if something differs. It needs the interpreter's lock.

    After the `HEADER` come so many words, each an address and its content; then so many entries, each a dict,
    a key, what `get_item` finds, and the dict's version when it last found that. It stops at the first
    difference, since later addresses may be stale.
    """
    module = Module(target._replace(checked=False))  # the addresses are not those of buffers
    f = module.function("look", "i64", 1, 0)
    (table,) = f.pointers
    get_item, words, entries = ((table + i).load() for i in range(1, len(HEADER)))
    position, same = Variable(f.constant(len(HEADER))), Variable(f.constant(1, "i1"))

    def expect(found: Value, wanted: Pointer) -> None:
        with f.when(found.differs(wanted.load())):
            same.set(0)
            table.store(f.constant(1))

    with f.repeat(lambda: same.get() & (position.get() < len(HEADER) + 2 * words)):
        word = table + position.get()
        expect(Pointer(word.load(), "i64").load(), word + 1)
        position.set(position.get() + 2)
    with f.repeat(lambda: same.get() & (position.get() < len(HEADER) + 2 * words + ENTRY * entries)):
        mapping, key, value, version = (table + position.get() + i for i in range(ENTRY))
        now = (Pointer(mapping.load(), "i64") + DICT_VERSION).load()
        with f.when(now.differs(version.load())):
            expect(f.call(get_item, mapping.load(), key.load(), like=now), value)
            version.store(now)
        position.set(position.get() + ENTRY)
    return module
