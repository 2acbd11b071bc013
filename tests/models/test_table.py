"""The tables in docs/models.md list what the other tests run, and those cover all of transformers' MLA."""

import re
from pathlib import Path

import pytest
import transformers

from latentc.ir import MlaAttention, SparseAttention
from latentc.ir.torch_internals import example_of
from latentc.passes.analysis.lineage import origin
from latentc.testing import Rewritten
from tests import families
from tests.models.stepping import CAPACITY, compare_steps
from tests.runtime.helpers import EXPANDED

LEFT = {"kolibri1_1": {"indexer"}, "minimax_m3_vl": {"indexer"}}


def table(heading):
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    section = page.split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")][1:]
    return {name.strip("` "): (set(re.findall(r"`(\w+)`", ops)), third.strip()) for name, ops, third, *_ in rows}


@pytest.mark.parametrize(
    ("heading", "tested"), [("MLA in transformers", families.FAMILIES), ("Relatives", families.RELATIVES)]
)
def test_the_tables_give_each_familys_ops(heading, tested):
    assert {name: ops for name, (ops, _) in table(heading).items()} == {
        name: set(+family.ops) for name, family in tested.items()
    }


@pytest.mark.models
def test_no_family_of_transformers_is_missing():
    listed = {name for name, (_, oldest) in table("MLA in transformers").items() if oldest == "yes" or not EXPANDED}
    assert listed == {name for name in families.FAMILIES if name in transformers.CONFIG_MAPPING}
    sources = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    assert {path.parent.name for path in sources if b"kv_lora_rank" in path.read_bytes()} <= listed


@pytest.mark.parametrize("family", families.RELATIVES)
@pytest.mark.quick("kolibri")
def test_relatives(family):
    model, want = families.build(family), families.RELATIVES[family].ops
    compiled = Rewritten(model)
    compare_steps(model, compiled, "static", [38, 39], left_pad=3)
    assert [{op: report.ops[op] for op in want} for report in compiled.reports] == [dict(want)] * 2
    assert {declined.what for declined in compiled.declined} == LEFT.get(family, set())


@pytest.mark.slow
def test_deepseek_v4_on_a_cache_that_grows():
    model = families.build("deepseek_v4")
    compiled = Rewritten(model)
    compare_steps(model, compiled, "dynamic", [38, 39], eager_until=38)
    assert compiled.ops >= families.RELATIVES["deepseek_v4"].ops and not compiled.declined


@pytest.mark.slow
def test_a_step_of_deepseek_v4_reads_its_window_and_its_compressed_rows_where_they_lie():
    model = families.build("deepseek_v4")
    compiled = Rewritten(model)
    compare_steps(model, compiled, "static", [38, 39], eager_until=38)
    nodes = [call["latent_cache"] for kind in (MlaAttention, SparseAttention) for call in compiled.calls(kind)]
    caches = [example_of(node) for node in nodes]
    assert sorted(cache.shape[1] for cache in caches) == [6, 6, 6, CAPACITY // 8, CAPACITY // 2]
    assert all(cache.op == "placeholder" for cache in map(origin, nodes))
    assert not compiled.aten_ops["scatter"]
