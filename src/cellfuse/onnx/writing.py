"""Checking a graph in ONNX Runtime, quantising it, and only then writing it."""

import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from ..files import atomic
from ..freezing import Module, inference_copy

TOLERANCE = 1e-5
_INT8_TOLERANCE = 0.1  # tells a broken graph from rounding; measure the real cost on your own data


class Case(NamedTuple):
    """Values for a graph's inputs, and those that the source model gives for its outputs, in order."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


def as_exported(module: Module) -> Module:
    """A copy in eval mode and in float32, the one type that all of ONNX Runtime's operators have."""
    return inference_copy(module).to("cpu").float()


def check_target(path: str | os.PathLike[str], overwrite: bool) -> Path:
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path / 'model.onnx'}.")
    if path.exists() and not path.is_file():  # the rename would put a file in its place
        raise OSError(f"{path} is a pipe or a device. Name an ordinary file.")
    if path.exists() and path.stat().st_size and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another name, or pass --overwrite (overwrite=True).")
    return path.resolve() if path.is_symlink() else path


def write(model: onnx.ModelProto, path: Path, cases: Sequence[Case], int8: bool, tolerance: float) -> float:
    """Returns the difference from `cases`: in the maximum norm, or for int8 in the Euclidean one."""
    content = model.SerializeToString()
    difference = _difference(content, cases, np.inf)
    if not difference <= tolerance:
        raise ArithmeticError(
            f"ONNX Runtime's results differ from the model's by {difference:.1e}, more than "
            f"{tolerance:.0e}, so nothing was written. Is the cell random in eval mode? "
            "If it only amplifies rounding, raise the tolerance."
        )
    if int8:
        content = _quantised(model)
        if not (difference := _difference(content, cases, 2)) <= max(_INT8_TOLERANCE, tolerance):
            raise ArithmeticError(
                f"In int8 the results differ from the model's by {difference:.0%}, so nothing was written. "
                "Export in float32, or raise the tolerance."
            )
    with atomic(path) as partial:
        partial.write_bytes(content)
    return difference


def _difference(content: bytes, cases: Sequence[Case], order: float) -> float:
    """Of the worst output, relative to that output's norm if it is above 1."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    try:
        onnx.checker.check_model(content)
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        names = [value.name for value in session.get_inputs()]
        results = [
            session.run(None, dict(zip(names, map(Tensor.numpy, case.inputs), strict=True))) for case in cases
        ]
    except Exception as error:  # the runtime's errors share no other base
        raise RuntimeError(f"ONNX Runtime cannot run the graph, so nothing was written: {error}") from error
    differences = [0.0]
    for case, result in zip(cases, results, strict=True):
        for want, got in zip((t.double().numpy() for t in case.outputs), result, strict=True):
            if want.shape != got.shape:
                return np.inf
            apart = want != got  # equal infinities agree
            parts = want[apart] - got[apart], want[np.isfinite(want)]
            gap, size = (float(np.linalg.norm(np.append(part, 0), order)) for part in parts)
            differences.append(gap / max(size, 1.0))
    return float(np.max(differences))


def _quantised(model: onnx.ModelProto) -> bytes:
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder, quiet():
        path = Path(folder) / "model.onnx"
        onnx.save(model, path)
        quantize_dynamic(
            path,
            path,
            ["MatMul", "LSTM", "Gather"],
            per_channel=True,
            reduce_range=True,  # or sums saturate on x86 processors without VNNI
            extra_options={"EnableSubgraph": True, "DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        return path.read_bytes()


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter and the quantiser report on their internals, such as which operators they skip."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
