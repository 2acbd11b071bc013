"""peft's adapters on a stock model's up-projection, unmerged."""

import peft
import pytest
import torch

from latentc.testing import Rewritten
from tests import families
from tests.models.stepping import compare_steps

TARGET = dict(target_modules=["kv_b_proj"])
ADAPTERS = {
    "LoRA": peft.LoraConfig(**TARGET, r=4, lora_alpha=16, lora_dropout=0.1, lora_bias=True),
    "IA3": peft.IA3Config(**TARGET, feedforward_modules=[]),
}


def train_a_little(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.1 * torch.randn_like(parameter))


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize(
    ("adapter", "family", "op"),
    [(name, "minicpm3", "mla_attention") for name in ADAPTERS] + [("LoRA", "deepseek_v32", "sparse_attention")],
)
@pytest.mark.quick("LoRA-deepseek_v32")
def test_an_adapter_is_honoured_and_followed_as_it_changes(adapter, family, op):
    plain = families.build(family, num_hidden_layers=1)
    model = peft.inject_adapter_in_model(ADAPTERS[adapter], families.build(family, num_hidden_layers=1)).eval()
    compiled = Rewritten(model)
    for _ in range(2):
        train_a_little(model)
        compare_steps(model, compiled, "static", [20, 21], eager_until=20)
    assert [report.ops[op] for report in compiled.reports] == [1] and not compiled.declined
    with pytest.raises(AssertionError, match="not close"):
        compare_steps(model, plain, "static", [20, 21], eager_until=20)
