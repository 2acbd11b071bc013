"""The formats with exponents or 4-bit values, and plain e4m3: written bit for bit, and read as their values."""

import dataclasses

import pytest
import torch

from latentc.ir import KvUpdate, formats
from latentc.ir.encoding import DecodePages
from tests import cases

WIDTHS = {formats.FP8_PAGE_V4: 512, formats.FP8_ROW_UE8M0: 512, formats.FP8_PAGE_UE8M0: 128, formats.FP4_ROW: 512}
exactly = cases.Runner("reference")


def in_float64(op, **caches):
    floats = {name: each.double() for name, each in (op.tensors() | caches).items() if each.is_floating_point()}
    return dataclasses.replace(op, **floats)


def uneven(*shape):
    """Each 32 values have a size of their own."""
    sizes = 2.0 ** torch.randint(-6, 2, (*shape[:-1], -(-shape[-1] // 32)))
    return (torch.randn(shape) * sizes.repeat_interleave(32, -1)[..., : shape[-1]]).bfloat16()


@pytest.mark.parametrize(
    ("cache_format", "width"),
    [*WIDTHS.items(), (formats.FP8_PAGE_V4, 100), (formats.FP8_ROW_UE8M0, 72), (formats.FP4_ROW, 192)],
)
def test_a_write_gives_an_independent_packers_bytes_and_touches_no_other_row(runner, cache_format, width):
    before, rows, slots = uneven(3, 5, width), uneven(7, width), torch.tensor([14, 0, -1, 6, 5, 9, 2])
    rows[1], rows[3, -1] = 0, 1e4
    after = before.clone()
    after.flatten(0, 1)[slots[slots >= 0]] = rows[slots >= 0]
    cache, want = (cases.pack_as(each, cache_format)[0] for each in (before, after))
    given = dict(latent_cache=cache, rope_cache=None, latent=rows, rope=None, slot_mapping=slots)
    runner(KvUpdate(**given, cache_format=cache_format))
    assert torch.equal(cache, want)


def four_bit_write(rows, row_bytes):
    cache, slots = torch.zeros(1, len(rows), row_bytes, dtype=torch.uint8), torch.arange(len(rows))
    return KvUpdate(
        latent_cache=cache, rope_cache=None, latent=rows, rope=None, slot_mapping=slots, cache_format=formats.FP4_ROW
    )


def test_a_4_bit_write_rounds_ties_to_even_at_every_scale_and_keeps_nan_in_its_group(runner):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    group = torch.cat([torch.cat([each, -each]) for each in (ties, ties * 1.001, ties * 0.999, 0 * ties)])
    # All of e4m3's positive numbers, the ties between them, and scales beyond both ends.
    scales = torch.arange(1, 127).byte().view(formats.FP8).float()
    rows = torch.cat([scales, (scales[1:] + scales[:-1]) / 2, torch.tensor([1e-4, 1e3, 1e30])])[:, None] * group
    want, values = cases.pack_fp4_rows(rows)
    rows[0, 3], rows[1, 3] = torch.nan, -torch.inf
    want[:2, :8], want[:2, 32], values[:2, :16] = 0, 0x7F, torch.nan
    runner(write := four_bit_write(rows, 36))
    assert torch.equal(write.latent_cache[0], want)
    decoded = DecodePages.overload(write.latent_cache, 64, formats.FP4_ROW)[0]
    torch.testing.assert_close(decoded.double(), values, atol=0, rtol=0, equal_nan=True)


def test_4_bit_rows_of_an_odd_width_or_with_negative_scales_are_refused():
    with pytest.raises(ValueError, match="multiple of 64"):
        exactly(four_bit_write(torch.zeros(1, 32), 18))
    op, _ = cases.attention_case((5,), latent=64, rope=0, oracle=False)
    cache, _ = cases.pack_fp4_rows(uneven(*op.cache.shape))
    cache[..., -1] |= 0x80
    with pytest.raises(ValueError, match="impossible in fp4_row"):
        exactly(dataclasses.replace(op, latent_cache=cache, cache_format=formats.FP4_ROW))


def test_a_write_to_e4m3_rounds_to_nearest_and_saturates(runner):
    rows = torch.randn(4, 48) * 30
    rows[0, [0, 1, 2, 40, 41]] = torch.tensor([1e3, -torch.inf, torch.nan, -470, torch.inf])
    cache = torch.zeros(1, 5, 48).to(formats.FP8)
    (latents, ropes), (latent, rope) = cache.split([32, 16], -1), rows.split([32, 16], -1)
    runner(KvUpdate(latent_cache=latents, rope_cache=ropes, latent=latent, rope=rope, slot_mapping=torch.arange(4)))
    want = torch.cat([rows.clamp(-448, 448).to(formats.FP8).float(), torch.zeros(1, 48)])
    torch.testing.assert_close(cache[0].float(), want, atol=0, rtol=0, equal_nan=True)


WAYS = {
    "decode": {},
    "contiguous": dict(page_size=None),
    "selected": dict(selected=24, queries=2),
    "expanded": dict(projected=(16, 16), form="expanded", queries=3),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("cache_format", [formats.PLAIN, formats.FP8_PAGE_V4, formats.FP8_ROW_UE8M0, formats.FP4_ROW])
def test_attention_reads_the_decoded_values(runner, cache_format, way):
    rope = 16 * (cache_format == formats.PLAIN)
    op, _ = cases.attention_case((37, 5), latent=192, rope=rope, dtype=torch.bfloat16, oracle=False, **WAYS[way])
    if cache_format == formats.PLAIN:
        stored = decoded = {name: getattr(op, name).to(formats.FP8) for name in ("latent_cache", "rope_cache")}
    else:
        cache, values = cases.pack_as(uneven(*op.cache.shape), cache_format)
        for field in formats.values_and_scales(cache, cache_format, 192):
            field[op.cache[..., 0].isnan()] = 255
        stored, decoded = dict(latent_cache=cache, cache_format=cache_format), dict(latent_cache=values)
    cases.assert_attends(runner, dataclasses.replace(op, **stored), exactly(in_float64(op, **decoded)))


def test_the_indexer_reads_a_page_with_exponents(runner):
    op, _ = cases.indexer_case(dtype=torch.bfloat16)
    cache, values = cases.pack_with_exponents(uneven(*op.cache.shape), formats.FP8_PAGE_UE8M0)
    want = exactly(in_float64(op, key_cache=values))
    scores, indices = runner(dataclasses.replace(op, key_cache=cache, cache_format=formats.FP8_PAGE_UE8M0))
    assert torch.equal(indices, want[1])
    torch.testing.assert_close(scores.double(), want[0], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "way", [{}, dict(mask="additive"), dict(projected=(16, 16), form="expanded"), dict(softcap=2.0)]
)
def test_the_largest_score_beside_the_log_sum_exp(runner, way):
    op, want = cases.attention_case((300, 0, 40), queries=2, selected=200, **way)
    out, both = runner(dataclasses.replace(op, with_maximum=True))
    cases.assert_attention((out, both[..., 0]), want, torch.float32)
    # With one key at a time, the log-sum-exp is that key's score.
    alone = [exactly(dataclasses.replace(op, indices=index))[1] for index in op.indices.split(1, -1)]
    torch.testing.assert_close(both[..., 1], torch.stack(alone).amax(0), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("selected", [40, 700])
def test_an_unrounded_output_is_nearer_than_any_rounded_one(runner, selected):
    # Equal scores leave the probabilities exact.
    op, (want, _) = cases.attention_case((900, 0), selected=selected, dtype=torch.bfloat16, scale=0.0)
    out, _ = runner(dataclasses.replace(op, unrounded=True))
    assert out.dtype == torch.float32 and not out[1].any()
    assert 4 * (out - want).norm() < (want.bfloat16() - want).norm()
    projected, _ = cases.attention_case(selected=8, projected=(16, 16))
    with pytest.raises(ValueError, match="unrounded output takes no key_weight"):
        runner(dataclasses.replace(projected, unrounded=True))
