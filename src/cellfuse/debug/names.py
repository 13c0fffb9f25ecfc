"""Names for the tensors that a step has captured."""

from torch import nn

from ..calls import Call
from ..frontend.binding import Binding


def capture_names(call: Call, binding: Binding) -> list[str]:
    """A module's own names, or else the attribute or variable that held each. No two are the same."""
    cell = call.cell
    held = (*cell.named_parameters(), *cell.named_buffers()) if isinstance(cell, nn.Module) else ()
    own, names = {id(t): name for name, t in held}, list[str]()
    for t, name in zip(binding.captures, binding.step.capture_names, strict=True):
        taken = name in names or name in own.values()
        names.append(own.get(id(t)) or (f"{name}#{len(names)}" if taken else name))
    return names
