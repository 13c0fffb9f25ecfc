"""Write LLVM IR as if it were Python: values with operators, and loops and branches as `with` blocks."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

from .target import Target

_BYTES = {"i32": 4, "i64": 8, "float": 4, "double": 8}
_SUFFIXES = {"float": "f32", "double": "f64"}
_WIDEST_ACCESS = 256  # bytes
# Checked mode's report: the offset of a stray access and the size of its buffer, then zeros for stray loads
# to read, then room for stray stores.
REPORT_WORDS = 2 + 2 * _WIDEST_ACCESS // 8


def _operator(integer: str, floating: str = "", flipped: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        a, b = (self.like(other), self) if flipped else (self, self.like(other))
        instruction = floating if self.element in _SUFFIXES else integer
        element = "i1" if "cmp" in instruction else self.element
        return self.code.value(element, self.lanes, f"{instruction} {a}, {b.name}")

    return method


class Value:
    """A scalar (`lanes` 0) or a vector. No fast-math flag is ever set, so NaN stays NaN."""

    def __init__(self, code: Function, element: str, lanes: int, name: str) -> None:
        self.code, self.element, self.lanes, self.name = code, element, lanes, name

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def suffix(self) -> str:
        return f"v{self.lanes}" * bool(self.lanes) + _SUFFIXES.get(self.element, self.element)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Any) -> Value:
        return other if isinstance(other, Value) else self.code.constant(other, self.element, self.lanes)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", flipped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", flipped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    equals, differs = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp une")

    def __neg__(self) -> Value:
        return self.code.value(self.element, self.lanes, f"fneg {self}")

    def select(self, then: Any, otherwise: Any) -> Value:
        model = next((x for x in (then, otherwise) if isinstance(x, Value)), None) or self.code.constant(0)
        return self.code.value(
            model.element, model.lanes, f"select {self}, {model.like(then)}, {model.like(otherwise)}"
        )

    def at_most(self, limit: Any) -> Value:
        return (self > limit).select(limit, self)

    def at_least(self, limit: Any) -> Value:
        return (self < limit).select(limit, self)

    def cast(self, instruction: str, element: str, lanes: int | None = None) -> Value:
        lanes = self.lanes if lanes is None else lanes
        return self.code.value(
            element, lanes, f"{instruction} {self} to {Value(self.code, element, lanes, '').type}"
        )

    def opaque(self) -> Value:
        """The same integer in a register, of which LLVM knows nothing and so rewrites nothing."""
        return self.code.value(self.element, 0, f'call {self.type} asm "", "=r,0"({self}) memory(none)')

    def intrinsic(self, name: str, *others: Any) -> Value:
        return self.code.call(f"llvm.{name}.{self.suffix}", self, *map(self.like, others), like=self)

    def shuffle(self, other: Value, order: Sequence[int]) -> Value:
        return self.code.value(
            self.element, len(order), f"shufflevector {self}, {other}, {self.code.numbers(order)}"
        )

    def lane(self, index: Value | int) -> Value:
        return self.code.value(self.element, 0, f"extractelement {self}, {self.code.constant(0).like(index)}")

    def with_lane(self, index: Value | int, scalar: Value) -> Value:
        return self.code.value(
            self.element, self.lanes, f"insertelement {self}, {scalar}, {self.code.constant(0).like(index)}"
        )

    def splat(self, lanes: int) -> Value:
        first = self.code.constant(0, self.element, lanes).with_lane(0, self)
        return first.shuffle(first, [0] * lanes)


class Pointer:
    """An address held as an integer, with the type of what it points to.

    In checked mode `bounds` are the first address of the buffer that it came from, and the one past its end.
    """

    def __init__(self, address: Value, element: str, bounds: tuple[Value, ...] = ()) -> None:
        self.address, self.element, self.bounds, self.code = address, element, bounds, address.code

    def __add__(self, elements: Value | int) -> Pointer:
        return Pointer(self.address + elements * self.size, self.element, self.bounds)

    @property
    def size(self) -> int:
        return _BYTES[self.element]

    @property
    def words(self) -> tuple[Value, ...]:
        return self.address, *self.bounds

    def to(self, element: str) -> Pointer:
        return Pointer(self.address, element, self.bounds)

    def opaque(self, elements: Value) -> Pointer:
        """So many elements on; see `Value.opaque`."""
        return Pointer((self + elements).address.opaque(), self.element, self.bounds)

    def within(self, elements: Value | int) -> Pointer:
        """The start of a buffer of its own, which is a part of this pointer's."""
        if not self.bounds:
            return self
        low, high = self.bounds
        low = self.address.at_least(low)
        return Pointer(
            self.address, self.element, (low, (self + elements).address.at_most(high).at_least(low))
        )

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        address, *bounds = map(condition.select, other.words, self.words)
        return Pointer(address, self.element, tuple(bounds))

    def access(self, lanes: int = 0, mask: Value | None = None, writes: bool = True) -> Value:
        """The operand of a load or a store. In checked mode, one outside the buffer goes to the report."""
        code, address = self.code, self.address
        if code.checked:
            low, high = self.bounds
            count = code.constant(max(lanes, 1))
            if mask:  # up to its last lane that is on
                bits = mask.cast("bitcast", f"i{lanes}", 0)
                zeros = code.call(f"llvm.ctlz.i{lanes}", bits, code.constant(0, "i1"), like=bits)
                count -= zeros if lanes == 64 else zeros.cast("zext", "i64")
            end = address + count * self.size
            outside = (count > 0) & ((address < low) | (end > high))
            # Without branches, which would take the sums of a tile out of their registers.
            report = outside.select(code.report, code.unread.cast("ptrtoint", "i64"))
            for i, word in enumerate(((address < low).select(address, end - 1) - low, high - low)):
                code.write(f"store {word}, {(report + 8 * i).cast('inttoptr', 'ptr')}")
            address = outside.select(code.report + 16 + _WIDEST_ACCESS * writes, address)
        return address.cast("inttoptr", "ptr")

    def load(self, lanes: int = 0, mask: Value | None = None) -> Value:
        zero, source = self.code.constant(0, self.element, lanes), self.access(lanes, mask, writes=False)
        if mask is None:
            return self.code.value(self.element, lanes, f"load {zero.type}, {source}, align {self.size}")
        alignment = self.code.constant(self.size, "i32")
        return self.code.call(f"llvm.masked.load.{zero.suffix}.p0", source, alignment, mask, zero, like=zero)

    def store(self, value: Value, mask: Value | None = None) -> None:
        target = self.access(value.lanes, mask)
        if mask is None:
            self.code.write(f"store {value}, {target}, align {self.size}")
        else:
            alignment = self.code.constant(self.size, "i32")
            self.code.call(f"llvm.masked.store.{value.suffix}.p0", value, target, alignment, mask)

    def store_first(self, value: Value, count: int) -> None:
        """So many lanes. Without AVX-512, a masked store takes many times as long as a few plain ones."""
        if count < value.lanes and self.code.module.target.has("avx512f"):
            return self.store(value, self.code.first_lanes(count, value.lanes))
        done = 0
        while done < count:
            lanes = 1 << ((count - done).bit_length() - 1)
            (self + done).store(
                value if lanes == value.lanes else value.shuffle(value, range(done, done + lanes))
            )
            done += lanes

    def prefetch(self, locality: int = 3) -> None:
        """Only a hint, so it may lie anywhere."""
        hints = (self.code.constant(n, "i32") for n in (0, locality, 1))
        self.code.call("llvm.prefetch.p0", self.address.cast("inttoptr", "ptr"), *hints)


