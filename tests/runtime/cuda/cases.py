"""Cases that the CUDA backend runs: in Triton's interpreter, ahead of time, and on a GPU."""

import torch
from user_cells import I, make, random_state

import cellfuse as cf
from cellfuse.lm.recency import Recency


class Indexed(cf.GRUCell):
    """It reads a table, its own state and a new value at computed indices, and writes at one."""

    def __init__(self):
        super().__init__(I, 6)
        self.table = torch.nn.Embedding(6, I)

    def forward(self, x, h):
        best = h.argmax(1, keepdim=True)
        new, _ = super().forward(x + self.table(best[:, 0]), h)
        tops, where = new.view(-1, 2, 3).max(2)
        return tops, new.scatter(1, (best + 2) % 6, h.gather(1, where).sum(1, keepdim=True) / 3)


SIZED = {
    "indexed": Indexed,
    "wide_lstm": lambda: cf.BasicLSTMCell(I, 50),
    "wide_norm": lambda: cf.LayerNormBasicLSTMCell(I, 20),
    "one_head": lambda: cf.SLSTMCell(I, 5),
    "recency": lambda: Recency(cf.MogrifierLSTMCell(I, I, rounds=2, rank=3), I),
    "very_wide_indrnn": lambda: cf.IndRNNCell(I, 4100),
}


def build(name, device, dtype):
    """A name ending in `+` is run ragged, in reverse and time-major."""
    torch.manual_seed(0)
    base = name.rstrip("+")
    cell = (SIZED[base]() if base in SIZED else make(base)).to(device, dtype)
    if name.endswith("+"):
        x = torch.randn(3, 4, I, dtype=dtype, device=device)
        return cell, x, [1, 3, 0, 2], random_state(cell, 4), {"time_major": True, "reverse": True}
    return cell, torch.randn(2, 3, I, dtype=dtype, device=device), None, random_state(cell, 2), {}
