"""The drivers' results, their messages for bad input, `explain` and `check`."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from plain_loop import assert_close, plain_loop, with_gradients
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from user_cells import Formula, H, I, make, random_state

import cellfuse as cf

backends = pytest.mark.parametrize("backend", ["compiled", "reference"])


@backends
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("lengths", [None, np.array([2, 5, 0], np.uint8)])
def test_lengths_direction_reset_and_axes(backend, reverse, lengths):
    cell, x, reset = make("lstm").double(), torch.randn(3, 5, I).double(), torch.rand(3, 5) < 0.4
    state = random_state(cell, 3)
    sources = [t.requires_grad_() for t in (x, *state, *cell.parameters())]
    options = {"time_major": True, "reverse": reverse, "reset": reset.T, "backend": backend}
    outputs, final = cf.dynamic_rnn(cell, x.transpose(0, 1), lengths, state, **options)
    want = plain_loop(cell, x, lengths, state, reverse, reset)
    assert_close(with_gradients((outputs.transpose(0, 1), final), sources), with_gradients(want, sources))


@backends
def test_packed_sequence(backend):
    cell, x, lengths = make("lstm").double(), torch.randn(3, 5, I).double(), [2, 5, 3]
    state, packed = random_state(cell, 3), pack_padded_sequence(x, lengths, True, enforce_sorted=False)
    outputs, final = cf.dynamic_rnn(cell, packed, None, state, reverse=True, backend=backend)
    assert_close((pad_packed_sequence(outputs, True)[0], final), plain_loop(cell, x, lengths, state, True))
    cf.check(make("noisy").double(), packed)


def test_static_and_bidirectional_drivers():
    fw, bw = (make("gru").double() for _ in range(2))
    x, lengths = torch.randn(3, 5, I).double(), [2, 5, 0]
    forward, backward = plain_loop(fw, x, lengths), plain_loop(bw, x, lengths, reverse=True)
    steps, state = cf.static_rnn(fw, list(x.unbind(1)), sequence_length=lengths)
    assert_close((torch.stack(steps, 1), state), forward)
    assert_close(cf.bidirectional_dynamic_rnn(fw, bw, x, lengths), tuple(zip(forward, backward, strict=True)))
    top = cf.GRUCell(2 * H, 3).double()
    middle = torch.cat([forward[0], backward[0]], -1)
    up, down = plain_loop(top, middle, lengths), plain_loop(top, middle, lengths, reverse=True)
    got = cf.stack_bidirectional_dynamic_rnn([fw, top], [bw, top], x, sequence_length=lengths)
    assert_close(got, (torch.cat([up[0], down[0]], -1), (forward[1], up[1]), (backward[1], down[1])))
    packed = torch.nn.utils.rnn.pack_sequence(list(x), enforce_sorted=False)
    outputs, *states = cf.stack_bidirectional_dynamic_rnn([fw, top], [bw, top], packed)
    padded = torch.nn.utils.rnn.pad_packed_sequence(outputs, batch_first=True)[0]
    assert_close((padded, *states), cf.stack_bidirectional_dynamic_rnn([fw, top], [bw, top], x))


def test_function_as_a_cell():
    def average(x, h):
        return h, torch.lerp(h, x, 0.25)

    x, h = torch.randn(3, 5, I).double(), torch.zeros(3, I).double()
    assert_close(cf.dynamic_rnn(average, x, None, h, backend="compiled"), plain_loop(average, x, None, h))
    assert "is compiled" in cf.explain(average, x, None, h) and cf.check(average, x, None, h)


@pytest.mark.parametrize("slots", [False, True])
def test_object_that_cannot_be_hashed_falls_back(slots):
    @dataclass(slots=slots)
    class Blending:
        share: float

        def __call__(self, x, h):
            return h, torch.lerp(h, x, self.share).as_strided(h.shape, (I, 1))

    cell, x, h = Blending(0.25), torch.randn(3, 5, I), torch.zeros(3, I)
    with pytest.warns(UserWarning, match="as_strided"):
        assert_close(cf.dynamic_rnn(cell, x, None, h), plain_loop(cell, x, None, h), 0)


def test_cell_without_weights_takes_after_its_inputs():
    class Total(cf.RNNCell):
        state_size = I

        def forward(self, x, total):
            return total + x, total + x

    x = torch.randn(3, 5, I).double()
    assert_close(cf.dynamic_rnn(Total(), x, backend="compiled"), (x.cumsum(1), x.sum(1)))
    assert cf.dynamic_rnn(Total(), x.to("meta"), backend="reference")[1].is_meta


X, STATE = torch.zeros(3, 5, I), torch.zeros(3, H)
BAD_INPUT = [
    ({"cell": cf.GRUCell}, "the class GRUCell"),
    ({"cell": [nn.GRUCell(I, H)]}, "is a list.*MultiRNNCell"),
    ({"cell": nn.GRU(I, H)}, "cellfuse.nn"),
    ({"cell": nn.Linear(I, H)}, "no zero_state.*initial_state"),
    ({"cell": cf.RNNCell()}, "no state_size"),
    ({"cell": lambda x, h: h, "initial_state": STATE}, "pair"),
    ({"inputs": X.numpy()}, "ndarray.*as_tensor"),
    ({"inputs": X[0, 0]}, r"shape \[5\]"),
    ({"inputs": X[0]}, "input_size 5"),
    ({"inputs": X[..., 1:]}, r"\[3, 5, 4\].*input_size 5"),
    ({"inputs": (X, X[1:])}, "same first two sizes"),
    ({"inputs": X.double()}, "float32, its inputs torch.float64"),
    ({"cell": nn.GRUCell(I, H), "inputs": X.long()}, "float32, its inputs torch.int64"),
    ({"sequence_length": [1, 2]}, "3 rows.*time_major"),
    ({"sequence_length": 5}, "one length for each"),
    ({"sequence_length": [1, 6, 2]}, "0..5.*row 1 has length 6"),
    ({"sequence_length": [1, 2, -1]}, "row 2 has length -1"),
    ({"sequence_length": torch.ones(3)}, "integers"),
    ({"initial_state": STATE[1:]}, r"batch 3.*zero_state\(3\)"),
    ({"initial_state": STATE[:, 1:]}, r"needs \[\[3, 12\]\]"),
    ({"initial_state": STATE[:, :1]}, r"needs \[\[3, 12\]\]"),
    ({"initial_state": (STATE, STATE)}, r"needs \[\[3, 12\]\]"),
    ({"initial_state": STATE.double()}, "its state torch.float64"),
    ({"initial_state": STATE.to("meta")}, "on meta"),
    ({"initial_state": 0}, "must hold tensors"),
    ({"reset": X[..., 0]}, "boolean"),
    ({"reset": X[..., 0].T > 0}, r"\[3, 5\], not \[5, 3\]"),
    ({"inputs": pack_padded_sequence(X, [3] * 5), "sequence_length": [3] * 5}, "PackedSequence"),
    ({"backend": "cuda"}, '"auto", "compiled" or "reference"'),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("backend", ["auto", "compiled", "reference"])
@pytest.mark.parametrize(("change", "message"), BAD_INPUT)
def test_bad_input_is_named(change, message, backend):
    with pytest.raises((TypeError, ValueError, AttributeError, cf.NotCompilable), match=message):
        cf.dynamic_rnn(**{"cell": cf.GRUCell(I, H), "inputs": X, "backend": backend} | change)


def test_bad_input_to_the_other_drivers():
    cell = cf.GRUCell(I, H)
    with pytest.raises(TypeError, match="use dynamic_rnn"):
        cf.static_rnn(cell, X)
    with pytest.raises(ValueError, match="step 1 has shapes"):
        cf.static_rnn(cell, [X[:, 0], X[1:, 0]])
    with pytest.raises(ValueError, match="one entry per layer"):
        cf.stack_bidirectional_dynamic_rnn([cell], [], X)
    with pytest.raises(ValueError, match="input_size 5"):
        cf.explain(cell, X[..., 1:])


def test_explain_shows_what_leaves_the_loop():
    with torch.no_grad():
        inside, after = cf.explain(make("product_after_loop"), X).split("after the loop", 1)
        before, rest = cf.explain(cf.BasicRNNCell(40, 7), torch.randn(2, 3, 40)).split("in the loop")
    assert "inp.weight" in inside and "tanh" in inside and "rec.weight" in after  # a thin matmul stays
    assert "kernel[0:40]" in before and "kernel[40:47]" in rest
    assert "in loop 3" in cf.explain(make("stack"), X)


def test_check_takes_tensors_made_in_inference_mode():
    cell = make("gru")
    with torch.inference_mode():
        errors = cf.check(cell, X + 1, reset=X[..., 0] > 0)
    assert "gradient of inputs" in errors and max(errors.values()) < 1e-4


def test_check_refuses_a_cell_that_falls_back():
    with pytest.raises(cf.NotCompilable, match="as_strided"):
        cf.check(Formula(lambda m, x, h: h.as_strided(h.shape, (H, 1))), X)


def test_a_reset_keeps_the_type_of_a_given_state():
    class Narrow(torch.nn.Module):
        def zero_state(self, batch):
            return torch.zeros(batch, 3, dtype=torch.float16)

        def forward(self, x, h):
            return h, x.half()

    cell, reset = Narrow(), torch.eye(2, 4, dtype=torch.bool)
    outputs, _ = cf.dynamic_rnn(cell, torch.randn(2, 4, 3), None, cell.zero_state(2), reset=reset)
    assert outputs.dtype == torch.float16


@backends
def test_step_that_refills_its_state_list_stops_at_each_length(backend):
    def step(x, state):
        state[0] = state[0] + x
        return state[0], state

    _, (total,) = cf.dynamic_rnn(step, torch.ones(2, 5, 1), [5, 2], [torch.zeros(2, 1)], backend=backend)
    assert total.flatten().tolist() == [5, 2]


def test_an_error_that_is_not_about_types_is_not_blamed_on_them():
    class Mixed(torch.nn.Linear):
        def forward(self, x, h):
            raise RuntimeError("the step's own error")

    with pytest.raises(RuntimeError, match="own error"):
        cf.dynamic_rnn(Mixed(3, 3).double(), torch.randn(2, 4, 3), None, torch.zeros(2, 3))


def test_static_rnn_refuses_steps_of_several_types():
    with pytest.raises(TypeError, match="step 1 has types"):
        cf.static_rnn(lambda x, h: (x, h), [torch.ones(3, 4), torch.ones(3, 4).double()], torch.ones(3, 4))
