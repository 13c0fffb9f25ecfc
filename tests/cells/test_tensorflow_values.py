"""Outputs, states and gradients against values that TensorFlow 1.15 computed."""

import copy
import json
import os
from pathlib import Path

import numpy as np
import optree
import pytest
import torch

import cellfuse as cf

REFERENCE = Path(os.environ.get("CELLFUSE_SHARED", Path(__file__).parents[3] / "shared")) / "reference"
TOLERANCE = {"float64": 1e-12, "float32": 5e-6}  # of an array's largest value


def names(folder):
    index = REFERENCE / folder / "index.json"
    return list(json.loads(index.read_text())["cases"]) if index.exists() else ["absent"]


def open_case(shared, folder, name):
    case = json.loads((shared / "reference" / folder / "index.json").read_text())["cases"][name]
    with np.load(shared / "reference" / folder / case["file"]) as file:
        return case, {key: torch.from_numpy(array) for key, array in file.items()}


def assert_near(got, want, dtype="float64"):
    torch.testing.assert_close(got, want, rtol=0, atol=TOLERANCE[dtype] * want.abs().max().item())


def build(spec, width):
    args = dict(spec["args"])
    if "cells" in args:
        cells = []
        for inner in args["cells"]:
            cells.append(build(inner, cells[-1].output_size if cells else width))
        return cf.MultiRNNCell(cells)
    if "cell" in args:
        return getattr(cf, spec["class"])(build(args.pop("cell"), width), **args)
    if "activation" in args:
        args["activation"] = getattr(torch, args["activation"])
    return getattr(cf, spec["class"])(width, **args)


def cells_by_scope(case):
    spec, width = case["cell"], case["input_size"]
    if isinstance(spec, dict):
        return {"rnn": build(spec, width)}
    if case["driver"] == "bidirectional_dynamic_rnn":
        return {"bidirectional_rnn/fw": build(spec[0], width), "bidirectional_rnn/bw": build(spec[1], width)}
    cells = {}
    for depth, pair in enumerate(zip(*spec, strict=True)):
        fw, bw = (build(one, width) for one in pair)
        scope = f"stack_bidirectional_rnn/cell_{depth}/bidirectional_rnn"
        cells |= {f"{scope}/fw": fw, f"{scope}/bw": bw}
        width = fw.output_size + bw.output_size
    return cells


def tree(names, arrays):
    if isinstance(names, dict):
        return cf.LSTMStateTuple(arrays[names["c"]], arrays[names["h"]])
    return tuple(tree(name, arrays) for name in names) if isinstance(names, list) else arrays.get(names)


def run(case, cells, x, lengths, state, backend):
    args = {"sequence_length": lengths, "backend": backend, **case["driver_args"]}
    if case["driver"] == "dynamic_rnn":
        return cf.dynamic_rnn(*cells, x, initial_state=state, **args)
    if case["driver"] == "static_rnn":
        outputs, state = cf.static_rnn(*cells, list(x), initial_state=state, **args)
        return torch.stack(outputs), state
    fw, bw = state or (None, None)
    if case["driver"] == "bidirectional_dynamic_rnn":
        return cf.bidirectional_dynamic_rnn(*cells, x, initial_state_fw=fw, initial_state_bw=bw, **args)
    return cf.stack_bidirectional_dynamic_rnn(
        cells[::2], cells[1::2], x, initial_states_fw=fw, initial_states_bw=bw, **args
    )


@pytest.mark.parametrize("backend", ["reference", "compiled"])
@pytest.mark.parametrize("name", names("cells"))
def test_cell(shared, name, backend):
    case, arrays = open_case(shared, "cells", name)
    cells = cells_by_scope(case)
    for scope, cell in cells.items():
        cell.to(getattr(torch, case["dtype"]))
        cf.tf1.load_cell(cell, {name: arrays[f"var/{name}"].numpy() for name in case["variables"]}, scope)
    sources = {key: arrays[key].requires_grad_() for key in arrays if key.startswith(("inputs", "initial"))}

    given = (tree(case[key], arrays) for key in ("inputs", "sequence_length", "initial_state"))
    got = optree.tree_leaves(run(case, list(cells.values()), *given, backend))
    keys = optree.tree_leaves([case["outputs"], case["final_state"]])
    for key, value in zip(keys, got, strict=True):
        assert_near(value, arrays[key], case["dtype"])

    torch.autograd.backward(got, [arrays[f"cotangent/{key}"] for key in keys])
    for key, source in sources.items():
        assert_near(source.grad, arrays[f"grad/{key}"], case["dtype"])
    for scope, cell in cells.items():
        want = copy.deepcopy(cell)
        cf.tf1.load_cell(want, {name: arrays[f"grad/var/{name}"] for name in case["variables"]}, scope)
        for parameter, gradient in zip(cell.parameters(), want.parameters(), strict=True):
            assert_near(parameter.grad, gradient, case["dtype"])


@pytest.mark.parametrize("name", names("ops"))
def test_op(shared, name):
    case, arrays = open_case(shared, "ops", name)
    if case["op"] == "sequence_loss":
        logits = arrays["logits"].requires_grad_()
        loss = cf.sequence_loss(logits, arrays["targets"], arrays["weights"], **case["args"])
        loss.backward(arrays["cotangent/loss"])
        assert_near(loss, arrays["loss"])
        assert_near(logits.grad, arrays["grad/logits"])
        return
    tensors = [arrays[key] for key in sorted(arrays) if key.startswith("t_list")]
    if "indices" in arrays:
        tensors[0] = torch.sparse_coo_tensor(arrays["indices"][None], tensors[0], check_invariants=True)
    clipped, norm = cf.clip_by_global_norm(tensors, **case["args"])
    assert_near(norm, arrays["global_norm"])
    for index, t in enumerate(clipped):
        assert_near(t._values() if t.is_sparse else t, arrays[f"clipped/{index}"])
