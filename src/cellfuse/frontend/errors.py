"""Why a step cannot be compiled, and where in its code."""

import os
import sys
import traceback
from pathlib import Path

import torch

TORCH, CELLFUSE = (f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))


class NotCompilable(RuntimeError):
    """The cell does something that only the plain loop can run. The message says what, and where."""


class MixesRows(NotCompilable):
    def __init__(self, what: str = "an operation that mixes batch rows") -> None:
        super().__init__(what)


def compiler_fault(what: str) -> str:
    return f"{what}. This is a fault of cellfuse; please file a bug report with the cell"


def users_level() -> int:
    """The `stacklevel` at which the caller's warning names the first line that is not ours."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((level for level, file in enumerate(files) if not file.startswith(CELLFUSE)), 1)


def users_line() -> str:
    """The innermost running line that is neither PyTorch's nor ours."""
    places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    return next((f"{file}:{line}" for file, line in places if not file.startswith((TORCH, CELLFUSE))), "?")
