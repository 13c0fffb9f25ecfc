"""Code that libraries wrap in TorchScript or in an operator of their own."""

import pytest
import torch
from plain_loop import assert_close, assert_compiles, plain_loop
from torch import Tensor, nn

import cellfuse as cf

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
scripted = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")


class Cell(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(4, 4).double(), function

    def forward(self, x, h):
        h = self.function(x + self.linear(h))
        return h, h


def arguments(batch=3):
    return torch.randn(batch, 5, 4).double(), None, torch.randn(batch, 4).double()


def gate(z: Tensor, scale: float, floor: float | None = None, rounds: int = 2) -> tuple[Tensor, Tensor]:
    a, b = z.view(z.size(0), 2, -1).unbind(1)
    for i in range(rounds):
        a = (a * (scale / (i + 1))).sigmoid_() - 1 / (1 + b**2)
    if floor is not None:
        b = b.masked_fill(b < floor, 0.0)
    parts = [b] * 2
    parts[1] = a
    parts.append((b > 0).to(b) * b.float())
    return torch.cat(parts[1:], dim=1), a


@scripted
@pytest.mark.parametrize("options", [{}, {"floor": 1, "rounds": 1}])
def test_a_scripted_function_that_has_been_optimised(options):
    function, call = torch.jit.script(gate), torch._C.ScriptFunction.__dict__["__call__"]
    cell = Cell(lambda z: function(z, 2, **options)[0])
    plain_loop(cell, *arguments())
    for batch in (3, 5):
        assert_compiles(cell, *arguments(batch), tolerance=1e-6)
    assert torch._C.ScriptFunction.__dict__["__call__"] is call


@scripted
def test_a_scripted_backward_pass():
    @torch.jit.script
    def slope(g: Tensor, v: Tensor, alpha: float):
        return alpha / (1 + (alpha * v).pow_(2)) * g, None

    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, v, alpha):
            ctx.save_for_backward(v)
            ctx.alpha = alpha
            return (v > 0).to(v)

        @staticmethod
        def backward(ctx, g):
            return slope(g, *ctx.saved_tensors, ctx.alpha)

    assert_compiles(Cell(lambda z: Spike.apply(z, 2.0)), *arguments())


@scripted
def test_a_scripted_function_with_an_effect_keeps_it(capfd):
    @torch.jit.script
    def noisy(z):
        print("step")
        return z.tanh()

    with pytest.warns(UserWarning, match="prim::Print"):
        cf.dynamic_rnn(Cell(noisy), *arguments())
    assert capfd.readouterr().out.count("step") == 5


@scripted
def test_a_scripted_function_raises_its_own_error():
    @torch.jit.script
    def checked(z):
        assert z.size() + [1] == [2, 4, 1], f"not {z.size(0)} rows"  # noqa: RUF005
        return z.tanh()

    assert_compiles(Cell(checked), *arguments(2))
    with pytest.raises(torch.jit.Error, match="not 3 rows"):
        cf.dynamic_rnn(Cell(checked), *arguments(3))


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.rate = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).double(), 0.5

    def forward(self, x, h):
        h = torch.lerp(h, self.layers(x + h).tanh(), self.rate if self.training else 0.1)
        return h, h


@scripted
@pytest.mark.parametrize("inside", [False, True])
def test_a_scripted_module_is_guarded(inside):
    module = torch.jit.script(Leaky())
    cell = Cell(lambda z: module(z, z.cos())[0] * module.rate) if inside else module
    assert_compiles(cell, *arguments(), also=module.parameters())
    module.rate = 0.25
    assert_compiles(cell, *arguments())
    getattr(module.layers, "0").bias = nn.Parameter(torch.randn(4).double())
    assert_compiles(cell, *arguments(), also=module.parameters())
    module.eval()
    assert_compiles(cell, *arguments())


@scripted
def test_traced_modules_that_differ_only_in_code():
    for function in (torch.tanh, torch.sin):
        x, _, h = given = arguments()
        assert_compiles(torch.jit.trace(Cell(function), (x[:, 0], h)), *given)


@scripted
def test_a_scripted_module_that_counts():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.count = 0

        def forward(self, x, h):
            self.count += 1
            return x * self.count, h

    cell = torch.jit.script(Counting())
    with pytest.warns(UserWarning, match="prim::SetAttr"):
        cf.dynamic_rnn(cell, *arguments())
    assert cell.count == 5


@pytest.fixture
def library():
    with torch.library._scoped_library("own", "DEF") as library:
        library.define("squash(Tensor z) -> Tensor")
        yield library


