import json

import numpy as np
import pytest
import torch

import cellfuse as cf
from cellfuse.tf1 import load_cell, read_checkpoint


def variables_of(cell, names):
    return {name: np.random.randn(*p.shape) for name, p in zip(names, cell.parameters(), strict=True)}


def assert_holds(cell, variables):
    for parameter, value in zip(cell.parameters(), variables.values(), strict=True):
        torch.testing.assert_close(parameter, torch.tensor(value).float())


def lstm(scope):
    return [f"{scope}/kernel", f"{scope}/bias"]


@pytest.mark.parametrize(
    ("cell", "names"),
    [
        (cf.BasicLSTMCell(3, 4), "BasicLSTMCell/Linear/Matrix BasicLSTMCell/Linear/Bias"),
        (cf.BasicLSTMCell(3, 4), "basic_lstm_cell/weights basic_lstm_cell/biases"),
        (cf.BasicLSTMCell(3, 4), "lstm_cell/kernel:0 lstm_cell/bias:0"),
        (cf.BasicLSTMCell(3, 4), "encoder/kernel encoder/bias"),
        (
            cf.LayerNormBasicLSTMCell(3, 4, layer_norm=False),
            "LayerNormBasicLSTMCell/linear/weights LayerNormBasicLSTMCell/linear/biases",
        ),
        (cf.LSTMBlockCell(3, 4), "LSTMBlockCell/W LSTMBlockCell/b"),
        (cf.BasicRNNCell(3, 4), "BasicRNNCell/Linear/Matrix BasicRNNCell/Linear/Bias"),
        (
            cf.LSTMCell(3, 4, use_peepholes=True, num_proj=2),
            "LSTMCell/W_0 LSTMCell/B LSTMCell/W_I_diag LSTMCell/W_F_diag LSTMCell/W_O_diag LSTMCell/W_P_0",
        ),
        (
            cf.ResidualWrapper(cf.GRUCell(4, 4)),
            "GRUCell/Gates/Linear/Matrix GRUCell/Gates/Linear/Bias "
            "GRUCell/Candidate/Linear/Matrix GRUCell/Candidate/Linear/Bias",
        ),
        (
            cf.LSTMCell(3, 4, forget_bias=0),
            " ".join(lstm("rnn/multi_rnn_cell/cell_0/cudnn_compatible_lstm_cell")),
        ),
    ],
)
@pytest.mark.parametrize("scope", ["", "RNN", "my_cell/bidirectional_rnn/bw/"])
def test_names_of_each_era(cell, names, scope):
    prefix = scope.rstrip("/") + "/" if scope else ""
    variables = variables_of(cell, [prefix + name for name in names.split()])
    slots = {f"{name}/Adam": 0 * value for name, value in variables.items()}
    load_cell(cell, variables | slots | {prefix + "softmax_w": np.zeros((4, 9))}, scope)
    assert_holds(cell, variables)


@pytest.mark.parametrize("layer", ["multi_rnn_cell/cell_{}/lstm_cell", "MultiRNNCell/Cell{}/LSTMCell"])
def test_cell_10_follows_cell_9(layer):
    cell = cf.MultiRNNCell([cf.LSTMCell(2, 2) for _ in range(12)])
    variables = variables_of(cell, [name for i in range(12) for name in lstm("rnn/" + layer.format(i))])
    load_cell(cell, dict(sorted(variables.items())), "rnn")
    assert_holds(cell, variables)


def test_a_repeated_cell_is_loaded_once():
    cell = cf.MultiRNNCell([cf.LSTMCell(2, 2)] * 3)
    variables = variables_of(cell, lstm("rnn/multi_rnn_cell/cell_0/lstm_cell"))
    load_cell(cell, variables, "rnn")
    assert_holds(cell, variables)


