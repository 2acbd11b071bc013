"""A stock model beside an optimised copy of it."""

import copy

import pytest
import torch

import latentc
from latentc.integrations.hf import CACHE_KEYWORD
from tests import families

DENSE, SPARSE = "deepseek_v3", "deepseek_v32"
ONE_KIND = dict(first_k_dense_replace=2)
nothing_declined = [
    pytest.mark.filterwarnings("error::latentc.DeclinedWarning"),
    pytest.mark.filterwarnings("ignore:.*hands this model's cache"),
]


def prompts(*lengths, seed=1, device="cpu"):
    """Padded on the left."""
    ids, _ = families.prompt(len(lengths), max(lengths), seed=seed)
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


class Pair:
    def __init__(self, stock):
        self.stock, self.fast = stock, latentc.optimize(copy.deepcopy(stock))

    @classmethod
    def of(cls, family, **settings):
        return cls(families.build(family, **settings))

    def generate(self, inputs, caches=(None, None), **options):
        """Both results, once their tokens and logits are known to agree."""
        results = []
        for model, cache in zip((self.stock, self.fast), caches, strict=True):
            torch.manual_seed(0)
            own = {} if cache is None else {CACHE_KEYWORD: cache}
            settings = dict(max_new_tokens=4, return_dict_in_generate=True, output_logits=True) | options
            results.append(model.generate(**inputs, **settings, **own))
        want, got = results
        assert got.sequences.tolist() == want.sequences.tolist()
        torch.testing.assert_close(got.logits, want.logits, atol=2e-4, rtol=1e-4)
        return results
