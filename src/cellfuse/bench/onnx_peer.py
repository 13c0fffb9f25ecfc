"""ONNX Runtime: its bare LSTM, GRU or RNN operator where one fits the cell, else the exported Scan."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import optree
import torch

from ..onnx.cell import export_onnx
from ..onnx.graph import Graph
from ..onnx.operators import Operator, operator_for
from .workload import Contender, Workload


@torch.no_grad()
def _model(work: Workload) -> tuple[bytes, list[np.ndarray]]:
    """The serialised graph and its inputs."""
    steps, batch, _ = work.case.shape
    if operator := operator_for(work.cell):
        lengths = [] if work.lengths is None else [work.lengths.int().numpy()]
        return _bare(operator, work), [work.x.numpy(), *lengths]
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(work.cell, work.x, path := Path(folder, "cell.onnx"), time_major=True)
        content = path.read_bytes()
    full = torch.full((batch,), steps) if work.lengths is None else work.lengths
    return content, [t.numpy() for t in (work.x, full, *optree.tree_leaves(work.cell.zero_state(batch)))]


def _bare(operator: Operator, work: Workload) -> bytes:
    steps, batch, units = work.case.shape
    g = Graph()
    y = g(
        operator.op,
        g.input("inputs", torch.float32, work.x.shape),
        *operator.weights(),
        "" if work.lengths is None else g.input("lengths", torch.int32, [batch]),
        *([] if operator.peepholes is None else ["", "", operator.peepholes[None]]),
        hidden_size=units,
        **operator.attributes,
    )
    g.output("outputs", y, torch.float32, [steps, 1, batch, units])
    return g.finish({}).SerializeToString()


def session(work: Workload) -> Iterator[Contender]:
    content, inputs = _model(work)
    options, shrinking = onnxruntime.SessionOptions(), onnxruntime.RunOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    runtime = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    feed = {spec.name: value for spec, value in zip(runtime.get_inputs(), inputs, strict=True)}

    def call(run_options: Any = None) -> Any:
        return runtime.run(None, feed, run_options)

    yield Contender("ONNX Runtime", "peer", call, release=lambda: call(shrinking))
