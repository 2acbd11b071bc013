"""What a report and a dump tell of the passes."""

import pytest
import torch
import torch.nn.functional as F

import latentc
from latentc.ir.source import source_of
from latentc.passes import PIPELINE, STAGES, assemble_cat
from latentc.passes.fusion import merge_projections
from latentc.passes.graph import op_name
from latentc.testing import Rewritten, check_pass
from tests.passes.test_cache_writes import arguments, index_copy, layer

RELEASED = """assemble_cat functionalise_locals pair_einsums assemble_softmax real_rotation functionalise_reductions
match_moe share_operands match_sparse_attention match_attention match_indexer split_cache_writes mask_bounds
localise_attention fold_gathers split_pool_writes separate_addresses fold_searches protect_searchsorted share_metadata
merge_cache_writes batch_slots drop_ranking fuse_cache_writes join_reshapes merge_projections sort_routes
store_operands batch_counters"""


def uncounted(graph, context):
    pass


def test_each_pass_is_reported_with_its_matches_its_time_and_its_reason(tmp_path):
    passes = latentc.with_pass(uncounted, before="mask_bounds")
    rewritten = Rewritten(layer(index_copy), passes, options={"dump_dir": tmp_path, "disable": ["sort_routes"]})
    rewritten(*arguments())
    (report,) = rewritten.reports
    assert [run.name for run in report.passes] == [each.__name__ for each in passes if each.__name__ != "sort_routes"]
    matches = {run.name: run.matches for run in report.passes}
    wanted = dict(match_attention=1, split_cache_writes=2, merge_cache_writes=1, match_moe=0, uncounted=None)
    assert matches.items() >= wanted.items() and list(matches.values()).count(None) == 1
    assert all(run.seconds > 0 for run in report.passes)

    text = (tmp_path / "graph_000" / "report.txt").read_text()
    assert report.pipeline() in text
    assert [line.split(":")[0] for line in text.splitlines() if ": afterwards" in line] == [s.name for s in STAGES]
    assert sum(why in text for stage in STAGES for why in stage.passes.values()) == len(PIPELINE) - 1


def test_the_released_pass_names_still_work():
    rewritten = Rewritten(layer(index_copy), options={"disable": RELEASED.split()})
    rewritten(*arguments())
    assert not rewritten.ops
    for name in RELEASED.split():
        passes = latentc.with_pass(uncounted, before=name)
        assert passes[passes.index(uncounted) + 1].__name__ == name


def test_a_fusion_says_why_it_declined_and_does_not_warn():
    operands = (torch.randn(shape, dtype=torch.bfloat16) for shape in [(2, 16), (8, 16), (8,)])
    rewritten = check_pass(merge_projections, lambda *args: F.linear(*args), *operands, declines="has a bias")
    assert not rewritten.declined and "not fused, 1 x projection at" in str(rewritten.reports[0])


@pytest.mark.parametrize("passes", [[assemble_cat], PIPELINE], ids=["alone", "among the others"])
def test_a_cat_keeps_the_line_of_the_write_that_it_replaces(passes):
    def fill(a, b):
        both = a.new_empty(5)
        both[:2] = a
        both[2:] = b
        return both.sin()

    rewritten = Rewritten(fill, [*passes, uncounted])
    rewritten(torch.randn(2), torch.randn(3))
    (cat,) = (node for node in rewritten.graphs[0].nodes if op_name(node) == "cat")
    assert source_of(cat).code == "both[2:] = b"
