import pytest
import torch
from plain_loop import assert_compiles

import cellfuse as cf
from cellfuse import lm
from cellfuse.lm.recency import Recency


def layer():
    recency = Recency(cf.GRUCell(7, 7), 7)
    for weight in recency.parameters(recurse=False):
        torch.nn.init.normal_(weight)
    return recency


def test_the_output_gains_a_fading_sum_of_the_earlier_inputs():
    recency, x = layer(), torch.randn(5, 7)
    h = cf.dynamic_rnn(recency.cell, x[None], backend="reference")[0][0, -1]
    written = x * (0.1 * x @ recency.write + recency.write_bias).sigmoid()[:, None]
    trace = sum(recency.decay.sigmoid() ** (3 - t) * written[t] for t in range(4))
    want = h + (0.3 * h @ recency.read + recency.read_bias).sigmoid() * recency.gain * 8 / 7 * trace
    torch.testing.assert_close(cf.dynamic_rnn(recency, x[None], backend="reference")[0][0, -1], want)


def test_it_compiles():
    assert_compiles(layer().double(), torch.randn(3, 6, 7).double(), [6, 0, 2])


@pytest.mark.parametrize("fields", [{"num_layers": 1}, {"tie_embeddings": True}])
def test_it_needs_one_tied_layer(fields):
    with pytest.raises(ValueError, match="one layer and tied embeddings"):
        lm.Network(lm.Config(vocab_size=5, hidden_size=4, recency=True, **fields))
