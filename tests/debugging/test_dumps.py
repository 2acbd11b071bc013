"""The files of a dump, and its page."""

import os
import runpy
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch

from latentc.ir.verifier import VerificationError
from latentc.passes import PIPELINE
from latentc.testing import Rewritten
from tests.passes.programs import operands, sdpa
from tests.passes.test_cache_writes import arguments, index_copy, layer

MARKUP = """</pre></div><script>document.title = 'ran'</script><img src=x onerror="document.title = 'ran'"> &amp; é"""
TAGS = {"html", "head", "meta", "title", "style", "body", "nav", "main", "h1", "h2", "a", "small", "span", "pre", "div"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.ids, self.links, self.text = set(), [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.ids += [value for name, value in attrs if name == "id"]
        self.links |= {value for name, value in attrs if name in ("href", "src")}

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def page_path(tmp_path):
    """The page of a model that has markup in its file's name and in its source."""
    model = tmp_path / "<b>model.py"
    model.write_text(f"def forward(attend, q, *rest):\n    return attend(q * 2, *rest)  # {MARKUP}\n", "utf-8")
    Rewritten(runpy.run_path(str(model))["forward"], options={"dump_dir": tmp_path})(layer(index_copy), *arguments())
    return tmp_path / "graph_000" / "index.html"


@pytest.mark.parametrize("by", ["option", "environment"])
def test_dumps(by, tmp_path, monkeypatch, inductor_settings):
    if by == "environment":
        monkeypatch.setenv("LATENTC_DUMP", str(tmp_path))
    options = {"dump_dir": tmp_path} if by == "option" else None
    compiled = torch.compile(layer(index_copy), backend="latentc", options=options)
    compiled(*arguments())
    compiled(*(t.half() if t.is_floating_point() else t for t in arguments()))
    first, _ = sorted(tmp_path.iterdir())
    assert "scaled_dot_product_attention" in (first / "00_traced.txt").read_text()
    assert "+mla_attention" in next(first.glob("*_match_attention.diff")).read_text()
    lowered = next(first.glob("*_lowered.txt")).read_text()
    assert "slot_mapping=" in lowered and "f32[2, 3, 4, 24]" in lowered and "# programs.py:" in lowered
    assert "1 mla_attention" in (first / "report.txt").read_text()
    assert "@triton.jit" in next(first.glob("kernels/write_cache_*.py")).read_text()


def test_a_dump_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Exception, match="cannot write to dump_dir"):
        torch.compile(sdpa, backend="latentc", options={"dump_dir": tmp_path / "file"})(*operands())


def test_the_page_holds_the_passes_in_order_and_all_that_it_links_to(page_path):
    page = Page(page_path.read_text("utf-8"))
    assert len(set(page.ids)) == len(page.ids)
    assert page.links <= {f"#{name}" for name in page.ids}
    places = [page.text.index(f"{number:02}_{each.__name__}") for number, each in enumerate(PIPELINE, 1)]
    assert places == sorted(places)
    assert "#source-0-2" in page.links and "+mla_attention" in page.text
    kernels = list(page_path.parent.glob("kernels/*.py"))
    assert kernels and all(f"#kernel-{path.stem}" in page.links and path.read_text() in page.text for path in kernels)


@pytest.mark.parametrize("reader", ["parser", "chromium"])
def test_text_from_the_model_stays_text(reader, page_path, tmp_path):
    html = page_path.read_text("utf-8")
    if reader == "chromium":
        browser = shutil.which("chromium") or pytest.skip("needs Chromium")
        quiet = ["--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
        command = [browser, "--headless", "--disable-gpu", *quiet, f"--user-data-dir={tmp_path / 'profile'}"]
        command += ["--no-sandbox"] * (os.geteuid() == 0) + ["--dump-dom", page_path.as_uri()]
        html = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    page = Page(html)
    assert page.tags == TAGS | {"details", "summary"}
    assert MARKUP in page.text and "<b>model.py" in page.text
    assert "<title>latentc: graph_000</title>" in html


def test_a_dump_shows_why_a_pass_failed(tmp_path):
    def crash(graph, context):
        raise KeyError("surprise")

    def break_the_graph(graph, context):
        graph.output_node().append(graph.find_nodes(op="placeholder")[0])

    Rewritten(sdpa, passes=[crash], options={"dump_dir": tmp_path})(*operands())
    with pytest.raises(Exception, match=VerificationError.__name__):
        Rewritten(sdpa, passes=[break_the_graph], options={"dump_dir": tmp_path})(*operands())
    crashed, broken = (Page(path.read_text("utf-8")).text for path in sorted(tmp_path.glob("*/index.html")))
    assert 'raise KeyError("surprise")' in crashed
    assert "after break_the_graph" in broken and "01_break_the_graph" in broken
