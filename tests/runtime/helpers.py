"""Tiny models, and what a request gives when it runs alone without a cache."""

import functools

import pytest
import torch
import transformers

from latentc.driver.options import Options
from latentc.driver.rewrite import rewrite
from latentc.inspection.report import publish
from tests import families

EXPANDED = transformers.__version__.startswith("5.17.")
needs_latent = pytest.mark.skipif(EXPANDED, reason="transformers 5.17 caches sparse models' expanded keys")
quiet = pytest.mark.filterwarnings("ignore:transformers .* hands this model's cache expanded keys")


@functools.cache
def model_of(family, attention="sdpa", device="cpu", **changes):
    return families.build(family, "eager" if family == "hy_v4" else attention, device=device, **changes)


def tokens(count, seed):
    return torch.randint(16, families.VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def solo_logits(model, history):
    return model(torch.tensor([history], device=model.device), use_cache=False).logits[0]


def padded(rows, shape=None, device="cpu"):
    rows = list(rows)
    count, width = shape or (len(rows), max(map(len, rows)))
    rows += [[]] * (count - len(rows))
    return torch.tensor([row + [0] * (width - len(row)) for row in rows], device=device)


def assert_logits(got, want):
    torch.testing.assert_close(got, want, atol=1e-3, rtol=0)


def run_step(forward, model, cache, histories, new, shape=None):
    """Runs the `new` tokens of some requests, and compares each request's logits with its solo run."""
    step = cache.prepare({name: len(row) for name, row in new.items()}, shape=shape)
    logits = forward(padded(new.values(), shape, model.device), **step.inputs()).logits
    for row, (name, added) in enumerate(new.items()):
        histories[name] = histories.get(name, []) + added
        assert_logits(logits[row, : len(added)], solo_logits(model, histories[name])[-len(added) :])


def replay_step(replay, model, histories, new):
    logits = replay({name: len(row) for name, row in new.items()}, padded(new.values()))
    assert len(logits) == len(new)
    for row, (name, added) in zip(logits, new.items(), strict=True):
        histories[name] = histories.get(name, []) + added
        assert_logits(row[: len(added)], solo_logits(model, histories[name])[-len(added) :])


def snapshot(cache):
    return [buffer.clone() for buffer in cache.buffers()]


def assert_same_bytes(buffers, others):
    for buffer, other in zip(buffers, others, strict=True):
        assert torch.equal(buffer.view(torch.uint8), other.view(torch.uint8))


def without_inductor(module, inputs):
    """A backend that runs the passes, and then the graph as it is."""
    publish(rewrite(module, Options.parse()))
    return module.forward


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
