"""The instructions of a function that name something outside it."""

import dis
from functools import lru_cache
from types import CodeType
from typing import Any, Literal, NamedTuple

_KINDS: dict[str, Any] = {
    **dict.fromkeys(("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"), "global"),
    **dict.fromkeys(
        ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR"), "attribute"
    ),
    **dict.fromkeys(("LOAD_DEREF", "STORE_DEREF"), "closure"),
    **dict.fromkeys(("BEFORE_WITH", "LOAD_SPECIAL"), "with"),
    "IMPORT_FROM": "attribute",
    "IMPORT_NAME": "import",
    "MATCH_CLASS": "match",
    "IS_OP": "identity",
}
_CALL = "PRECALL" if "PRECALL" in dis.opmap else "CALL"
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Path(NamedTuple):
    """An expression such as `self.config.name`, or with `variable` None the constant `names[0]`."""

    variable: str | None
    names: tuple[Any, ...]


class Access(NamedTuple):
    kind: Literal["global", "attribute", "closure", "with", "import", "match", "identity"]
    name: str
    writes: bool
    operands: (
        list[Path | None] | None
    )  # an attribute's owner, both sides of `is`, or a called global's arguments
    only_tested: bool  # whether the value goes no further than a test of its truth, or against None


class Accesses(NamedTuple):
    """By the offsets at which Python reports instructions, and by line."""

    at: dict[int, Access]
    by_line: dict[int | None, list[Access]]
    coming: dict[int, int]  # the offset of the next access, where no jump can come first


@lru_cache(maxsize=4096)
def accesses(code: CodeType) -> Accesses:
    instructions, offsets, prefixes = [], [], []
    for instruction in dis.get_instructions(code):
        prefixes.append(instruction.offset)
        if instruction.opname != "EXTENDED_ARG":
            instructions.append(instruction)
            offsets.append(prefixes)
            prefixes = []
    found: dict[int, Access] = {}
    by_line: dict[int | None, list[Access]] = {}
    for i, instruction in enumerate(instructions):
        if kind := _KINDS.get(instruction.opname):
            operands: Any = None
            if kind == "attribute":
                operands = _on_top(instructions, i, 1)
            elif kind == "identity":
                operands = _on_top(instructions, i, 2)
                if any(path and path.variable is None for path in operands):  # as in `is None`
                    continue
            elif instruction.opname == "LOAD_GLOBAL" and (instruction.arg or 0) & 1:  # it will be called
                operands = _arguments(instructions[i + 1 : i + 64])
            writes, tested = instruction.opname.startswith("STORE"), _tests(instructions[i + 1 : i + 3])
            access = Access(kind, str(instruction.argval), writes, operands, tested and not writes)
            found |= dict.fromkeys(offsets[i], access)
            line = instruction.positions and instruction.positions.lineno
            identifies = kind == "identity" or access.name == "id"
            by_line.setdefault(line, []).append(access if identifies else access._replace(operands=None))
    coming, following = dict[int, int](), None
    for instruction, own in zip(reversed(instructions), reversed(offsets), strict=True):
        if instruction.opcode in _JUMPS or instruction.opname.startswith(
            ("RETURN", "YIELD", "RAISE", "RERAISE")
        ):
            following = None
        if following is not None:
            coming |= dict.fromkeys(own, following)
        if instruction.offset in found:
            following = instruction.offset
    return Accesses(found, by_line, coming)


def _tests(following: list[dis.Instruction]) -> bool:
    names = [instruction.opname for instruction in following]
    return names == ["LOAD_CONST", "IS_OP"] or any(
        name.startswith(("POP_JUMP", "UNARY_NOT", "TO_BOOL")) for name in names[:1]
    )


def _loads(instruction: dis.Instruction) -> list[Path]:
    """The variables, or the constant, that it pushes."""
    name, value = instruction.opname, instruction.argval
    if name == "LOAD_CONST":
        return [Path(None, (value,))]
    if name.startswith("LOAD_FAST") or name in ("LOAD_DEREF", "LOAD_GLOBAL"):
        return [Path(variable, ()) for variable in (value if isinstance(value, tuple) else [value])]
    return []


def _on_top(instructions: list[dis.Instruction], i: int, count: int) -> list[Path | None]:
    """What that instruction finds on the stack, from the top. What is not a plain path is None."""
    found: list[Path | None] = []
    names: list[str] = []
    while len(found) < count and not instructions[i].is_jump_target:
        i -= 1
        if instructions[i].opname == "LOAD_ATTR":
            names.insert(0, instructions[i].argval)
        elif loads := _loads(instructions[i])[::-1]:
            found += [loads[0]._replace(names=(*loads[0].names, *names)), *loads[1:]]
            names = []
        else:
            break
    return [*found, *[None] * count][:count]


def _arguments(instructions: list[dis.Instruction]) -> list[Path | None] | None:
    """Follow the stack up to the call. What is not a plain path is None."""
    stack: list[Path | None] = []
    for instruction in instructions:
        if instruction.opcode in _JUMPS or instruction.is_jump_target:
            break
        if instruction.opname == _CALL and instruction.arg == len(stack):
            return stack
        depth = len(stack) + dis.stack_effect(instruction.opcode, instruction.arg)
        if depth < 1:
            break
        if loads := _loads(instruction):
            stack += loads if len(stack) + len(loads) == depth else [None] * (depth - len(stack))
        elif instruction.opname == "LOAD_ATTR" and depth == len(stack) and (top := stack[-1]):
            stack[-1] = top._replace(names=(*top.names, instruction.argval)) if top.variable else None
        elif instruction.opname in ("PUSH_NULL", "BUILD_LIST", "BUILD_MAP") and depth > len(stack):
            stack.append(None)
        else:  # it replaces at least the top of the stack
            stack = stack[: min(len(stack), depth) - 1]
            stack += [None] * (depth - len(stack))
    return None
