"""Under transformers' parallel plans, a rank holds its share of the codes and scales."""

import tempfile
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor

import latentc
from latentc.ir import Moe
from latentc.testing import Rewritten
from tests import families
from tests.checkpoints.published import publish, relative_error, tensor_bytes
from tests.parallel.models import ONE_ROUTED_LAYER, plan_arguments
from tests.parallel.world import on_ranks

pytestmark = [pytest.mark.models, pytest.mark.once]


def local_bytes(model, plan):
    layer = model.model.layers[0]
    tensors = (layer.mlp.experts if plan == "expert" else layer.mlp.shared_experts).state_dict().values()
    return tensor_bytes(tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors)


# An expert is 128 wide, so the tensor plan cuts FP8's blocks in two.
@pytest.mark.parametrize(
    ("plan", "scheme"),
    [("tensor", "block FP8"), ("expert", "block FP8"), pytest.param("tensor", "NVFP4", marks=pytest.mark.slow)],
)
@on_ranks(2)
@pytest.mark.slow
def test_a_rank_loads_its_share(mesh, plan, scheme):
    with tempfile.TemporaryDirectory() as folder:
        publish(Path(folder), scheme, **ONE_ROUTED_LAYER)
        whole = latentc.from_pretrained(folder, dtype=torch.float32)
        model = latentc.from_pretrained(folder, dtype=torch.float32, **plan_arguments(mesh, plan))
    assert local_bytes(model, plan) < 0.51 * local_bytes(whole, plan)
    compiled, (ids, _) = Rewritten(model), families.prompt()
    want = whole(ids, use_cache=False).logits
    for forward in (model, compiled):
        assert relative_error(forward(ids, use_cache=False).logits, want) < 1e-4
    assert len(compiled.graphs) == 1 and not compiled.declined and not compiled.ops["dequantise"]
    assert compiled.ops["mla_attention"] == 1 and compiled.calls(Moe)[0]["group"]