class Variable:
    def __init__(self, first: Value) -> None:
        self._model, self._slot = first, first.code.allocate(first.type)
        self.set(first)

    def get(self) -> Value:
        model = self._model
        return model.code.value(model.element, model.lanes, f"load {model.type}, {self._slot}")

    def set(self, value: Any) -> None:
        self._model.code.write(f"store {self._model.like(value)}, {self._slot}")


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}

    def entry(self, name: str) -> Function:
        """A function of three integers, as PyTorch's thread pool calls it."""
        self.functions[name] = Function(self, name, 3, "")
        return self.functions[name]

    def function(self, name: str, element: str, pointers: int, integers: int) -> Function:
        """A function for generated code to `invoke`. It takes its pointers first, and returns nothing."""
        checked = self.target.checked
        words = 3 if checked else 1  # of a pointer
        f = self.functions[name] = Function(self, name, pointers * words + integers + checked, "noinline")
        given = iter(f.parameters)
        f.pointers = [Pointer(next(given), element, tuple(islice(given, words - 1))) for _ in range(pointers)]
        f.integers = list(islice(given, integers))
        if checked:
            f.report = next(given)
        return f

    def __str__(self) -> str:
        external = [text for name, text in self.declarations.items() if name not in self.functions]
        return "\n".join([*external, *map(str, self.functions.values())])


