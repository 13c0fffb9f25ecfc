"""Snapshots of cells and of whole models, for inference."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_unary

from .capture.modes import is_narrowed, outside_graphs
from .cells.base import TorchCell, as_cell
from .conversion import accepts, convert, is_model
from .frontend.holdings import copy_with_functions, reachable
from .frozen_calls import known_call, new_step
from .kept import Frozen, Kept, held
from .ops import Precision, check_precision

Module = TypeVar("Module", bound=nn.Module)


class FrozenCell(Frozen):
    """See `freeze`. It lists no parameters, so no optimiser changes a weight behind its packed copy."""

    precision: Precision = "float32"

    def __init__(self, cell: Any, precision: Precision = "float32", copy: bool = True) -> None:
        """Without `copy`, the cell must be an `inference_copy` already, or part of one."""
        super().__init__()
        vars(self)["precision"] = check_precision(precision)
        with torch.inference_mode(False):
            vars(self)["cell"] = inference_copy(as_cell(cell)) if copy else as_cell(cell)
        self.cell.zero_grad()
        self._forget()
        for name in ("input_size", "output_size", "state_size"):
            if hasattr(self.cell, name):
                vars(self)[name] = getattr(self.cell, name)

    def __call__(self, *given: Any, **named: Any) -> Any:
        """One step in a kernel. Whatever watches or traces PyTorch's functions sees those of the cell."""
        if is_compiling() and is_narrowed(self):
            return outside_graphs(self.__call__)(*given, **named)
        if named or len(given) != 2 or has_torch_function_unary(given[0]) or is_compiling():
            return super().__call__(*given, **named)
        return known_call(self, None, given) or new_step(self, *given)

    def __setattr__(self, name: str, value: Any) -> None:
        of_cell = name != "training" and not hasattr(self, name) and hasattr(vars(self).get("cell"), name)
        if of_cell or name == "precision":
            raise AttributeError(
                f"A frozen cell's `{name}` cannot change. Set it on the cell, and freeze again."
            )
        super().__setattr__(name, value)

    def forward(self, x: Any, state: Any) -> tuple[Any, Any]:
        return self.cell(x, state)

    def zero_state(self, batch_size: int, dtype: torch.dtype | None = None) -> Any:
        return self.cell.zero_state(batch_size) if dtype is None else self.cell.zero_state(batch_size, dtype)

    def _forget(self) -> None:
        vars(self)["kept"] = {restarts: Kept(self.cell, self.precision) for restarts in (False, True)}

    def _apply(self, fn: Callable, recurse: bool = True) -> Self:
        """`to`, `double` and their kin, on this cell or on a model that holds it."""
        self.cell._apply(fn)
        self._forget()
        return self

    @property
    def _original(self) -> nn.Module:
        return self.cell.cell if isinstance(self.cell, TorchCell) else self.cell

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Copies, under the names that the cell itself has."""
        destination.update(deepcopy(self._original.state_dict(prefix=prefix)))

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        metadata: dict,
        strict: bool,
        missing: list,
        unexpected: list,
        errors: list,
    ) -> None:
        own = {key.removeprefix(prefix): t for key, t in state_dict.items() if key.startswith(prefix)}
        try:
            found = self._original.load_state_dict(
                own, False, metadata.get("assign_to_params_buffers", False)
            )
            missing += [prefix + key for key in found.missing_keys]
            unexpected += [prefix + key for key in found.unexpected_keys]
        except RuntimeError as error:
            errors.append(str(error))
        self._forget()

    def __getstate__(self) -> dict:
        return {**vars(self), "kept": None}

    def __setstate__(self, state: dict) -> None:
        super().__setstate__(state)
        self._forget()


class Twins:
    """The frozen cells that run in place of one module of a frozen model, on that module's own tensors.

    The module stays where it is, since the model may call it, or set something on it before a driver does.
    """

    def __init__(self, module: nn.Module, precision: Precision) -> None:
        self.module, self.precision, self.parts = module, precision, list(module.modules())
        self.cells: dict[Any, FrozenCell] = {}
        self.versions: list | None = None

    def of(self, step: Any, place: int | None = None) -> FrozenCell:
        """`step` is the module itself, or what a drop-in makes of its layer and direction number `place`."""
        tables = (table for part in self.parts for table in (vars(part), part._parameters, part._buffers))
        values = [
            *(t for table in tables for t in table.values()),
            *vars(self.module).get("_flat_weights", ()),
        ]
        tensors: Any = [t for t in values if type(t) in (Tensor, nn.Parameter)]
        # Whoever holds the model can write to them, as `load_state_dict` and `to` do.
        versions = [(t.data_ptr(), object() if t.is_inference() else t._version) for t in tensors]
        if versions != self.versions:
            self.cells, self.versions = {}, versions
        if place not in self.cells:
            cell = step if step is self.module else _Borrowing(step, self.module._flat_weights)  # type: ignore[arg-type]
            self.cells[place] = _Twin(cell, self.precision, copy=False)
        return self.cells[place]

    def __getstate__(self) -> dict:
        return {**vars(self), "cells": {}, "versions": None}


class _Twin(FrozenCell):
    """It is no part of the user's model, so global hooks must not see it. Nor must they see `_Borrowing`."""

    def plain_step(self) -> Callable:
        return self.cell


class _Borrowing(nn.Module):
    def __init__(self, step: Callable, weights: list[Tensor]) -> None:
        super().__init__()
        self.step = step
        vars(self).update({f"weight_{i}": t for i, t in enumerate(weights)})

    def __call__(self, x: Any, state: Any) -> tuple[Any, Any]:
        return self.step(x, state)


def inference_copy(module: Module) -> Module:
    """A copy in eval mode whose weights need no gradient."""
    # `deepcopy` alone refuses computed tensors, such as the weight that weight norm leaves on a layer.
    computed = [t for t in reachable([module]) if isinstance(t, Tensor) and t.grad_fn]
    detached = {id(t): t.detach().clone() for t in (*held(module), *computed) if t.requires_grad}
    parts = [*module.modules(), *module.parameters(), *held(module)]
    return copy_with_functions(module, parts, detached).eval().requires_grad_(False)


def freeze(cell: Any, precision: Precision = "float32") -> Any:
    """A copy of `cell` in eval mode that runs with no set-up: it is traced and packed only once.

    Give it to a driver, or call it for one step: `output, state = frozen(x, state)`.
    Later changes to `cell` do not reach the copy.

    The copy of a drop-in or a whole model is called as the original is. It is converted, and each of its
    recurrent layers, and each module that it gives to a driver, runs frozen.

    precision: "bfloat16" or "int8" rounds both sides of the matmuls by a float32 cell's weights; "int8" does
        so on the CPU only. The plain loop, and a call that needs gradients, use the weights as they are.
    """
    if not isinstance(cell, nn.Module):
        raise TypeError(f"Only a module can be frozen; got {cell!r}. Derive your cell from cf.RNNCell.")
    if isinstance(cell, FrozenCell):
        return cell if cell.precision == precision else FrozenCell(cell.cell, precision)
    if not is_model(cell):
        return FrozenCell(cell, precision)
    with torch.inference_mode(False):
        model = convert(inference_copy(cell))
    for part in model.modules():
        if isinstance(part, nn.RNNBase):  # or its first call would drop weights that a subclass has computed
            part._update_flat_weights()
        if isinstance(part, nn.RNNBase) or (accepts(part, None, None) and not isinstance(part, Frozen)):
            vars(part)["_frozen_twins"] = Twins(part, check_precision(precision))
    return model
