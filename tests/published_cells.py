"""Cells from the literature, in the styles in which their authors write them."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from user_cells import H, I

import cellfuse as cf

CELLS = {}


class Cell(cf.RNNCell):
    state_size = H

    def __init_subclass__(cls):
        CELLS[cls.__name__] = cls


def parameter(*shape):
    return nn.Parameter(torch.randn(shape) * 0.3)


class SRU(Cell):
    def __init__(self):
        super().__init__()
        self.weight, self.weight_c, self.bias = parameter(I, H * 4), parameter(2 * H), parameter(2 * H)

    def forward(self, x, c):
        u = x.mm(self.weight).contiguous().view(x.size(0), H, 4)
        (vf, vr), (bf, br) = self.weight_c.view(2, H), self.bias.view(2, H)
        f, r = (u[..., 1] + vf * c + bf).sigmoid(), (u[..., 2] + vr * c + br).sigmoid()
        c = u[..., 0] + (c - u[..., 0]) * f
        return r * c + (1 - r) * u[..., 3] * math.sqrt(3), c


class QRNN(Cell):
    state_size = (H, I)

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2 * I, 3 * H)

    def forward(self, x, state):
        c, previous = state
        z, f, o = self.linear(torch.cat((previous, x), dim=1)).chunk(chunks=3, dim=1)
        c = f.sigmoid() * c + (1 - f.sigmoid()) * z.tanh()
        return o.sigmoid() * c, (c, x)


class LEM(Cell):
    state_size = (H, H)

    def __init__(self):
        super().__init__()
        self.inp2hid, self.hid2hid, self.transform_z = (
            nn.Linear(I, 4 * H),
            nn.Linear(H, 3 * H),
            nn.Linear(H, H),
        )
        self.dt = 0.5

    def forward(self, x, state):
        y, z = state
        i_dt1, i_dt2, i_z, i_y = self.inp2hid(x).chunk(4, 1)
        h_dt1, h_dt2, h_y = self.hid2hid(y).chunk(3, 1)
        dt_bar, dt = self.dt * torch.sigmoid(i_dt1 + h_dt1), self.dt * torch.sigmoid(i_dt2 + h_dt2)
        z = (1.0 - dt) * z + dt * torch.tanh(i_y + h_y)
        y = (1.0 - dt_bar) * y + dt_bar * torch.tanh(self.transform_z(z) + i_z)
        return y, (y, z)


class CoRNN(Cell):
    state_size = [H, H]  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.i2h = nn.Linear(I + 2 * H, H)

    def forward(self, x, state):
        hy, hz = state
        hz = hz + 0.1 * (torch.tanh(self.i2h(torch.cat((x, hz, hy), 1))) - 2.7 * hy - 4.7 * hz)
        hy = hy + 0.1 * hz
        return hy, [hy, hz]


class LTC(Cell):
    def __init__(self):
        super().__init__()
        self.mu, self.sigma, self.w, self.erev = (parameter(H, H) for _ in range(4))
        self.sensory, self.cm = parameter(I, H), parameter(H)

    def forward(self, x, v):
        sensed = torch.sum(torch.sigmoid(torch.unsqueeze(x, -1) * self.sensory), dim=1)
        cm = F.softplus(self.cm) / (1 / 2)
        for _ in range(2):
            active = F.softplus(self.w) * torch.sigmoid(self.sigma * (torch.unsqueeze(v, -1) - self.mu))
            v = (cm * v + torch.sum(active * self.erev, dim=1) + sensed) / (cm + active.sum(1) + 1e-8)
        return v, v


class CfC(Cell):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(I - 1 + H, 9), nn.SiLU(), nn.Dropout(0.0), nn.Identity())
        self.heads = nn.ModuleList(nn.Linear(9, H) for _ in range(4))

    def forward(self, x, h):
        z = self.backbone(torch.cat([x[:, :-1], h], 1))
        ff1, ff2, a, b = (head(z) for head in self.heads)
        gate = torch.sigmoid(a * x[:, -1].reshape(-1, 1) + b)
        h = ff1.tanh() * (1.0 - gate) + gate * 1.7159 * torch.tanh(0.666 * ff2)
        return h, h


class RHN(Cell):
    def __init__(self):
        super().__init__()
        self.w, self.r = nn.Linear(I, 2 * H, bias=False), nn.ModuleList(nn.Linear(H, 2 * H) for _ in range(3))

    def forward(self, x, s):
        for depth, r in enumerate(self.r):
            h, t = torch.split(r(s) + (self.w(x) if depth == 0 else 0), H, dim=-1)
            s = (h.tanh() - s) * t.sigmoid() + s
        return s, s


class MultiplicativeIntegration(Cell):
    def __init__(self):
        super().__init__()
        self.p = nn.ParameterDict(
            {"W": parameter(3 * H, I), "U": parameter(3 * H, H), "a": parameter(3, 3 * H)}
        )

    def forward(self, x, c):
        wx, uh, a = F.linear(x, self.p["W"]), torch.matmul(self.p["U"], c.t()).t(), self.p["a"]
        gates = a[0] * wx * uh + a[1] * wx + a[2] * uh
        sigmoids, new = gates[:, : 2 * H].sigmoid(), gates[:, 2 * H :].tanh()
        c = sigmoids.narrow(1, 0, H) * c + sigmoids[:, -H:] * new
        return c, c


class MatrixLSTMState(NamedTuple):
    memory: torch.Tensor
    normaliser: torch.Tensor
    stabiliser: torch.Tensor


class MatrixLSTM(Cell):
    state_size = MatrixLSTMState(torch.Size([3, 4, 4]), torch.Size([3, 4]), 3)

    def __init__(self):
        super().__init__()
        self.qkv, self.gates, self.norm = nn.Linear(I, 3 * H), nn.Linear(I, 6), nn.GroupNorm(3, H)

    def forward(self, x, state):
        q, k, v = self.qkv(x).view(-1, 3, 3, 4).permute(1, 0, 2, 3)
        i, f = self.gates(x).chunk(2, -1)
        m = torch.max(F.logsigmoid(f) + state.stabiliser, i)
        i, f = torch.exp(i - m)[..., None], torch.exp(F.logsigmoid(f) + state.stabiliser - m)[..., None]
        memory = f.unsqueeze(-1) * state.memory + i.unsqueeze(-1) * torch.einsum("bhd,bhp->bhdp", v, k / 2)
        n = f * state.normaliser + i * k / 2
        scale = torch.einsum("bhd,bhd->bh", n, q).abs().clamp(min=1)
        h = torch.matmul(memory, q.unsqueeze(-1)).squeeze(-1) / scale.unsqueeze(-1)
        return self.norm(h.flatten(1)), MatrixLSTMState(memory, n, m)


class RWKV(Cell):
    state_size = {"x": I, "a": H, "b": H, "p": H}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.mix, self.first, self.decay, self.kvr = (
            parameter(1, I),
            parameter(H),
            parameter(H),
            parameter(3, I, H),
        )

    def forward(self, x, state):
        k, v, r = (x * self.mix + state["x"] * (1 - self.mix)) @ self.kvr
        p = torch.maximum(state["p"], self.first + k)
        e1, e2 = torch.exp(state["p"] - p), torch.exp(self.first + k - p)
        out = r.sigmoid() * (e1 * state["a"] + e2 * v) / (e1 * state["b"] + e2)
        w = state["p"] - self.decay.exp()
        p = torch.maximum(w, k)
        e1, e2 = torch.exp(w - p), torch.exp(k - p)
        return out, {"x": x, "p": p, "a": e1 * state["a"] + e2 * v, "b": e1 * state["b"] + e2}


class RGLRU(Cell):
    def __init__(self):
        super().__init__()
        self.embed, self.w, self.b, self.a = (
            nn.Linear(I, H),
            parameter(3, 4, 4),
            parameter(3, 4),
            parameter(H),
        )

    def forward(self, x, h):
        x = self.embed(x)
        gate = (torch.einsum("... h i, h i j -> ... h j", x.unflatten(-1, (3, 4)), self.w) + self.b).flatten(
            -2
        )
        log_a = -8.0 * gate.sigmoid() * F.softplus(self.a)
        h = log_a.exp() * h + torch.sqrt(1 - torch.exp(2 * log_a)) * x
        return h.type(x.type()), h.to(x)


class Mamba(Cell):
    state_size = (torch.Size([6, 3]), torch.Size([6, 4]))

    def __init__(self):
        super().__init__()
        self.in_proj, self.x_proj, self.dt_proj = nn.Linear(I, 12), nn.Linear(6, 10), nn.Linear(2, 6)
        self.conv, self.A_log, self.norm = parameter(6, 3), parameter(6, 4), nn.RMSNorm(6)

    def forward(self, x, state):
        window, ssm = state
        x, z = self.in_proj(x).chunk(2, dim=-1)
        window = torch.roll(window, shifts=-1, dims=-1)
        window[:, :, -1] = x
        x = F.silu(torch.sum(window * self.conv, dim=-1))
        dt, B, C = torch.split(self.x_proj(x), [2, 4, 4], dim=-1)
        dt = F.softplus(self.dt_proj(dt))
        decay = torch.exp(torch.einsum("bd,dn->bdn", dt, -torch.exp(self.A_log)))
        ssm = ssm * decay + x[:, :, None] * torch.einsum("bd,bn->bdn", dt, B)
        return self.norm(torch.einsum("bdn,bn->bd", ssm, C) * F.silu(z)), (window, ssm)


class DeltaNet(Cell):
    state_size = torch.Size([4, 4])

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(I, 13)

    def forward(self, x, S):
        q, k, v, beta = self.project(x).tensor_split([4, 8, 12], dim=1)
        k = F.normalize(F.elu(k) + 1, p=2, dim=-1).unsqueeze(2)
        S = torch.baddbmm(S, beta.sigmoid()[:, None] * (v.unsqueeze(2) - S.bmm(k)), k.mT)
        return (S @ q[..., None])[..., 0], S


class Spiking(Cell):
    state_size = (H, H)

    def __init__(self):
        super().__init__()
        self.fc, self.recurrent = nn.Linear(I, H), nn.Linear(H, H)
        self.register_buffer("beta", torch.tensor(0.9))

    def forward(self, x, state):
        v, spikes = state
        v = self.beta.clamp(0, 1) * v * (1 - spikes.detach()) + self.fc(x) + self.recurrent(spikes)
        fired, soft = (v > 0.3).to(v.dtype), torch.sigmoid(4 * (v - 0.3))
        v[v < -1] = -1
        spikes = fired.detach() + (soft - soft.detach())
        return (spikes, fired.long(), (1 - (v > 0).float()) * v), (v, spikes)


class HyperLSTM(Cell):
    state_size = ((H, H), (6, 6))

    def __init__(self):
        super().__init__()
        self.hyper, self.z, self.scales = nn.LSTMCell(I + H, 6), nn.Linear(6, 8), parameter(4, 2, H)
        self.w_h, self.w_x, self.norm = parameter(4, H, H), parameter(4, H, I), nn.LayerNorm([4, H])

    def forward(self, x, state):
        (h, c), small = state
        small = self.hyper(torch.cat((h, x), dim=-1), small)
        d = torch.einsum("bgz,gzh->bgh", self.z(small[0]).view(-1, 4, 2), self.scales)
        from_x = torch.stack([torch.einsum("ij,bj->bi", w, x) for w in self.w_x], 1)
        i, f, g, o = self.norm(d * torch.einsum("gij,bj->bgi", self.w_h, h) + from_x).unbind(dim=1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return h, ((h, c), small)


class Orthogonal(Cell):
    def __init__(self):
        super().__init__()
        self.rec = nn.utils.parametrizations.orthogonal(nn.Linear(H, H, bias=False))
        self.inp, self.b = nn.utils.parametrizations.weight_norm(nn.Linear(I, H)), parameter(H)

    def forward(self, x, h):
        z = self.rec(h) + self.inp(x)
        h = torch.sign(z) * F.relu(z.abs() + self.b)
        return h, h


class Antisymmetric(Cell):
    def __init__(self):
        super().__init__()
        self.W, self.V, self.h0 = parameter(H, H), nn.Linear(I, H), parameter(1, H)

    def zero_state(self, batch_size, dtype=None):
        return self.h0.expand(batch_size, -1)

    def forward(self, x, h):
        A = self.W - self.W.T - 0.1 * torch.eye(H, device=x.device, dtype=x.dtype)
        h = h + 0.1 * torch.tanh(h @ A + self.V(x) + self.h0.squeeze().view_as(self.V.bias).expand_as(h))
        return h, h


class LegendreMemory(Cell):
    state_size = (H, 7)

    def __init__(self):
        super().__init__()
        self.e, self.out = nn.Linear(I + H + 7, 1), cf.Linear([I, H, 7], H)
        self.register_buffer("A", torch.randn(7, 7) / 4)
        self.B = nn.Parameter(torch.randn(7, 1), requires_grad=False)

    def forward(self, x, state):
        h, m = state
        m = F.linear(m, self.A) + F.linear(self.e(torch.hstack([x, h, m])), self.B)
        h = torch.tanh(self.out(x, h, m))
        return {"h": h, "nothing": None, "energy": m.pow(2).mean(-1)}, (h, m)


class Clockwork(Cell):
    state_size = (H, 1)

    def __init__(self):
        super().__init__()
        self.cell = nn.RNNCell(I, H)
        self.register_buffer("period", 2 ** (torch.arange(H) // 4))

    def forward(self, x, state):
        h, t = state
        h = torch.where((t.floor() / self.period).floor() == t.floor() / self.period, self.cell(x, h), h)
        return h, (h, t + 1)


class SlotAttention(Cell):
    def __init__(self):
        super().__init__()
        self.keys, self.query, self.cell = parameter(11, H), nn.Linear(H, H), nn.GRUCell(I + H, H)

    def forward(self, x, h):
        similarity = F.cosine_similarity(h.unsqueeze(1), self.keys.unsqueeze(0), dim=-1)
        weights = torch.softmax(self.query(h) @ self.keys.T / H**0.5 + similarity, dim=1)
        h = self.cell(torch.cat([x, weights @ self.keys], 1), h)
        return (h, weights), h


class IndependentMechanisms(Cell):
    state_size = torch.Size([3, 4])

    def __init__(self):
        super().__init__()
        self.inp, self.qkv, self.cell, self.start = (
            nn.Linear(I, 4),
            nn.Linear(4, 12),
            nn.GRUCell(4, 4),
            parameter(1, 1, 4),
        )

    def forward(self, x, slots):
        B = x.shape[0]
        tokens = torch.cat([slots, self.inp(x)[:, None], self.start.expand(B, -1, -1)], 1)
        q, k, v = self.qkv(tokens).chunk(3, -1)
        read = (q[:, :3] @ k.transpose(-1, -2)).softmax(-1) @ v + F.scaled_dot_product_attention(slots, k, v)
        slots = self.cell(read.reshape(B * 3, 4), slots.reshape(-1, 4)).view(B, 3, 4)
        return slots.mean(dim=1), slots


class Maxout(Cell):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.act = nn.Linear(I + H, 2 * H), nn.BatchNorm1d(H).eval(), nn.PReLU()

    def forward(self, x, h):
        h, _ = self.linear(torch.cat([x, h], 1)).view(-1, H, 2).max(dim=2)
        return self.act(self.norm(h)), h.clamp_min(-0.5)
