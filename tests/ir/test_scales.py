"""Where values are checked, an 8-bit cache whose scales are not fp32 scales is refused."""

import dataclasses

import pytest
import torch

from latentc.ir import formats
from tests.cases import Runner, attention_case, indexer_case

run = Runner("reference")
CASE = dict(lengths=(5, 20), fp8=True, left_pad=1, queries=2)
READERS = {
    "attention": lambda: attention_case(**CASE, oracle=False)[0],
    "sparse attention": lambda: attention_case(**CASE, oracle=False, selected=200)[0],
    "indexer": lambda: indexer_case(**CASE)[0],
}


def scale_bytes(op, key):
    """Of the second sequence's `key`."""
    _, scales = formats.values_and_scales(op.cache, op.cache_format, 32)
    return scales[op.block_table[1, key // 16], key % 16]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("exponent", [105, 120, 127, 128, 140])
def test_exponent_bytes_are_refused(reader, exponent):
    op = READERS[reader]()
    scale_bytes(op, 19).fill_(exponent)
    with pytest.raises(ValueError, match=f"impossible in {op.cache_format}.*'{op.cache_format}_ue8m0'"):
        run(op)


@pytest.mark.parametrize("reader", READERS)
def test_rows_that_nobody_sees_may_hold_any_scale(reader):
    op = READERS[reader]()
    op = dataclasses.replace(op, mask=(torch.arange(op.capacity) != 7).view(1, 1, 1, -1))
    want = run(op)
    for key in (0, 7, 20):
        scale_bytes(op, key).fill_(120)
    torch.testing.assert_close(run(op), want, atol=0, rtol=0)


@pytest.mark.parametrize("cache_format", [formats.FP8_ROW, formats.FP8_PAGE])
def test_no_quantisers_scale_is_refused(cache_format):
    sizes = torch.tensor([0, 1e-40, 1e-3, 1, 1e30, 3e38, torch.inf, torch.nan])
    _, written = formats.quantise(sizes[:, None].expand(-1, 4), cache_format)
    assert not formats.is_impossible_scale(written.view(torch.float32)).any()
    assert not formats.is_impossible_scale(sizes[:4] / formats.FP8_MAX).any()


@pytest.mark.parametrize(("reader", "width"), [("attention", 128), ("indexer", 32)])
def test_fp32_scales_are_refused_in_a_format_with_exponents(reader, width):
    op = attention_case(**CASE, latent=width, oracle=False)[0] if reader == "attention" else READERS[reader]()
    with pytest.raises(ValueError, match=f"If they are fp32, the format is '{op.cache_format}'"):
        run(dataclasses.replace(op, cache_format=f"{op.cache_format}_ue8m0"))
