"""Cells as people write them, for the tests of the compiler. Inputs are 5 wide and states 12."""

import math

import optree
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import cellfuse as cf
from cellfuse.cells.base import as_cell

I, H = 5, 12  # noqa: E741


class Formula(cf.RNNCell):
    """`step(self, x, state)` with a stock of weights to use."""

    def __init__(self, step, state_size=H):
        super().__init__()
        self.step, self.state_size = step, state_size
        self.inp, self.rec, self.both = nn.Linear(I, H), nn.Linear(H, H), nn.Linear(I + H, 4 * H)
        shapes = {"W": (H, H), "v": (H,), "heads": (3, 4, 4), "gates": (3, 4, 2, 4), "small": (4, 4), "s": ()}
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape) * 0.4))
        self.register_buffer("order", torch.randperm(H))
        self.register_buffer("mask", torch.rand(H, H) > 0.5)

    def forward(self, x, state):
        result = self.step(self, x, state)
        return result if isinstance(result, tuple) else (result, result)

    def z(self, x, h):
        return self.inp(x) + self.rec(h)


def _lerp_gate(m, x, h):
    keep, new, _, _ = m.both(torch.cat([x, h], -1)).chunk(4, -1)
    return torch.lerp(new.tanh(), h, keep.sigmoid())


def _interleaved(m, x, h):
    i, j, f, o = m.both(torch.cat([h, x], 1)).view(-1, H, 4).unbind(-1)
    return (h * f.sigmoid() + i.sigmoid() * j.tanh()) * o.sigmoid()


def _per_head_gates(m, x, h):
    a, b = torch.einsum("bhd,hdge->bghe", h.view(len(h), 3, 4), m.gates).flatten(2).unbind(1)
    return torch.tanh(a + m.inp(x)) * b.sigmoid()


def _heads_first(m, x, h):
    mixed = torch.bmm(h.view(-1, 3, 4).transpose(0, 1), m.heads).transpose(0, 1)
    return torch.tanh(mixed.reshape(h.size(0), -1) + m.inp(x))


def _in_place(m, x, h):
    z = m.inp(x)
    z += h @ m.W
    z.mul_(0.5)
    return F.relu(z, inplace=True)


def _filled_in(m, x, h):
    out = h.new_zeros(h.shape)
    out[:, :7] = m.z(x, h)[:, 5:].tanh()
    out[:, 9] = 0.25
    return out


def _no_grad_gate(m, x, h):
    with torch.no_grad():
        gate = m.rec(h).sigmoid()
    return gate * m.z(x, h).tanh()


def _hand_written_norm(m, x, h):
    z = m.z(x, h)
    return (z - z.mean(-1, keepdim=True)) / (z.std(-1, keepdim=True) + 1e-5) * m.v


def _matrix_memory(m, x, memory):
    q, k, v = m.inp(x).split(4, 1)
    memory = memory * m.s.sigmoid() + k.unsqueeze(2) @ v.unsqueeze(1)
    return torch.bmm(q[:, None], memory).squeeze(1), memory


def _nested(m, x, state):
    (a, b), previous = state
    h = torch.tanh(m.z(x + previous, a) * b.cos())
    return (h, {"twice": h, "gate": h[:, :3] > 0, "input": x}), ((b + h, a), x)


def _straight_through(m, x, h):
    z = m.z(x, h).sigmoid()
    return z + ((z > 0.5).float() - z).detach()


def _noisy(m, x, h):
    keep = torch.empty_like(h).bernoulli_(0.7)
    z = (
        F.dropout(m.z(x, h), 0.3)
        + 0.1 * torch.randn_like(h)
        + torch.rand(h.shape, dtype=h.dtype, device=h.device)
    )
    return keep * z.tanh() + torch.bernoulli(z.sigmoid()) * 0.1


def _variational(m, x, h):
    weight = cf.sequence_dropout(m.W, 0.5, True)
    return torch.tanh(m.inp(cf.sequence_dropout(x, 0.2, True)) + cf.sequence_dropout(h, 0.3, True) @ weight)


