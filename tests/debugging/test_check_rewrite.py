"""`check_rewrite` does not pass a test in which the passes crashed, never ran or changed an effect."""

import pytest
import torch

from latentc.testing import check_rewrite


def crash(graph, context):
    raise KeyError("surprise")


def drop_clones(graph, context):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
        node.replace_all_uses_with(node.args[0])


def test_a_pass_that_crashes_fails_the_test():
    with pytest.raises(AssertionError, match=r"surprise'\nlatentc crashed in the pass crash"):
        check_rewrite(lambda x: x.sin(), torch.ones(3), passes=[crash])


def test_a_function_with_no_graph_fails():
    with pytest.raises(AssertionError, match="never ran"):
        check_rewrite(lambda x: x, torch.ones(3))


def test_dynamos_limit_on_recompiling_does_not_skip_the_passes():
    with torch._dynamo.config.patch(recompile_limit=1):
        assert all(check_rewrite(lambda x: x.sin(), torch.ones(size)).reports for size in (2, 3))


def test_a_result_that_becomes_an_alias_fails():
    with pytest.raises(AssertionError, match=r"memories \[0, 0\], but in eager mode in \[0, 1\]"):
        check_rewrite(lambda x: x.clone(), torch.ones(3), passes=[drop_clones])


def test_arguments_keep_their_shared_memory_and_stay_untouched():
    def read_then_write(views):
        old = views[0].clone()
        views[1].zero_()
        return old + 1

    whole = torch.ones(4)
    with pytest.raises(AssertionError, match="not close"):
        check_rewrite(read_then_write, [whole[:3], whole[1:]], passes=[drop_clones])
    assert whole.all()


def test_both_calls_draw_the_same_numbers():
    assert check_rewrite(lambda x: torch.rand_like(x).softmax(0), torch.ones(3)).reports
