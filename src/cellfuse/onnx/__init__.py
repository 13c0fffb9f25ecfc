"""Cells as ONNX graphs."""

import os
from importlib.util import find_spec

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports each use to its makers

if _missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
    raise ImportError(f"Export needs {', '.join(_missing)}. Install them: pip install {' '.join(_missing)}")