def _activations(m, x, h):
    z = m.z(x, h) * 2
    names = "relu relu6 elu selu celu gelu silu mish softplus softsign logsigmoid leaky_relu hardtanh"
    names += " hardsigmoid hardswish tanhshrink softshrink hardshrink"
    return (
        sum(getattr(F, name)(z + i / 7) for i, name in enumerate(names.split())).tanh() + F.prelu(z, m.v) / 9
    )


def _mathematics(m, x, h):
    z = m.z(x, h).tanh()
    p = z.abs() + 0.5
    total = p.log() + p.sqrt() + p.rsqrt() + p**1.5 + 2**z + p**z + z.expm1() + p.log1p() + z.sin() + z.atan()
    total = (
        total + z.erf() + z.sinh() + z.square() + 1 / p + torch.logaddexp(z, p) + (3 * z).floor() - z.sign()
    )
    return torch.addcmul(total, z, p, value=0.5) / 16 + F.gelu(z, approximate="tanh") / math.pi


def _choices(m, x, h):
    z = m.z(x, h)
    picked = torch.where((z > 0) & ~(h < -0.5), z.clamp(max=0.8), torch.maximum(z, m.v))
    return torch.min(picked, h + 0.5).masked_fill(m.mask[0], 0.1) + z.clamp(-m.s.abs(), m.s.abs())


def _statistics(m, x, h):
    z = m.z(x, h)
    scalars = (
        z.amax(1)
        + z.min(dim=1, keepdim=True)[0][:, 0]
        + z.logsumexp(-1)
        + z.norm(dim=1)
        + z.var(1, correction=0)
    )
    return F.normalize(z) + scalars[:, None] / 10 + z.log_softmax(1) / 10


def _maxout(m, x, h):
    pieces = m.both(torch.cat([x, h], 1)).view(-1, H, 4) * m.v[:, None] + m.s
    return m.rec(pieces.amax(2)).tanh()


def _odd_spellings(m, x, h):
    z = m.z(x, h)
    signs = 2 * (z > 0).long() - 1
    spare = torch.cat([z[:, :H], z[:, H:].tanh()], 1).clone().unsqueeze_(1).ravel().view_as(z)
    picked = z.gather(1, m.order.expand(len(z), -1)) + z.view(-1, 3, 4).tril().flatten(1)
    total = spare * signs / (1 + (z > 0).sum(1, keepdim=True)) + picked + torch.outer(z[:, 0], m.v)
    total = total + x.data.new(len(z), H).fill_(0.1)
    # Older versions checkpoint through a custom autograd function, which takes the plain loop.
    return checkpoint(torch.tanh, total, use_reentrant=False) if torch.__version__ >= "2.13" else total.tanh()


