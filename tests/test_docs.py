import re
import shutil

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize("page", ["data", "configuration", "comparing", "forecasting", "verification"])
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/fixtures/format-1", "runs/own_region-my_region")
    shutil.copy("runs/own_region-my_region/inputs.nc", "today.nc")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