@pytest.mark.parametrize("key", ["CompositeImplicitAutograd", "AutogradCPU"])
def test_an_operator_in_python_is_guarded_like_the_step(library, key):
    scale = 2.0
    library.impl("squash", lambda z: (scale * z).tanh(), key)
    cell = Cell(lambda z: torch.ops.own.squash(z))
    assert_compiles(cell, *arguments())
    scale = 3.0
    assert_compiles(cell, *arguments())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_device_kernel_in_python(library, mode):
    library.impl("squash", lambda z: (scale * z).tanh(), "CPU")
    cell, given = Cell(torch.ops.own.squash), arguments()
    for scale in (2.0, 3.0):  # noqa: B007
        with mode():
            assert_close(cf.dynamic_rnn(cell, *given, backend="compiled"), plain_loop(cell, *given))


def test_a_device_kernel_that_reads_values(library):
    library.impl("squash", lambda z: torch.tensor(z.tolist()).to(z).tanh(), "CPU")
    cell, given = Cell(torch.ops.own.squash), arguments()
    with torch.no_grad(), pytest.warns(UserWarning, match="tolist"):
        assert_close(cf.dynamic_rnn(cell, *given), plain_loop(cell, *given))


def test_an_operator_that_gains_a_kernel(library):
    library.impl("squash", lambda z: z.tanh(), "CompositeImplicitAutograd")
    cell = Cell(torch.ops.own.squash.default)
    assert_compiles(cell, *arguments())
    library.impl("squash", lambda z: z.sin(), "AutogradCPU")
    assert_compiles(cell, *arguments())


@pytest.mark.parametrize("key", ["AutogradCPU", "CPU"])
def test_an_operator_with_an_effect_keeps_it(library, key):
    seen, given = [], arguments()
    library.impl("squash", lambda z: seen.append(1) or z.tanh(), key)
    cell = Cell(torch.ops.own.squash)
    with torch.no_grad(), pytest.warns(UserWarning, match="plain loop"):
        got = cf.dynamic_rnn(cell, *given)
    assert len(seen) == 5
    assert_close(got, plain_loop(cell, *given))


def test_an_attribute_named_like_one_of_pytorchs():
    cell, recurrent = Cell(lambda z: recurrent(z, z) * cell.vf), nn.GRUCell(4, 4).double()
    cell.vf = 0.5
    assert_compiles(cell, *arguments())


def test_a_change_in_place_of_what_only_a_detached_value_saved():
    def clipped(z):
        z *= (1 / z.abs().clip(min=1)).detach()
        return z

    assert_compiles(Cell(clipped), *arguments())


def test_a_kept_tensor_may_have_attributes():
    cache = torch.zeros(3, 4)
    cache.is_static = True
    x = torch.randn(3, 9, 4)
    outputs, _ = cf.dynamic_rnn(lambda x, s: (cache.add_(x) * 1, s), x, None, (), backend="compiled")
    assert_close((outputs, cache), (x.cumsum(1), x.sum(1)), 1e-5)
    assert cache.is_static


def test_questions_about_layouts_strides_and_history():
    weight = torch.randn(4, requires_grad=True)
    counts, held = torch.nn.Module(), {}
    counts.total = torch.nn.Parameter(torch.zeros(4), requires_grad=False)

    def step(h, x):
        counts.total += x.detach().sum(0)
        h = h * (2 if held["w"].grad_fn else 3) + (x if x.layout == torch.strided else 0)
        return (h := h.tanh() * held["w"]), h * h.stride(1)

    xs = torch.randn(5, 3, 4)
    for held["w"] in (weight * 1, weight, weight * 1):
        got, want = (cf.scan(step, xs[0] * 1, xs, backend=how) for how in ("compiled", "reference"))
        torch.testing.assert_close(got, want)
    torch.testing.assert_close(counts.total.data, 6 * xs.sum((0, 1)))


def test_a_step_that_goes_into_the_graph_or_scans_falls_back():
    weight, xs = torch.ones(4, requires_grad=True) * 2, torch.ones(5, 3, 4)

    def hooks(x, h):
        weight.grad_fn.register_hook(lambda *gradients: None)
        return h * weight, h + x

    assert "grad_fn" in cf.explain(hooks, xs, None, xs[:, 0])
    nested = cf.explain(
        lambda x, h: cf.scan(lambda a, b: (a + b, a), h, x[None].expand(2, 5, 4))[::-1], xs, None, xs[:, 0]
    )
    assert "a driver call inside the step" in nested