def test_shards_are_joined_in_order():
    cell, kernel = cf.LSTMCell(10, 2), np.random.randn(12, 8)
    load_cell(cell, {f"LSTMCell/W_{i}": kernel[i : i + 1] for i in range(12)} | {"LSTMCell/B": kernel[0]})
    assert_holds(cell, {"kernel": kernel, "bias": kernel[0]})


def test_the_scope_chooses():
    cell = cf.LSTMCell(3, 4)
    scopes = ["birnn/fw/lstm_cell", "birnn/bw/lstm_cell", "rnn/lstm_cell", "rnn/lstm_cell_1"]
    saved = [variables_of(cell, lstm(scope)) for scope in scopes]
    variables = {name: value for one in saved for name, value in one.items()}
    for scope, want in zip(["birnn/fw", "birnn/bw", *scopes[2:]], saved, strict=True):
        load_cell(cell, variables, scope)
        assert_holds(cell, want)
    with pytest.raises(ValueError, match="Several cells fit: birnn/bw/lstm_cell, birnn/fw/lstm_cell"):
        load_cell(cell, variables, "birnn")
    with pytest.raises(ValueError, match="Cells found: birnn/bw/lstm_cell"):
        load_cell(cell, variables, "bi")


def test_nothing_loads_in_part():
    cell = cf.MultiRNNCell([cf.LSTMCell(4, 4), cf.LSTMCell(4, 4)])
    before = {name: value.numpy().copy() for name, value in cell.state_dict().items()}
    scope = "rnn/multi_rnn_cell/cell_{}/lstm_cell".format
    variables = variables_of(cell, [*lstm(scope(0)), *lstm(scope(1))])
    del variables[scope(1) + "/bias"]
    for name in (scope(0) + "/w_i_diag", scope(1) + "/kernel", scope(2) + "/bias"):
        variables[name] = np.zeros(4)
    with pytest.raises(ValueError, match="nothing was loaded") as caught:
        load_cell(cell, variables, "rnn")
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == [
        f"left over: {scope(0)}/w_i_diag",
        f"wrong shape: {scope(1)}/kernel is [4], not [8, 16]",
        f"missing: {scope(1)}/bias [16]",
        f"left over: {scope(2)}/bias",
    ]
    assert_holds(cell, before)


@pytest.mark.parametrize(
    ("cell", "scope", "message"),
    [
        (cf.BasicRNNCell(14, 8), "lstm_cell", "is a LSTMCell, not a BasicRNNCell"),
        (cf.LSTMCell(3, 4), "cudnn_compatible_lstm_cell", "forget_bias=0.0"),
        (torch.nn.LSTMCell(3, 4, bias=False), "lstm_cell", "order their gates differently"),
    ],
)
def test_other_equations_are_refused(cell, scope, message):
    with pytest.raises((ValueError, TypeError), match=message):
        load_cell(cell, variables_of(cell, lstm(scope)))


def test_a_public_word_segmenter(shared):
    folder = shared / "data" / "tf1" / "bigru-thai-segmenter"
    variables, cell = read_checkpoint(folder), cf.GRUCell(128, 128)
    load_cell(cell, variables, "bidirectional_rnn/fw")
    words, tokens = ["ประเทศ", "ไทย", "รวม", "เลือดเนื้อชาติ", "เชื้อ", "ไทย"], (folder / "vocab.json").read_bytes()
    ids = [json.loads(tokens).index(character) for character in "".join(words)]
    with torch.no_grad():
        outputs, _ = cf.bidirectional_dynamic_rnn(cell, cell, torch.tensor(variables["Variable"][ids])[None])
    starts = (torch.cat(outputs, -1)[0].numpy() @ variables["dense/kernel"] + variables["dense/bias"]).argmax(
        1
    )
    assert starts.tolist() == [int(i == 0) for word in words for i in range(len(word))]


def test_a_path_is_not_taken_for_variables():
    with pytest.raises(TypeError, match="Use read_checkpoint"):
        load_cell(cf.GRUCell(2, 3), "old/model.ckpt", "rnn")
