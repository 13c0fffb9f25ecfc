"""Cells unlike an LSTM, as their users write them, for corners.py."""

import torch
import torch.nn.functional as F
from torch import nn

import cellfuse as cf


class MatrixMemory(cf.RNNCell):
    """The mLSTM of xLSTM."""

    def __init__(self, inputs, heads, width):
        super().__init__()
        self.state_size = (torch.Size([heads, width, width]), torch.Size([heads, width]), heads)
        self.qkv, self.gates = nn.Linear(inputs, 3 * heads * width), nn.Linear(inputs, 2 * heads)

    def forward(self, x, state):
        memory, norm, peak = state
        q, k, v = self.qkv(x).view(-1, 3, *norm.shape[1:]).unbind(1)
        write, keep = self.gates(x).chunk(2, -1)
        keep = F.logsigmoid(keep) + peak
        peak = torch.maximum(keep, write)
        write, keep = (write - peak).exp()[..., None], (keep - peak).exp()[..., None]
        memory = keep[..., None] * memory + torch.einsum("bhd,bhp->bhdp", write * v, k)
        norm = keep * norm + write * k
        h = (memory @ q[..., None])[..., 0] / (norm * q).sum(-1, True).abs().clamp(min=1)
        return h.flatten(1), (memory, norm, peak)


class StateSpace(cf.RNNCell):
    """One step of Mamba."""

    def __init__(self, inputs, width, modes):
        super().__init__()
        self.state_size, self.sizes = (torch.Size([width, 4]), torch.Size([width, modes])), [8, modes, modes]
        self.widen, self.select = nn.Linear(inputs, 2 * width), nn.Linear(width, sum(self.sizes))
        self.pace = nn.Linear(8, width)
        self.taps, self.rates = (nn.Parameter(torch.randn(size) * 0.3) for size in self.state_size)

    def forward(self, x, state):
        x, gate = self.widen(x).chunk(2, -1)
        window = torch.cat([state[0][..., 1:], x[..., None]], -1)
        x = F.silu((window * self.taps).sum(-1))
        pace, write, read = self.select(x).split(self.sizes, -1)
        pace = F.softplus(self.pace(pace))
        decay = torch.einsum("bd,dn->bdn", pace, -self.rates.exp()).exp()
        modes = state[1] * decay + torch.einsum("bd,bn->bdn", x * pace, write)
        return torch.einsum("bdn,bn->bd", modes, read) * F.silu(gate), (window, modes)


class Decoder(cf.RNNCell):
    """Embeds its word, and attends to an encoder's outputs as Bahdanau's does."""

    def __init__(self, words, memory):
        super().__init__()
        self.state_size = width = memory.shape[-1]
        self.memory, self.embedding = nn.Parameter(memory), nn.Embedding(words, width)
        self.query, self.score = nn.Linear(width, width), nn.Linear(width, 1)
        self.gru = nn.GRUCell(2 * width, width)

    def forward(self, word, h):
        weights = self.score(torch.tanh(self.memory + self.query(h)[:, None])).softmax(1)
        h = self.gru(torch.cat([self.embedding(word), (weights * self.memory).sum(1)], 1), h)
        return h, h


class GraphGRU(cf.RNNCell):
    def __init__(self, nodes, width):
        super().__init__()
        self.state_size, self.gru = torch.Size([nodes, width]), nn.GRUCell(width, width)
        self.register_buffer("edges", torch.rand(nodes, nodes) / nodes)

    def forward(self, x, h):
        h = self.gru(x.flatten(0, 1), (self.edges @ h).flatten(0, 1)).view_as(h)
        return h, h


class ConvLSTM(cf.RNNCell):
    def __init__(self, inputs, channels, side):
        super().__init__()
        self.state_size = (torch.Size([channels, side, side]),) * 2
        self.gates = nn.Conv2d(inputs + channels, 4 * channels, 3, padding=1)

    def forward(self, x, state):
        i, f, g, o = self.gates(torch.cat([x, state[0]], 1)).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, (h, c)


class Block(cf.RNNCell):
    """A GRU between layer norms, with a feed-forward layer behind it."""

    def __init__(self, width):
        super().__init__()
        self.state_size, self.gru = width, nn.GRUCell(width, width)
        self.before, self.after = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mix = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x, h):
        h = self.gru(self.before(x), h)
        return self.after(x + self.mix(h)), h


def examples():
    """Names, cells and their inputs, batch first."""
    yield "mLSTM, 4 heads of 32", MatrixMemory(128, 4, 32), torch.randn(16, 50, 128)
    yield "Mamba, 128 × 16", StateSpace(64, 128, 16), torch.randn(16, 50, 64)
    yield "attending decoder", Decoder(1000, torch.randn(16, 30, 128)), torch.randint(1000, (16, 30))
    yield "graph GRU, 200 nodes", GraphGRU(200, 32), torch.randn(4, 12, 200, 32)
    yield "ConvLSTM, 16 × 16 × 16", ConvLSTM(4, 16, 16), torch.randn(8, 20, 4, 16, 16)
    yield "GRU block", Block(128), torch.randn(32, 50, 128)
