"""The manual's examples run, its links lead somewhere, and its lists are complete."""

import dataclasses
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import latentc
from latentc.driver.options import Options
from latentc.ir import formats, op
from latentc.passes import PIPELINE
from tests import families

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"```python\n(.*?)```", read(page), re.DOTALL)


@pytest.fixture
def run(tmp_path, monkeypatch, inductor_settings):
    """Runs examples as a user's script would, with gradients on, and returns its names."""
    monkeypatch.chdir(tmp_path)

    def run(code, **names):
        (tmp_path / "script.py").write_text(code, encoding="utf-8")
        with torch.enable_grad(), torch._dynamo.config.patch(recompile_limit=8):
            return runpy.run_path("script.py", names)

    return run


@pytest.mark.parametrize(
    "page",
    ["debugging", "generate", "ir", "passes", pytest.param("quickstart", marks=[pytest.mark.models, pytest.mark.once])],
)
def test_examples(page, run):
    assert run("\n".join(examples(f"docs/{page}.md")))["latentc"] is latentc


def test_the_examples_for_contributors(run):
    with mock.patch.dict(formats.FORMATS):
        assert run("\n".join(examples("CONTRIBUTING.md")))["results"]


def test_the_readmes_example_on_a_small_model(run, monkeypatch):
    model = families.build("deepseek_v2", dtype=torch.bfloat16, num_hidden_layers=1)
    model.generation_config.max_time = 0
    monkeypatch.setattr(model, "cuda", lambda: model)
    monkeypatch.setattr(latentc, "from_pretrained", lambda name: model)
    tokenizer = mock.Mock(return_value=transformers.BatchEncoding({"input_ids": families.prompt()[0]}))
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: tokenizer)
    with latentc.record() as reports:
        run(*examples("README.md"))
    assert reports and all(report.ops["mla_attention"] == 1 for report in reports)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", read(page)):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in read("README.md")


def test_every_option_pass_and_op_is_described():
    assert [each for each in PIPELINE if f"`{each.__name__}`" not in read("docs/architecture.md")] == []
    assert [
        field.name for field in dataclasses.fields(Options) if f"`{field.name}`" not in read("docs/quickstart.md")
    ] == []
    ours = [kind.name for kind in op._CLASSES.values() if kind.__module__.startswith("latentc.")]
    assert [name for name in ours if f"`{name}`" not in read("docs/ir.md")] == []
