"""Runs a model and its compiled twin side by side, each with its own cache."""

import torch
import transformers

from tests import families

CAPACITY = 48


def new_cache(kind, model):
    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=CAPACITY)
    return transformers.DynamicCache(config=model.config) if kind == "dynamic" else None


def cache_tensors(cache):
    held = [value for layer in cache.layers for value in vars(layer).values()]
    held = [item for value in held for item in (value.values() if isinstance(value, dict) else [value])]
    return [item for item in held if isinstance(item, torch.Tensor)]


def compare_steps(model, compiled, cache_kind, cuts, left_pad=0, eager_until=0, tolerance=1e-3):
    """Feeds a prompt in the pieces that end at `cuts`, and returns the compiled model's cache.

    Logits must equal eager's wherever there is no padding, and a static cache must stay where it is.
    """
    ids, mask = families.prompt(2, cuts[-1], left_pad, model.device)
    ours, eagers = new_cache(cache_kind, model), new_cache(cache_kind, model)
    for start, stop in zip([0, *cuts], cuts, strict=False):
        given = dict(input_ids=ids[:, start:stop].contiguous(), use_cache=ours is not None)
        if left_pad:
            width = CAPACITY if cache_kind == "static" else stop
            given["attention_mask"] = torch.nn.functional.pad(mask[:, :stop], (0, width - stop)).contiguous()
        before = cache_tensors(ours) if cache_kind == "static" and start else []
        pointers = [tensor.data_ptr() for tensor in before]
        got = (model if stop <= eager_until else compiled)(**given, **families.cache_argument(model, ours)).logits
        want = model(**given, **families.cache_argument(model, eagers)).logits
        real = mask[:, start:stop].bool()
        torch.testing.assert_close(got[real], want[real], atol=tolerance, rtol=0)
        assert not before or [tensor.data_ptr() for tensor in cache_tensors(ours)] == pointers
    return ours
