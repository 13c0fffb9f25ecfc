"""Cells as ONNX graphs."""

from importlib.util import find_spec

if _missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
    raise ImportError(f"Export needs {', '.join(_missing)}. Install them: pip install {' '.join(_missing)}")
