"""PyTorch's recurrent layers and attention, called inside a step."""

import pytest
import torch
import torch.nn.functional as F
from fuzz.interpreted import interpreted_loops
from plain_loop import assert_close, assert_compiles, plain_loop
from torch import nn

import cellfuse as cf

B, H = 3, 8


@pytest.fixture(autouse=True)
def _double():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(autouse=True)
def _interpreted():
    """Lowering is what is tested here, and kernels take long to compile."""
    with interpreted_loops():
        yield


class Around(nn.Module):
    def __init__(self, layer, step):
        super().__init__()
        self.layer, self.step = layer, step

    def forward(self, x, state):
        return self.step(self.layer, x, state)


def through_layer(layer, x, state):
    hx = [t.transpose(0, 1).contiguous() for t in state]
    y, hx = layer(x if layer.batch_first else x.transpose(0, 1), hx[0] if len(hx) == 1 else tuple(hx))
    state = tuple(t.transpose(0, 1) for t in (hx if len(state) > 1 else [hx]))
    return y if layer.batch_first else y.transpose(0, 1), state


def state_of(layer):
    widths = [layer.proj_size or H, H] if isinstance(layer, nn.LSTM) else [H]
    return tuple(torch.randn(B, layer.num_layers * (1 + layer.bidirectional), n) for n in widths)


@pytest.mark.parametrize(
    ("kind", "options", "steps"),
    [
        (nn.LSTM, {"num_layers": 2, "batch_first": True}, 1),
        (nn.LSTM, {"proj_size": 5, "bias": False}, 2),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}, 2),
        (nn.RNN, {"nonlinearity": "relu"}, 1),
    ],
)
def test_recurrent_layer(kind, options, steps):
    layer = kind(4, H, **options)
    assert_compiles(Around(layer, through_layer), torch.randn(B, 4, steps, 4), [4, 1, 3], state_of(layer))


def test_dropout_between_layers():
    layer = nn.GRU(4, H, 2, dropout=0.5, batch_first=True)
    cell, x, state = Around(layer, through_layer), torch.randn(B, 4, 1, 4), state_of(layer)
    cf.check(cell, x, None, state)
    first, second = (cf.dynamic_rnn(cell, x, None, state, backend="compiled")[1][0] for _ in range(2))
    assert_close(first[:, 0], plain_loop(cell, x, None, state)[1][0][:, 0])
    assert (first[:, 1] != second[:, 1]).any()


def attend(mask=None, heads=2, **options):
    def step(layer, x, h):
        q, k = h.view(B, 4, 2, 2), layer(x).view(B, -1, 4, 2)[:, :heads]
        given = mask(x[:, None, :2, :4]) if mask else None
        h = F.scaled_dot_product_attention(q, k, k.tanh(), given, enable_gqa=heads < 4, **options)
        return h, h.flatten(1)

    return step


@pytest.mark.parametrize(
    "step",
    [attend(lambda x: x > 0.5, 4), attend(lambda x: x, scale=0.3), attend(is_causal=True)],
    ids=["boolean mask with empty rows", "added mask", "causal"],
)
def test_attention(step):
    assert_compiles(Around(nn.Linear(H, H), step), torch.randn(B, 3, 4, H), None, torch.randn(B, 16))


def test_attention_with_dropout():
    cell = Around(nn.Linear(H, H), attend(dropout_p=0.5))
    cf.check(cell, torch.randn(B, 3, 4, H), None, torch.randn(B, 16))


@pytest.mark.parametrize("training", [True, False])
def test_transformer_layer(training):
    padding = torch.arange(3) > torch.arange(B)[:, None]
    layer = nn.TransformerEncoderLayer(H, 2, H, 0.0, batch_first=True).train(training)
    cell = Around(layer, lambda layer, x, h: (h, layer(h + x, src_key_padding_mask=padding)))
    x, h = torch.randn(B, 3, 3, H), torch.randn(B, 3, H)
    if training:
        return assert_compiles(cell, x, None, h)
    with torch.no_grad():  # PyTorch's fast path
        assert_close(cf.dynamic_rnn(cell, x, None, h, backend="compiled"), plain_loop(cell, x, None, h))


def test_convolution_with_many_channels():
    layer = nn.Conv2d(2 * H + 2, 2 * H, (3, 2), padding=(2, 1), dilation=2, groups=2)
    cell = Around(layer, lambda layer, x, h: (h, layer(torch.cat([x, h], 1)).tanh()))
    assert_compiles(cell, torch.randn(B, 3, 2, 4, 3), [3, 1, 2], torch.randn(B, 2 * H, 4, 3))


def test_filters_that_each_row_computes():
    def step(layer, x, h):
        h = F.conv1d(h[None], layer(x)[:, None], x[:, 0], padding=1, groups=len(h))[0].tanh()
        return h, h

    cell, x, h = Around(nn.Linear(4, 3), step), torch.randn(B, 3, 4), torch.randn(B, H)
    assert_compiles(cell, x, [3, 1, 2], h)
    assert "call[" not in str(cf.explain(cell, x, initial_state=h))
