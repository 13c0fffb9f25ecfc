"""A step over whole sequences in the IR's interpreter, open to autograd and to any transform of it."""

import torch
from torch import Tensor

from ..ir import Step
from ..ir.interpreter import Adjust, Values, interpret
from .layout import Layout


def unroll(
    step: Step, given: Values, layout: Layout, reverse: bool, adjust: Adjust | None = None
) -> list[Tensor]:
    """The output streams and the final states."""
    like = next(iter(given.values()))
    states = [given[x] for x in step.states]
    collected: list[list[Tensor]] = [[like.new_zeros(0, x.width)] for x in step.outputs]
    visited = [torch.arange(0, device="cpu")]
    for rows in list(layout.each_step())[:: -1 if reverse else 1]:
        visited.append(torch.arange(rows.start, min(rows.stop, layout.rows), rows.step or 1, device="cpu"))
        count = len(visited[-1])
        now = given | dict(zip(step.states, states, strict=True))
        for x, t in now.items():
            if not isinstance(x, int):
                now[x] = t[None] if x.op == "vector" else t[rows] if x.op in ("input", "noise") else t[:count]
        interpret((*step.updates, *step.outputs), now, like.device, adjust)
        new = [now[x].to(like.dtype).expand(count, -1) for x in (*step.updates, *step.outputs)]
        states = [
            torch.cat([t, old[count:]] if count < len(old) else [t])
            for t, old in zip(new, states, strict=False)
        ]
        for t, found in zip(new[len(states) :], collected, strict=True):
            found.append(t)
    order = torch.cat(visited).argsort().to(like.device)
    return [*(torch.cat(found)[order] for found in collected), *states]
