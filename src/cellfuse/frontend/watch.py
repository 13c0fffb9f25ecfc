"""Watch the Python of one real step, instruction by instruction, and keep its snapshot ahead of it."""

import gc
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch.nn.modules._functions import BackwardHookFunction

from . import function_mode, natives, operator_mode, torchscript
from .applying import Application, is_forward
from .bytecode import Access, Accesses, Path, accesses
from .custom_operators import kernels_behind
from .errors import CELLFUSE, TORCH
from .recorder import Recorder, hide_from_dynamo
from .snapshot import Snapshot

_UNKNOWN = object()
_ACCESSORS = ("__getattr__", "__getattribute__", "__setattr__", "__delattr__")
_EXPOSE_ATTRIBUTES = {"__dict__", "__getstate__", "__reduce__", "__reduce_ex__", *_ACCESSORS}
_EXPOSE_ANYTHING = {
    *("__globals__", "__closure__", "__subclasses__", "__builtins__"),
    *("gi_frame", "tb_frame", "grad_fn"),
}
_OUR_CALLBACKS = {function_mode.__file__, operator_mode.__file__}
_FIELDS, _FIELD = re.compile(r"\{[^{} ]*\}"), re.compile(r"\.([^\W\d]\w*)")
_DRIVERS = (f"{CELLFUSE}drivers.py", f"{CELLFUSE}scanning.py")
_CHECKPOINT = torch.utils.checkpoint.__file__
_HIGHER_ORDER = f"{TORCH}_higher_order_ops"


