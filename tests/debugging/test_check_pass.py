"""A pass from outside is run and kept, and `check_pass` fails for each way in which one goes wrong."""

import pytest
import torch

import latentc
from latentc.passes.graph import Decline
from latentc.testing import check_pass

aten = torch.ops.aten


def retarget(new):
    def change_sines(graph, context):
        for node in graph.find_nodes(op="call_function", target=aten.sin.default):
            with graph.inserting_before(node):
                replacement = graph.call_function(new, node.args)
            replacement.meta = dict(node.meta)
            node.replace_all_uses_with(replacement)

    return change_sines


def decline(graph, context):
    with context.attempt("sine", graph.output_node()):
        raise Decline("it is Tuesday")


def crash(graph, context):
    raise KeyError("surprise")


def sine(x):
    return x.sin()


def test_a_pass_from_outside_runs_on_a_graph_with_no_attention(inductor_settings):
    passes = latentc.with_pass(retarget(aten.cos.default), before="match_attention")
    assert torch.compile(sine, backend="latentc", options={"passes": passes})(torch.zeros(1)) == 1


def test_its_place_must_exist():
    with pytest.raises(ValueError, match=r"unknown pass 'last'; valid ones: .*match_attention"):
        latentc.with_pass(crash, before="last")


@pytest.mark.parametrize("before", [None, "match_attention"])
def test_a_right_pass(before):
    assert check_pass(retarget(aten.tan.default), sine, torch.zeros(3), before=before).aten_ops == {"tan": 1}


@pytest.mark.parametrize(
    ("rewrite", "declines", "message"),
    [
        (retarget(aten.cos.default), None, "not close"),
        (decline, None, "changed nothing.*Tuesday"),
        (decline, "Monday", "no reason with 'Monday'"),
        (retarget(aten.tan.default), "Tuesday", "no reason with 'Tuesday'"),
        (crash, None, r'raise KeyError\("surprise"\)'),
    ],
)
def test_a_wrong_pass(rewrite, declines, message):
    with pytest.raises(AssertionError, match=message):
        check_pass(rewrite, sine, torch.zeros(3), declines=declines)
