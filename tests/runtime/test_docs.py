"""The examples in the manual run, and what they assert holds."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["ops.md", pytest.param("serving.md", marks=pytest.mark.models)])
def test_examples(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert len(examples) >= 3
    exec(compile("\n".join(examples), page, "exec"), {})
