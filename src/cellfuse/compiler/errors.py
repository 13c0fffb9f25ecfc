"""Why a cell cannot be compiled."""


class NotCompilable(RuntimeError):
    """The cell does something that only the plain loop can run. The message says what, and where."""
