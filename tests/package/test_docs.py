"""The programs that pages of docs/ open with."""

import re
import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.parametrize("page", ["api.md", "capacity.md", "moe.md"])
def test_the_example_of_a_page_runs(page):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]
    assert "assert" in example
    subprocess.run([sys.executable, "-c", example], check=True, timeout=200)
