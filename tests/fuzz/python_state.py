"""Ways in which a step can keep Python state, or read what changes between calls."""

from typing import NamedTuple


class Feature(NamedTuple):
    """Pieces of source. Every feature has names of its own, so that any may be combined."""

    factor: str  # an expression by which the step scales a value
    init: str = ""  # in `__init__`
    top: str = ""  # at the top of the module
    step: str = ""  # in `forward`, before the factor
    report: str = "None"  # the side effects so far
    change: str = "pass"  # between calls, where `n` counts them


SETTINGS = [
    Feature("self.gain", "self.gain = 0.5", change="self.gain = 0.5 + n / 8"),
    Feature("self.whole", "self.whole = 1", change="self.whole = [1, 1.0, True, -1][n % 4]"),
    Feature("GAIN", top="GAIN = 0.5", change="globals()['GAIN'] = 0.5 + n / 8"),
    Feature("self.shared", "type(self).shared = 0.5", change="type(self).shared = 0.5 + n / 8"),
    Feature("self.shadowed", "type(self).shadowed = 0.5", change="self.shadowed = 0.75"),
    Feature("(0.5 if self.training else 1.5)", change="self.train(not self.training)"),
    Feature("getattr(self, 'late', 0.5)", change="self.late = 0.75"),
    Feature("sum(self.terms)", "self.terms = [0.5]", change="self.terms.append(0.125)"),
    Feature(
        "self.options['a'][0].b",
        "self.options = {'a': [types.SimpleNamespace(b=0.5)]}",
        change="self.options['a'][0].b += 0.125",
    ),
    Feature(
        "self.slotted.gain",
        "self.slotted = Slotted(); self.slotted.gain = 0.5",
        "class Slotted:\n    __slots__ = ('gain',)",
        change="self.slotted.gain += 0.125",
    ),
    Feature(
        "self.closed()",
        "self.closed = (lambda gain: lambda: gain)(0.5)",
        change="self.closed.__closure__[0].cell_contents += 0.125",
    ),
    Feature(
        "helper()", top="def helper(gain=0.5):\n    return gain", change="helper.__defaults__ = (n / 4,)"
    ),
    Feature("self.method()", "type(self).method = lambda self: 0.5", change="self.method = lambda: 0.75"),
    Feature("float(self.array[1])", "self.array = np.ones(2)", change="self.array[1] -= 0.125"),
    Feature("self.number.item()", "self.number = torch.ones(())", change="self.number.data -= 0.125"),
    Feature("self.scalar", "self.scalar = torch.ones(())", change="self.scalar.cpu().numpy()[...] -= 0.125"),
    Feature("(0.5 if self.switch else 1.5)", "self.switch = torch.ones(())", change="self.switch.zero_()"),
    Feature("(0.5 if torch.is_grad_enabled() else 1.5)"),
    Feature("(1 / x0.shape[0])"),
    Feature("(0.5 if len(x0) > 2 else 1.5)"),
    Feature(
        "self.lazy",
        "self.lazy = None",
        step="if self.lazy is None: self.lazy = 0.5",
        report="self.lazy",
        change="self.lazy = None",
    ),
    Feature(
        "self.cache.setdefault(len(x0), 1 / (1 + len(self.cache)))", "self.cache = {}", report="self.cache"
    ),
    Feature(
        "(0.5 if self.warm < 2 else 1.5)",
        "self.warm = 0",
        step="self.warm = min(self.warm + 1, 2)",
        report="self.warm",
        change="self.warm = 0",
    ),
]

EFFECTS = [
    Feature("(1 / self.count)", "self.count = 0", step="self.count += 1", report="self.count"),
    Feature("1", "self.unread = 0", step="self.unread += 1", report="self.unread"),
    Feature("self.sign", "self.sign = 1", step="self.sign = -self.sign", report="self.sign"),
    Feature(
        "(1 if self.deep[0]['a'].n < 5 else 0.5)",
        "self.deep = [{'a': types.SimpleNamespace(n=0)}]",
        step="self.deep[0]['a'].n += 1",
        report="self.deep[0]['a'].n",
    ),
    Feature(
        "(1 / self.slots.n)",
        "self.slots = Slots(); self.slots.n = 0",
        "class Slots:\n    __slots__ = ('n',)",
        "self.slots.n += 1",
        "self.slots.n",
    ),
    Feature(
        "(1 / tick())",
        top="def ticker(n):\n    def tick():\n        nonlocal n\n        n += 1\n        return n\n"
        "    return tick\ntick = ticker(0)",
        report="tick.__closure__[0].cell_contents",
    ),
    Feature("(1 / CALLS)", top="CALLS = 0", step="global CALLS; CALLS += 1", report="CALLS"),
    Feature("(1 / self.total)", "type(self).total = 0", step="type(self).total += 1", report="self.total"),
    Feature("(1 / next(self.numbers))", "self.numbers = itertools.count(1)", report="repr(self.numbers)"),
    Feature("next(self.gains, 0.5)", "self.gains = iter([1, 1, 1, 1, 0.25])"),
    Feature("next(CYCLE)", top="CYCLE = (gain for _ in range(99) for gain in (1, 1, 1, 0.5))"),
    Feature("1", "self.log = []", step="self.log.append(x0.shape)", report="self.log"),
    Feature("1", "self.last = None", step="self.last = x0.detach()", report="repr(type(self.last))"),
    Feature("self.rng.random()", "self.rng = random.Random(0)", report="self.rng.getstate()"),
    Feature("self.np.random()", "self.np = np.random.default_rng(0)", report="self.np.bit_generator.state"),
    Feature(
        "torch.rand((), generator=self.generator, dtype=torch.float32)",
        "self.generator = torch.Generator(torch.get_default_device()).manual_seed(0)",
        report="self.generator.get_state().tolist()",
    ),
    Feature(
        "(1 / self.steps)",
        "self.register_buffer('steps', torch.zeros(()))",
        step="self.steps += 1",
        report="self.steps.item()",
    ),
    Feature("1", "self.fuel = 7", step="self.fuel -= 1; [0][self.fuel == 0]", report="self.fuel"),
]

CHANGES_TO_WEIGHTS = [
    "for w in self.parameters(): w.data.mul_(0.75)",
    "for w in self.parameters(): w.detach().add_(0.125)",
    "for w in self.parameters(): w.data = w.data.flip(-1) if w.dim() else -w.data",
    "for name, w in list(self.named_parameters()): setattr(self, name, nn.Parameter(-w.detach()))",
]
