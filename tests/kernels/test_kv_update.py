"""The cache write, plain and 8-bit, and the slots of contiguous caches."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from latentc.ir import CacheSlots, KvUpdate, MlaAttention, formats
from latentc.kernels.launchers import RecordingLauncher
from latentc.kernels.targets import TARGETS
from latentc.lowering import run_with
from tests.cases import NAN, pack_e4m3, pack_fp8_rows, to_fp8_pages

PROPERTY = settings(max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def write(runner, caches, rows, slots, cache_format=formats.PLAIN, checks=True):
    op = KvUpdate(
        latent_cache=caches[0], rope_cache=caches[1], latent=rows[0], rope=rows[1],
        slot_mapping=torch.as_tensor(slots), cache_format=cache_format,
    )  # fmt: skip
    runner(op, checks)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("latent", "rope"), [(32, 16), (96, 24), (512, 0), (0, 16)])
def test_rows_land_at_their_slots(runner, dtype, latent, rope):
    cache = torch.randn(5, 16, latent + rope).to(dtype)
    rows, slots = torch.randn(2, 7, latent + rope).to(dtype), torch.randperm(80)[:14].view(2, 7)
    want = cache.flatten(0, 1).index_put((slots,), rows).view_as(cache)
    write(runner, cache.split([latent, rope], -1), rows.split([latent, rope], -1), slots)
    assert torch.equal(cache, want)


def test_keys_and_values_per_head(runner):
    caches = [torch.zeros(2, 3, 10, width).transpose(1, 2) for width in (48, 24)]
    rows = [torch.randn(2, 4, 3, width) for width in (48, 24)]
    write(runner, caches, rows, torch.tensor([[2, 3, 4, 5], [12, 13, 14, 15]]))
    for cache, new in zip(caches, rows, strict=True):
        assert torch.equal(cache[:, 2:6], new)
        assert not cache[:, :2].any() and not cache[:, 6:].any()


@pytest.mark.parametrize(("slots", "checks"), [([5, -1, -1], True), ([5, 32, -7], False), ([5, 1 << 40, 47], False)])
def test_padding_and_stray_slots_write_nothing(runner, slots, checks):
    pools = [torch.ones(4, 16, width) for width in (32, 16)]
    rows = [torch.tensor([2.0, NAN, NAN])[:, None].repeat(1, width) for width in (32, 16)]
    write(runner, [pool[1:3] for pool in pools], rows, slots, checks=checks)
    for pool in pools:
        want = torch.ones_like(pool)
        want[1, 5] = 2
        assert torch.equal(pool, want)


@pytest.mark.parametrize("shift", [1, -1, 50])
@pytest.mark.parametrize("crossed", [False, True])
def test_rows_may_be_views_of_the_caches(runner, shift, crossed):
    caches = torch.randn(2, 1, 100, 16)
    want = (caches.flip(0) if crossed else caches).roll(shift, 2)
    rows = [cache[0] for cache in caches][:: -1 if crossed else 1]
    write(runner, list(caches), rows, (torch.arange(100) + shift) % 100)
    assert torch.equal(caches, want)


def test_rows_beside_the_cache_are_not_copied():
    before, cache, after = torch.zeros(3, 1, 4, 16)
    for rows, copies in ((before, 0), (after, 0), (cache, 1)):
        op = KvUpdate(latent_cache=cache, rope_cache=None, latent=rows[0], rope=None, slot_mapping=torch.arange(4))
        with torch.profiler.profile() as profile:
            run_with(op, RecordingLauncher(TARGETS[90]))
        assert [event.name for event in profile.events()].count("aten::clone") == copies


def test_zero_tokens(runner):
    cache = torch.ones(2, 16, 32)
    write(runner, (cache, None), (torch.zeros(0, 32), None), torch.zeros(0, dtype=torch.int64))
    assert (cache == 1).all()


def varied_rows(seed, width, dtype):
    generator = torch.Generator().manual_seed(seed)
    sizes = 10.0 ** torch.randint(-7, 4, (5, -(-width // 128)), generator=generator).repeat_interleave(128, 1)
    return (torch.randn(5, width, generator=generator) ** 3 * sizes[:, :width]).clamp(-6e4, 6e4).to(dtype)


_DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@PROPERTY
@given(seed=st.integers(0, 999), width=st.sampled_from([64, 160, 512]), dtype=_DTYPES)
def test_fp8_rows_equal_an_independent_packer(runner, seed, width, dtype):
    latent, rope = varied_rows(seed, width, dtype), varied_rows(seed + 1, 64, dtype)
    want, _ = pack_fp8_rows(latent, rope)
    cache = torch.zeros(2, 4, want.shape[-1], dtype=torch.uint8)
    write(runner, formats.split_fp8_rows(cache, width), (latent, rope), [6, 0, 3, 4, 1], formats.FP8_ROW)
    assert torch.equal(cache.flatten(0, 1)[[6, 0, 3, 4, 1]], want)
    assert width != 512 or cache.shape[-1] == 656


@PROPERTY
@given(seed=st.integers(0, 999), width=st.sampled_from([32, 128]), dtype=_DTYPES)
def test_fp8_pages_equal_an_independent_packer(runner, seed, width, dtype):
    keys = varied_rows(seed, width, dtype)
    codes, scales, _ = pack_e4m3(keys, width, 1e-4 / 448)
    want = torch.zeros(2, 64, width + 4, dtype=torch.uint8)
    want.flatten(0, 1)[[63, 64, 65, 0, 127]] = torch.cat([codes, scales.view(torch.uint8)], -1)
    pool = torch.zeros(2, *want.shape, dtype=torch.uint8)
    write(runner, (pool[1], None), (keys, None), [63, 64, 65, 0, 127], formats.FP8_PAGE)
    assert torch.equal(pool[1], to_fp8_pages(want))
    assert not pool[0].any()


def test_scales_round_up_to_powers_of_two(runner):
    latent = torch.tensor([0, 1e-3, 100, 1e4]).repeat_interleave(128)[None] * torch.linspace(1, -1, 128).repeat(4)
    latent[0, 257:260] = torch.tensor([63.9, 31.99, 2.0**-8 * 0.99])  # these round up to a power of two
    cache = torch.zeros(1, 1, 656, dtype=torch.uint8)
    write(runner, formats.split_fp8_rows(cache, 512), (latent, torch.ones(1, 64)), [0], formats.FP8_ROW)
    assert torch.equal(cache[0], pack_fp8_rows(latent, torch.ones(1, 64))[0])
    assert cache[0, 0, 512:528].view(torch.float32).tolist() == [2.0**-13, 2.0**-13, 0.25, 32.0]
    assert cache[0, 0, :512].view(formats.FP8).float().isfinite().all()


@pytest.mark.parametrize("fp8", [False, True])
def test_a_stored_value_is_scaled_once(runner, fp8):
    if fp8:
        fields = torch.full((32,), 12.0).to(formats.FP8), torch.tensor([0.25])
        cache = torch.cat([field.view(torch.uint8) for field in fields]).view(1, 1, 36)
    else:
        cache = torch.full((1, 1, 32), 3.0, dtype=torch.bfloat16)
    op = MlaAttention(
        q=torch.randn(1, 1, 4, 32).bfloat16(), q_rope=None, latent_cache=cache, rope_cache=None, scale=0.25,
        cache_format=formats.FP8_ROW if fp8 else formats.PLAIN,
    )  # fmt: skip
    assert (runner(op)[0] == 3).all()


def test_slots_of_several_layers(runner):
    offsets = [torch.tensor(offset, device=runner.device) for offset in (0, 7)]
    slots = runner(CacheSlots(positions=torch.arange(3).expand(2, 3), offsets=offsets, capacity=10))
    assert slots.tolist() == [[[0, 1, 2], [10, 11, 12]], [[7, 8, 9], [17, 18, 19]]]


def test_negative_positions_wrap_on_request(runner):
    slots = runner(CacheSlots(positions=torch.tensor([[-1], [2]]), offsets=[], capacity=10, wrap=True))
    assert slots.tolist() == [[[9], [12]]]


def test_a_position_past_the_end_is_an_error():
    with pytest.raises(ValueError, match="position 10 is out of bounds for a cache of 10 tokens"):
        torch.ops.latentc.cache_slots(torch.arange(3).expand(2, 3), [torch.tensor(8)], 10)
