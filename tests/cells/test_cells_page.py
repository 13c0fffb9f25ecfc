import re
from pathlib import Path

import cellfuse as cf

PAGE = (Path(__file__).parents[2] / "docs" / "cells.md").read_text("utf-8")


def test_the_examples_run():
    results = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, results)
    assert results["lstm_state"].c.shape == (8, 64) and results["outputs"].shape == (20, 8, 128)


def test_every_cell_is_listed():
    cells = [name for name in cf.__all__ if name.endswith(("Cell", "Wrapper")) and name != "RNNCell"]
    assert [name for name in cells if f"| `{name}" not in PAGE] == []
