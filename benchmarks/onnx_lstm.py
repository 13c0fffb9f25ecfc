"""A frozen LSTM and ONNX Runtime's LSTM operator on the same weights, each from a given state."""

import logging
import tempfile
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic

import cellfuse as cf
from cellfuse.onnx.graph import Graph
from cellfuse.onnx.operators import operator_for

MOST_ERROR = 1.2  # of int8, as a multiple of the peer's


@torch.no_grad()
def session(cell, steps, batch, units, precision):
    """It returns the outputs and the last `c`. The last `h` is among the outputs."""
    g, operator = Graph(), operator_for(cell)
    x = g.input("x", torch.float32, [steps, batch, units])
    state = [g.input(name, torch.float32, [1, batch, units]) for name in "hc"]
    y = g(operator.op, x, *operator.weights(), "", *state, hidden_size=units, **operator.attributes)
    g.output("y", y, torch.float32, [steps, 1, batch, units])
    model = g.finish({})
    next(node for node in model.graph.node if node.op_type == "LSTM").output.extend(["", "last_c"])
    model.graph.output.append(
        onnx.helper.make_tensor_value_info("last_c", onnx.TensorProto.FLOAT, [1, batch, units])
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "lstm.onnx"))
        if precision == "int8":
            logging.disable(logging.WARNING)
            quantize_dynamic(path, path, weight_type=QuantType.QInt8)
        return onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])


def contenders(steps, batch, units, precision):
    """A description of the shape, our call and the peer's. A single step is `frozen(x, state)`."""
    cell, x = cf.LSTMCell(units, units), torch.randn(steps, batch, units)
    with torch.no_grad():
        state = cf.dynamic_rnn(cell, torch.randn(batch, 3, units), backend="reference")[1]
        want = cf.dynamic_rnn(cell, x, None, state, time_major=True, backend="reference")[0]
    frozen, runtime, first = cf.freeze(cell, precision), session(cell, steps, batch, units, precision), x[0]
    feed = {"x": x.numpy(), "h": state.h[None].numpy(), "c": state.c[None].numpy()}

    def ours():
        return frozen(first, state) if steps == 1 else cf.dynamic_rnn(frozen, x, None, state, time_major=True)

    def peer():
        return runtime.run(None, feed)

    mine, theirs = ((y - want).norm() / want.norm() for y in (ours()[0], torch.from_numpy(peer()[0][:, 0])))
    assert mine < (MOST_ERROR * theirs if precision == "int8" else 1e-5), (
        f"errors {mine:.1e} and {theirs:.1e}"
    )
    errors = f"; {mine / theirs:.2f} of its error" if precision == "int8" else ""
    return f"{steps}, {batch}, {units}{errors}", ours, peer
