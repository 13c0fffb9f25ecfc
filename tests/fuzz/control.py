"""Statements with custom Functions, branches on tensors, and tensors that the cell keeps between steps."""

from .body import type_name
from .statements import floating

_FUNCTIONS = {
    "Spike": """
class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return (x > 0.173).to(x.dtype)

    @staticmethod
    def backward(ctx, g):
        return g / (1 + ctx.slope * ctx.saved_tensors[0].square()), None
""",
    "Pair": """
class Pair(torch.autograd.Function):
    @staticmethod
    def forward(x, gain):
        return x.tanh() * gain, x.sin()

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(outputs[0])
        ctx.gain = inputs[1]

    @staticmethod
    def backward(ctx, first, second):
        return first * (ctx.gain - ctx.saved_tensors[0]) + 0.5 * second, None
""",
    "Clipped": """
class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, limit):
        ctx.limit = limit
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-ctx.limit, ctx.limit), None
""",
}


def custom(b, a):
    name = b.rng.choice(list(_FUNCTIONS))
    b.define(_FUNCTIONS[name])
    pick = f"[{b.rng.randrange(2)}]" * (name == "Pair")
    return b.let(f"{name}.apply({floating(b, a)}, {b.rng.choice([0.3, 2])}){pick}")


def _condition(b):
    forms = ("({} > 0.873).any()", "({} > -1.137).all()", "({} > 0.173).sum() > 2", "{}.flatten()[0] > 0.173")
    return b.rng.choice(forms).format(floating(b, b.pick()))


def branch(b, a):
    a = floating(b, a)
    sides = b.rng.sample(["{} * 1", "{}.tanh()", "{}.detach() + 1", "torch.zeros_like({})", "{}.cos()"], 2)
    result = b.let(f"{sides[0].format(a)} if {_condition(b)} else {sides[1].format(a)}")
    b.mixes_rows = True
    return result


def assertion(b, a):
    a = floating(b, a)
    b.do(f"if not ({a}.abs() < {b.rng.choice([2.137, 99])}).all(): raise ValueError")
    b.mixes_rows = True
    return b.let(f"{a} * 1")


def kept(b, a):
    a, name = floating(b, a), f"self.kept{len(b.lines)}"
    made = f"draw({b.sizes(b[a].shape)}, {type_name(b[a].dtype)}, 1)"
    first, update, value = b.rng.choice(
        [
            (made, f"{name} = 0.5 * {name} + {a}.tanh()", name),
            (made, f"{name}.mul_(0.5).add_({a}.detach().tanh())", name),
            (f"({made}, {made} + 1)", f"{name} = {name}[1], {a}.tanh()", f"{name}[0]"),
        ]
    )
    exec(f"{name} = {first}", b.scope)
    b.do(update)
    result = b.let(f"{value} * 1")
    b.kept[name], b.mixes_rows = first, True
    return result


def overwrite_first_input(b):
    """The rest of the step reads a copy, since the loop could not differentiate what saves an input."""
    write = b.rng.choice(["x0.mul_(0.5)", "x0[..., :1] += 1", "x0.clamp_(min=0.1)", "x0.reshape(-1).neg_()"])
    condition = b.rng.choice(["", "if x0.flatten()[0] > 0.173: ", "if (x0 > 0.873).any(): "])
    b.lines += [condition + write, "x0 = x0.clone()"]
    b.mixes_rows = b.overwrites = True


SHARES = {custom: 3, branch: 1.5, assertion: 0.5, kept: 1.5}