class Watch:
    """`classes` are those of the objects that the step is given, beside the cell."""

    # Python 3.12 and 3.13 may stop reporting instructions beside a profiler. From then on, all that a line
    # names counts as read when it begins.
    sees_instructions = True

    def __init__(self, cell: Any, classes: Iterable[type], recorder: Recorder) -> None:
        self.recorder = recorder
        self.places: dict[str, str] = {}  # the line of the user's that last wrote, or else first read, a name
        self._place, self._thread, self._collecting = "?", threading.get_ident(), False
        self._defined: dict[int, CodeType] = {}  # code of which the step may make functions
        self._tables: dict[int, Accesses] = {}  # by the id of the code that has run
        self._expected: dict[
            int, int
        ] = {}  # by the id of a running frame: an offset that it must not pass unseen
        self._application: Application | None = None
        self.snapshot = Snapshot(cell, lambda what: recorder.refuse(what, self._place))
        self._safely(self.snapshot.follow, cell, "cell")
        for kind in classes:
            self._safely(self.snapshot.add_root, kind, kind.__name__)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A debugger or a coverage tool is set aside for this one step."""
        other, mine = sys.gettrace(), self._on_call
        # Python 3.12 reports instructions only if some frame has asked beforehand. If that frame ran untraced
        # while another thread is traced, it would crash.
        (_ for _ in ()).gi_frame.f_trace_opcodes = True  # type: ignore[attr-defined]
        first, last = partial(self._on_collection, "start"), partial(self._on_collection, "stop")
        gc.callbacks.insert(0, first)
        gc.callbacks.append(last)
        sys.settrace(mine)
        try:
            with torchscript.interpreted():
                yield
        finally:
            gc.callbacks.remove(first)
            gc.callbacks.remove(last)
            undisturbed = sys.gettrace() is mine
            if undisturbed or sys.gettrace() is None:
                sys.settrace(other)
            self.snapshot.obstacle = self.recorder.refuse  # no cycle may keep what the step reached alive
            unfinished, self._application = self._application, None
            if unfinished or not undisturbed:
                self.recorder.refuse("the step's code could not be watched to its end", self._place)

    def _on_collection(self, awaited: str, phase: str, details: dict) -> None:
        """What the garbage collector happens to run during a step is no part of it."""
        if phase == awaited and threading.get_ident() == self._thread:
            self._collecting = phase == "start"

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Callable | None:
        code = frame.f_code
        if code.co_filename.startswith(_HIGHER_ORDER) and not self._collecting:
            self.recorder.refuse(f"`{code.co_name}`: the compiler has no rule for it")
            self.recorder.withdraw()  # it runs Dynamo, which cannot trace through the modes
        if self._collecting or self.recorder.refusal or code.co_filename in _OUR_CALLBACKS:
            return None
        if (caller := frame.f_back) and caller.f_lasti > self._expected.get(id(caller), sys.maxsize):
            self._missed_instructions()
        if self.recorder.tracking and not self._application and is_forward(frame):
            self._safely(self._begin_application, frame)
            return self._follow(frame) or self._on_other
        return self._follow(frame)

    def _follow(self, frame: FrameType) -> Callable | None:
        code = frame.f_code
        if id(code) in self._defined or self.snapshot.reaches(code) or natives.is_transparent(code):
            return self._safely(self._enter, frame)
        # A library's inner workings are its own affair, once the way into it has been accepted.
        generated = code.co_filename == "<string>" and frame.f_back  # as a named tuple's constructor is
        if not natives.is_library(generated.f_code if generated else code):
            for kernel in kernels_behind(frame):
                self._safely(self.snapshot.add_root, kernel, code.co_name)
            if self.snapshot.reaches(code):
                return self._safely(self._enter, frame)
            place = f"{code.co_filename}:{code.co_firstlineno}"
            self.recorder.refuse(f"`{code.co_name}` ran, but nothing that can be guarded leads to it", place)
        return None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Callable:
        self._on_other(frame, event, argument)
        expected, offset = self._expected.pop(id(frame), None), frame.f_lasti
        if event != "exception" and expected is not None and offset > expected:
            self._missed_instructions()
        elif event == "opcode":
            table = self._tables[id(frame.f_code)]
            if offset in table.coming:
                self._expected[id(frame)] = table.coming[offset]
            if offset in table.at:
                self._safely(self._before, table.at[offset], frame)
        elif event == "return":
            frame.f_trace_opcodes = False  # a generator may be resumed untraced
        return self._on_event

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Callable:
        self._on_other(frame, event, argument)
        for access in self._tables[id(frame.f_code)].by_line.get(frame.f_lineno, ()):
            self._safely(self._before, access, frame)
        return self._on_line

    def _missed_instructions(self) -> None:
        Watch.sees_instructions = False
        self.recorder.refuse("Python did not report all of the step's instructions", self._place)

    def _safely(self, method: Callable, *arguments: Any) -> Any:
        """An object that cannot be looked into must not make the user's step fail."""
        try:
            with torch._C.DisableTorchFunction():
                return None if self.recorder.refusal else method(*arguments)
        except Exception as error:
            self.recorder.refuse(f"what the step reaches cannot be read ({error!r})", self._place)

    def _enter(self, frame: FrameType) -> Callable | None:
        code = frame.f_code
        if code.co_filename in _DRIVERS and code.co_name.endswith(("rnn", "scan")):
            self.recorder.refuse("a driver call inside the step")
        if code.co_name in _ACCESSORS and code.co_argcount > 1:
            self.snapshot.add_name(str(frame.f_locals.get(code.co_varnames[1])))
        if natives.is_transparent(code):
            return self._on_transparent(frame)
        if id(code) not in self._tables:
            self._defined |= {id(inner): inner for inner in code.co_consts if type(inner) is CodeType}
            self._tables[id(code)] = accesses(code)
            for template in (text for text in code.co_consts if type(text) is str):
                for name in _FIELD.findall(" ".join(_FIELDS.findall(template))):  # `str.format` reads these
                    self.snapshot.add_name(name)
        self.snapshot.add_running(code)
        table = self._tables[id(code)]
        if not self.sees_instructions:
            return self._on_line(frame, "call", None)
        # With no instruction reported, the frame's first access is passed unseen.
        self._expected[id(frame)] = next((at for at in table.at if at > frame.f_lasti), sys.maxsize)
        # Python 3.13 wants the callback set first.
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = self._on_event, False, True
        return self._on_event

    def _on_transparent(self, frame: FrameType) -> Callable | None:
        code = frame.f_code
        if code.co_filename == _CHECKPOINT:
            self.recorder.expect_generator_use()
        elif code.co_name == "__getattr__" and code.co_argcount == 1:  # a module that loads names on demand
            frame.f_trace_lines = False
            return self._on_loaded
        return None

    def _begin_application(self, forward: FrameType) -> None:
        if forward.f_code is BackwardHookFunction.forward.__code__:
            self.recorder.refuse("a backward hook")
        self._application = Application(forward, self.recorder)
        if caller := forward.f_back:
            caller.f_trace = caller.f_trace or self._on_other

    def _on_other(self, frame: FrameType, event: str, value: Any) -> Callable:
        """All that is wanted of a frame that is not watched otherwise."""
        if self._application and self._safely(self._application.hear, frame, event, value):
            self._application = None
        return self._on_other

    def _on_loaded(self, frame: FrameType, event: str, value: Any) -> Callable:
        if event == "return":
            self._safely(self.snapshot.add_root, value, str(frame.f_locals.get("name")))
        return self._on_loaded

    def _before(self, access: Access, frame: FrameType) -> None:
        kind, name, writes, operands, _ = access
        snapshot, file = self.snapshot, frame.f_code.co_filename
        if not natives.is_library(frame.f_code):
            self._place = f"{file}:{frame.f_lineno}"
            if kind == "identity" or (kind == "global" and name == "id"):
                self._compare_identity([_value(path, frame) for path in operands or [None]])
        if writes or name not in self.places:
            self.places[name] = self._place
        if kind == "global":
            snapshot.add_global(frame.f_globals, name)
            if name not in frame.f_globals:
                snapshot.add_global(frame.f_builtins, name)
            value = frame.f_globals.get(name, frame.f_builtins.get(name))
            if any(value is f for f in natives.REFLECTIVE):
                self._reflect(frame, operands or [None], by_name=value not in (vars, dir))
        elif kind == "attribute":
            snapshot.add_name(name)
            if name in _EXPOSE_ANYTHING and not access.only_tested:
                self.recorder.refuse(f"`{name}`", self._place)
            elif name in _EXPOSE_ATTRIBUTES:
                owner = _value(operands[0], frame) if operands else _UNKNOWN
                if owner is _UNKNOWN or isinstance(owner, type):  # as in `super().__setattr__(name, value)`
                    own = frame.f_code.co_name.startswith("__") and frame.f_code.co_argcount
                    owner = frame.f_locals.get(frame.f_code.co_varnames[0]) if own else _UNKNOWN
                self._widen(owner)
        elif kind == "with":
            snapshot.add_name("__enter__")
        elif kind == "match":
            snapshot.widen()
        elif kind == "import":
            package = str(frame.f_globals.get("__package__") or "").split(".")
            for base in (package[:depth] for depth in range(len(package) + 1)):
                for module in (name, name.partition(".")[0]):
                    snapshot.add_global(sys.modules, ".".join(filter(None, [*base, module])))

    def _compare_identity(self, operands: list[Any]) -> None:
        """A trace does not say which of the inputs and the states are the same object."""
        if all(x is _UNKNOWN or isinstance(x, torch.Tensor) for x in operands) and any(
            x is _UNKNOWN or self.recorder.has_row([x]) for x in operands
        ):
            self.recorder.refuse("a test of what may be a tensor's identity", self._place)

    def _reflect(self, frame: FrameType, arguments: list[Path | None], by_name: bool) -> None:
        """`getattr` and its kin: follow the name if it is known, or else all attributes of the object."""
        name = _value(arguments[1], frame) if by_name and len(arguments) > 1 else None
        if type(name) is str and name not in _EXPOSE_ATTRIBUTES | _EXPOSE_ANYTHING:
            self.places[name] = self._place
            self.snapshot.add_name(name)
        else:
            self._widen(_value(arguments[0], frame))

    def _widen(self, thing: Any) -> None:
        self.snapshot.widen(*[] if thing is _UNKNOWN else [thing])


hide_from_dynamo(Watch._on_call, Watch._on_event, Watch._on_line, Watch._on_other, Watch._on_loaded)


def _value(path: Path | None, frame: FrameType) -> Any:
    """What an expression will come to, if that can be told without running any code."""
    if path is None:
        return _UNKNOWN
    if path.variable is None:
        return path.names[0] if len(path.names) == 1 else _UNKNOWN
    scopes: Any = (frame.f_locals, frame.f_globals, frame.f_builtins)
    value = next((scope[path.variable] for scope in scopes if path.variable in scope), _UNKNOWN)
    for name in path.names:
        if hasattr(type(value), name) or isinstance(value, type):  # perhaps a property
            return _UNKNOWN
        own = getattr(value, "__dict__", {})
        scopes = (own, *(own.get(table, ()) for table in ("_parameters", "_buffers", "_modules")))
        value = next((scope[name] for scope in scopes if name in scope), _UNKNOWN)
    return value
