import re
from pathlib import Path

import pytest

GUIDES = Path(__file__).parents[1] / "docs/guides"


@pytest.mark.filterwarnings("error:.*(plain loop|unrolled)")
@pytest.mark.parametrize(
    ("page", "printed"), [("deploying.md", "rnn: the step is compiled"), ("recipes.md", "")]
)
def test_examples_run_compiled(tmp_path, monkeypatch, capsys, page, printed):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (GUIDES / page).read_text("utf-8"), re.DOTALL)
    exec("".join(blocks), {"__name__": "page"})
    assert blocks and printed in capsys.readouterr().out
