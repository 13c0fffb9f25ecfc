"""Fit a typed step to loops, which hold every value in one floating type: the *working* type.

That type is the widest that the step uses. A narrower float is rounded after each operation, and integers are
exact while `integers.requirements` hold. What reads a large integer that follows from the inputs alone is
*precomputed* by PyTorch, for all steps at once and in its own type, and arrives as a leaf.
"""

import torch

from .. import ir
from ..ir import OPS, Node, Step
from .integers import KEEP_VALUES, Integers

_NEVER_ROUND = {*KEEP_VALUES, "neg", "abs", "sign", "floor", "ceil", "trunc", "round"}


def working_type(step: Step) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in step.nodes()) else torch.float32


def legalize(step: Step) -> Step:
    """Every node is of the working type or boolean. A precomputed leaf has its expression as its attr."""
    working, integers = working_type(step), Integers(x for roots in step for x in roots)

    def fit(x: Node, new: dict[Node, Node]) -> Node:
        dtype = torch.bool if x.dtype == torch.bool else working
        if x.op == "const":
            return ir.const(x.attr, x.width, dtype)
        if not x.args:
            return ir.leaf(x.op, x.attr, x.width, dtype)
        large = not integers.large.isdisjoint((x, *x.args))
        if (
            x.op == "cast"
            and x.dtype == working
            and x.args[0] in integers.large
            and new[x.args[0]].op == "input"
        ):
            return new[x.args[0]]  # a leaf arrives in that type
        if x in integers.early and (large or OPS[x.op].kind == "lookup"):
            return ir.leaf("input", x, x.width, dtype)
        args = [new[arg] for arg in x.args]
        if x.op == "cast":
            result, source = args[0].to(working), x.args[0].dtype
            if source.is_floating_point and not x.dtype.is_floating_point:
                return ir.apply("trunc", result.detach())
            if source != torch.bool and not source.is_floating_point and x.dtype.is_floating_point:
                zero = ir.const(0, x.width, working)
                result = ir.node("add", [result, zero], x.width).detach()  # integers have no -0
            rounds = source != torch.bool and not (source.is_floating_point and _holds(x.dtype, source))
        else:
            result = ir.rebuild(x, args)
            rounds = OPS[x.op].kind != "movement" and x.op not in _NEVER_ROUND
        if rounds and x.dtype.is_floating_point and x.dtype != working:
            return ir.apply(f"round_{str(x.dtype).removeprefix('torch.')}", result)
        return result

    return step.rewrite(fit)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return torch.promote_types(wide, narrow) == wide