STEPS = {
    "odd_spellings": _odd_spellings,
    "lerp_gate": _lerp_gate,
    "matmul": lambda m, x, h: torch.tanh(torch.addmm(m.inp(x), h, m.W.t(), alpha=0.5)),
    "masked_weight": lambda m, x, h: torch.tanh(m.inp(x) + h @ (m.W * m.mask)),
    "shared_weight": lambda m, x, h: torch.tanh(
        m.rec(m.rec(h).relu()) + m.rec(m.inp(x)) + F.linear(h, m.rec.weight.T)
    ),
    "no_product_in_loop": lambda m, x, h: torch.relu(m.inp(x) + m.v * h),
    "product_after_loop": lambda m, x, h: (m.rec(new := torch.tanh(m.inp(x) + h * m.s)).softmax(-1), new),
    "ignores_state": lambda m, x, h: m.inp(x).tanh(),
    "ignores_input": lambda m, x, h: m.rec(h).tanh(),
    "scalar_gate": lambda m, x, h: h + torch.sigmoid(h @ m.v).unsqueeze(1) * m.inp(x),
    "interleaved": _interleaved,
    "per_head_gates": _per_head_gates,
    "heads_first": _heads_first,
    "one_weight_for_all_heads": lambda m, x, h: torch.tanh(
        (h.reshape(-1, 4) @ m.small).view_as(h) + m.inp(x)
    ),
    "shuffled": lambda m, x, h: torch.tanh(
        m.inp(x) + h[:, m.order] * h.roll(1, 1) + h.flip(-1) + F.pad(h[:, ::2], (2, 4))
    ),
    "in_place": _in_place,
    "filled_in": _filled_in,
    "no_grad_gate": _no_grad_gate,
    "layer_norm": lambda m, x, h: F.layer_norm(m.z(x, h), (H,), m.v, m.rec.bias).tanh(),
    "rms_norm": lambda m, x, h: F.rms_norm(m.z(x, h), (H,), m.v),
    "group_norm": lambda m, x, h: F.group_norm(m.z(x, h), 3, m.v, m.inp.bias),
    "hand_written_norm": _hand_written_norm,
    "softmax_over_heads": lambda m, x, h: m.z(x, h).view(-1, 3, 4).softmax(1).flatten(1),
    "ordered_neurons": lambda m, x, h: m.z(x, h).softmax(-1).cumsum(-1) * m.inp(x),
    "statistics": _statistics,
    "maxout": _maxout,
    "shuffled_outside": lambda m, x, h: (m.rec(h).flip(1), torch.tanh(m.z(x[:, [3, 0, 4, 2, 1]], h))),
    "activations": _activations,
    "mathematics": _mathematics,
    "choices": _choices,
    "straight_through": _straight_through,
    "made_per_row": lambda m, x, h: (
        m.both(torch.cat([m.v[:I].expand(len(h), -1), h], 1))[:, :H].tanh() * m.inp(x)
    ),
    "noisy": _noisy,
    "variational": _variational,
    "matrix_memory": (_matrix_memory, torch.Size([4, 4])),
    "nested": (_nested, ((H, H), I)),
}


def user_cell(name):
    entry = STEPS[name]
    return Formula(*entry) if isinstance(entry, tuple) else Formula(entry)


BUILT_IN = {
    "rnn": lambda: cf.BasicRNNCell(I, H),
    "lstm": lambda: cf.BasicLSTMCell(I, H),
    "lstm_with_everything": lambda: cf.LSTMCell(
        I, H, use_peepholes=True, cell_clip=0.5, num_proj=7, proj_clip=0.3
    ),
    "lstm_flat_state": lambda: cf.BasicLSTMCell(I, H, state_is_tuple=False),
    "gru": lambda: cf.GRUCell(I, H),
    "layer_norm_lstm": lambda: cf.LayerNormBasicLSTMCell(I, H),
    "slstm": lambda: cf.SLSTMCell(I, H, num_heads=3),
    "mogrifier": lambda: cf.MogrifierLSTMCell(I, H),
    "stack": lambda: cf.MultiRNNCell(
        [
            cf.DropoutWrapper(cf.GRUCell(I, H), 0.8, 0.7, 0.9),
            cf.ResidualWrapper(cf.ZoneoutWrapper(cf.BasicLSTMCell(H, H), 0.2)),
            cf.WeightDropWrapper(cf.CudnnCompatibleGRUCell(H, 7), 0.3),
        ]
    ),
    "torch_lstm": lambda: nn.LSTMCell(I, H),
    "torch_gru": lambda: nn.GRUCell(I, H),
    "torch_rnn": lambda: nn.RNNCell(I, H, bias=False, nonlinearity="relu"),
}
ALL = [*STEPS, *BUILT_IN]


def make(name):
    return BUILT_IN[name]() if name in BUILT_IN else user_cell(name)


def random_state(cell, batch):
    """Positive, since some states are normalisers."""
    return optree.tree_map(lambda s: torch.rand_like(s) + 0.1, as_cell(cell).zero_state(batch))