class Function:
    """All parameters are 64-bit integers, addresses included."""

    report: Value  # its address, in checked mode

    def __init__(self, module: Module, name: str, parameters: int, attributes: str) -> None:
        self.module, self.name, self.attributes = module, name, attributes
        self.parameters = [Value(self, "i64", 0, f"%p{i}") for i in range(parameters)]
        self.pointers, self.integers = list[Pointer](), self.parameters
        self.checked = module.target.checked
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def __str__(self) -> str:
        width = self.module.target.vector_bytes * 8
        wide = f'"min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        parameters = ", ".join(map(str, self.parameters))
        head = f"define void @{self.name}({parameters}) nounwind {self.attributes} {wide} {{"
        return "\n".join([head, *self._slots, *self._lines, "  ret void", "}"])

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def write(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def value(self, element: str, lanes: int, instruction: str) -> Value:
        result = Value(self, element, lanes, self._fresh("%v"))
        self.write(f"{result.name} = {instruction}")
        return result

    def allocate(self, type_: str) -> Value:
        slot = Value(self, "ptr", 0, self._fresh("%s"))
        self._slots.append(f"  {slot.name} = alloca {type_}")
        return slot

    @cached_property
    def unread(self) -> Value:
        """Where checked mode writes the report of an access that is in order."""
        return self.allocate("[2 x i64]")

    def null(self, element: str) -> Pointer:
        zero = self.constant(0)
        return Pointer(zero, element, (zero, zero) if self.checked else ())

    def constant(self, number: float, element: str = "i64", lanes: int = 0) -> Value:
        text = str(number)
        if element in _SUFFIXES:
            exact = struct.unpack("f", struct.pack("f", number))[0] if element == "float" else number
            text = "0x" + struct.pack(">d", exact).hex()
        return Value(self, element, lanes, f"splat ({element} {text})" if lanes else text)

    def numbers(self, values: Sequence[int]) -> Value:
        return Value(self, "i32", len(values), f"<{', '.join(f'i32 {n}' for n in values)}>")

    def first_lanes(self, count: Value | int, lanes: int) -> Value:
        """A mask. `count` may lie outside 0..lanes."""
        count = self.constant(0).like(count).at_most(lanes).cast("trunc", "i32")
        return self.numbers(range(lanes)) < count.splat(lanes)

    def invoke(self, callee: str | Value, pointers: Sequence[Pointer], *integers: Value | int) -> None:
        """Call what `Module.function` defined, in this module or at an address."""
        words = [word for pointer in pointers for word in pointer.words]
        self.call(callee, *words, *integers, *([self.report] if self.checked else []))

    def call(self, callee: str | Value, *arguments: Any, like: Value | None = None) -> Any:
        values = [self.constant(0).like(a) for a in arguments]
        returns = like.type if like else "void"
        if isinstance(callee, str):
            self.module.declarations[callee] = (
                f"declare {returns} @{callee}({', '.join(v.type for v in values)})"
            )
        name = f"@{callee}" if isinstance(callee, str) else callee.cast("inttoptr", "ptr").name
        instruction = f"call {returns} {name}({', '.join(map(str, values))})"
        return self.value(like.element, like.lanes, instruction) if like else self.write(instruction)

    def _branch(self, condition: Value, then: str, otherwise: str) -> None:
        self.write(f"br {condition}, label %{then}, label %{otherwise}")
        self._lines.append(f"{then}:")

    def _jump(self, to: str, following: str) -> None:
        self.write(f"br label %{to}")
        self._lines.append(f"{following}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, end = self._fresh("then"), self._fresh("end")
        self._branch(condition, then, end)
        yield
        self._jump(end, end)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, end = map(self._fresh, ("test", "body", "end"))
        self._jump(test, test)
        self._branch(condition(), body, end)
        yield
        self._jump(test, end)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        counter = Variable(self.constant(0).like(start))
        with self.repeat(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)
