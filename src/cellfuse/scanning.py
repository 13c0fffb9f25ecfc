"""A loop with the contract of `jax.lax.scan`, in which no axis has to be a batch."""

from collections.abc import Callable
from functools import partial, reduce
from operator import index
from typing import Any

import optree
import torch
from torch import Tensor

from . import arguments
from .calls import Backend, Call
from .drivers import listener
from .runtime.layout import Layout
from .shortcuts import has_shortcuts, run_recurring

_ENDLESS = 1 << 62
_NUMBERS = (bool, int, float, complex)


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    *,
    until: Callable[[Any], Any] | None = None,
    backend: Backend = "auto",
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` along the first axis of `xs`, and return `(carry, ys)`.

    init: the first carry: a tensor, None, or nested tuples, lists and dicts of those. A Python number
        stays one, and the steps that get it run in Python.
    xs: likewise, of tensors with time on their first axis. Without it `x` is None.
    length: the number of steps, if there is no `xs`.
    reverse: start at the last step. `ys` stays in the order of `xs`.
    until: is asked about the carry after each step. The loop ends when all elements of its answer are true,
        and `ys` holds the steps that ran. With it, the loop needs no length.
    backend: as in `dynamic_rnn`.
    """
    arguments.check_backend(backend)
    if not callable(f) or not (until is None or callable(until)):
        raise TypeError("f must be a function of (carry, x), and until one of the carry.")
    steps = _steps(xs, length, until)
    step, stops = _Step(f, until), until is not None
    if torch.compiler.is_compiling():
        from .capture import scanning

        ys, carry = scanning.scan(_run, backend, step, init, xs, steps, reverse, stops)
    elif listen := listener.get():
        options: Any = {"steps": steps, "reverse": reverse, "stops": stops}
        ys, carry = listen(backend, partial(ScanCall, step, inputs=xs, initial_state=init, **options))
    else:
        ys, carry = _run(backend, step, init, xs, steps, reverse, stops)
    return carry, ys[0] if stops else ys


def _run(
    backend: Backend, step: Any, init: Any, xs: Any, steps: int | None, reverse: bool, stops: bool
) -> tuple[Any, Any]:
    call = partial(ScanCall, step, init, xs, steps, reverse, stops)
    if stops or not has_shortcuts(backend, step, xs, None, None):
        return call().run_as_asked(backend)
    f = getattr(step, "f", step)
    form = id(getattr(f, "__code__", type(f))), steps, bool(reverse)
    return run_recurring(backend, step, form, (xs, init), call)


class _Step:
    """`f` as a cell. With `until`, its output is the pair of `y` and the answer."""

    def __init__(self, f: Callable, until: Callable | None) -> None:
        self.f, self.until = f, until

    def __call__(self, x: Any, carry: Any) -> tuple[Any, Any]:
        result = self.f(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"f must return the pair (carry, y), but returned a {type(result).__name__}. "
                "Without an output, return carry, None."
            )
        carry, y = result[0], _as_tensors(result[1], (x, carry))
        return y if self.until is None else (y, torch.as_tensor(self.until(carry))), carry


class _Time(Layout):
    """The inputs have no axis but time in common."""

    leading_axes = 1


class ScanCall(Call):
    batched = False

    def __init__(
        self, step: Any, initial_state: Any, inputs: Any, steps: int | None, reverse: bool, stops: bool
    ) -> None:
        given: Any = [inputs, initial_state]
        tensors = [t for t in optree.tree_leaves(given) if isinstance(t, Tensor)]
        device = tensors[0].device if tensors else torch.get_default_device()
        self.given, self.reverse, self.stops = step.f if isinstance(step, _Step) else step, reverse, stops
        self.layout = _Time(_ENDLESS if steps is None else steps, 1, True, device)
        self.cell = step
        self._take(step, *self._under_autocast(inputs, initial_state))


def _steps(xs: Any, length: int | None, until: Callable | None) -> int | None:
    sizes: list[Any] = [] if length is None else [length]
    if sizes and not isinstance(
        length, int | torch.SymInt
    ):  # `index` would fix a size that a tracer leaves free
        sizes = [index(sizes[0])]
    for x in optree.tree_leaves(xs):
        if not isinstance(x, Tensor) or not x.dim():
            what = "a tensor without axes" if isinstance(x, Tensor) else f"a {type(x).__name__}"
            raise TypeError(f"xs must hold tensors shaped [time, ...], not {what}. Use torch.as_tensor.")
        sizes.append(x.shape[0])
    if not sizes and until is None:
        raise ValueError("scan needs xs, length or until, to know when to stop.")
    if any(size != sizes[0] or size < 0 for size in sizes):
        raise ValueError(f"length and the first axes of xs must be one number of steps, but are {sizes}.")
    return sizes[0] if sizes else None


def _as_tensors(tree: Any, beside: Any) -> Any:
    """Python's floats take the widest type among the tensors."""
    leaves = optree.tree_leaves(tree)
    if all(isinstance(x, Tensor) for x in leaves):
        return tree
    tensors = [t for t in (*optree.tree_leaves(beside), *leaves) if isinstance(t, Tensor)]
    floats = (t.dtype for t in tensors if t.is_floating_point())
    wide = reduce(torch.promote_types, floats, torch.get_default_dtype())

    def convert(x: Any) -> Tensor:
        if isinstance(x, Tensor):
            return x
        if not isinstance(x, _NUMBERS):
            raise TypeError(f"an output must hold tensors and numbers, not a {type(x).__name__}.")
        return torch.tensor(
            x, dtype=wide if isinstance(x, float) else None, device=tensors[0].device if tensors else None
        )

    return optree.tree_map(convert, tree)
