"""Ways in which such kernels are known to break, each with the right value.

In a ramp the query is 0 and token p's latent is all p, so the output is the mean of the visible positions.
"""

import dataclasses

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from latentc.ir import IndexerTopk, KvUpdate, MlaAttention
from latentc.kernels import triton_internals
from latentc.kernels.launchers import RecordingLauncher
from latentc.kernels.targets import TARGETS
from latentc.lowering import cost, operands, run_with
from tests.cases import assert_attention, attention_case, block_table, indexer_case, poisoned_cache

BF16 = torch.bfloat16


def ramp(lengths, capacity=32):
    table, rows = (
        block_table(len(lengths), capacity, 16),
        torch.arange(capacity).float()[:, None].expand(len(lengths), -1, 48),
    )
    q, cache = torch.zeros(len(lengths), 1, 4, 48), poisoned_cache(rows, lengths, capacity, table, 16)
    return MlaAttention(
        q=q[..., :32], q_rope=q[..., 32:], latent_cache=cache[..., :32], rope_cache=cache[..., 32:], scale=1.0,
        block_table=table, key_end=torch.tensor(lengths)[:, None],
    )  # fmt: skip


@pytest.fixture
def dirty_scratch():
    """Makes every new tensor start as NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def test_junk_after_the_last_token(runner):
    op = ramp([19])
    out, _ = runner(op)
    torch.testing.assert_close(out, torch.full_like(out, 9.0))
    zeroed = dataclasses.replace(op, latent_cache=op.latent_cache.nan_to_num(), rope_cache=op.rope_cache.nan_to_num())
    assert torch.equal(out, runner(zeroed)[0])


@pytest.mark.parametrize("capacity", [32, 1024])
def test_padded_rows_give_zeros(runner, capacity, dirty_scratch):
    out, lse = runner(ramp([5, 0, 0, 1], capacity))
    torch.testing.assert_close(out, torch.tensor([2.0, 0, 0, 0]).view(4, 1, 1, 1).expand_as(out))
    assert lse[:, 0, 0].tolist() == pytest.approx([torch.tensor(5.0).log().item(), -torch.inf, -torch.inf, 0])


def test_one_token_over_many_splits(runner, dirty_scratch):
    op, want = attention_case(lengths=(1, 900))
    result = runner(op)
    assert_attention(result, want, torch.float32)
    torch.testing.assert_close(result[0][0, 0], op.latent_cache[op.block_table[0, 0], 0].expand(4, -1))


def test_a_prefill_batch_with_an_empty_prefix(runner, dirty_scratch):
    op, want = attention_case(lengths=(16, 56), queries=16, projected=(32, 24), form="expanded")
    assert_attention(runner(op), want, torch.float32)


def test_zero_queries(runner):
    op = ramp([5])
    out, lse = runner(operands.restrict(op, slice(None), slice(0, 0)))
    assert (out.shape, lse.shape) == ((1, 0, 4, 32), (1, 0, 4))


def with_stride(tensor, dim, stride):
    """A copy with a huge stride. Memory that is never touched costs nothing."""
    strides = list(tensor.contiguous().stride())
    strides[dim] = stride
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)


def test_offsets_beyond_32_bits(runner):
    op, want = attention_case(lengths=(20, 9, 33), queries=3, dtype=BF16, page_size=None, rope=0)
    assert_attention(runner(dataclasses.replace(op, q=with_stride(op.q, 1, 1 << 30))), want, BF16)
    far = dataclasses.replace(op, latent_cache=with_stride(op.latent_cache, 0, 1 << 30))
    assert_attention(runner(far), want, BF16)
    rows = torch.ones(1, 32, dtype=BF16)
    runner(
        KvUpdate(
            latent_cache=far.cache,
            rope_cache=None,
            latent=rows,
            rope=None,
            slot_mapping=torch.tensor([73], dtype=torch.int32),
        )
    )
    assert (far.cache[2, 1] == 1).all()


def test_indexer_offsets_beyond_32_bits(runner):
    op, _ = indexer_case(queries=3, dtype=BF16, page_size=None)
    far = dataclasses.replace(op, q=with_stride(op.q, 1, 1 << 30))
    assert torch.equal(runner(far)[1], runner(op)[1])


def launches(op, **sizes):
    """What an H200 would launch for `op` at other sizes."""
    shapes = {name: sizes.get(name, tensor.shape) for name, tensor in op.tensors().items()}
    tensors = {name: torch.empty(shape, dtype=getattr(op, name).dtype, device="meta") for name, shape in shapes.items()}
    recorder = RecordingLauncher(TARGETS[90])
    run_with(dataclasses.replace(op, **tensors), recorder)
    return recorder.launches


def attention_sizes(batch, queries, pages=64):
    rows = {"q": (4, 32), "q_rope": (4, 16), "key_end": (), "indices": (64,), "weights": (4,)}
    return {name: (batch, queries, *row) for name, row in rows.items()} | {"block_table": (batch, pages)}


def readers():
    cases = [
        {},
        dict(selected=9),
        dict(projected=(32, 24), form="expanded"),
        dict(selected=9, projected=(32, 24), form="expanded"),
    ]
    return [
        *(attention_case(**case, dtype=BF16, oracle=False)[0] for case in cases),
        indexer_case(heads=4, dtype=BF16)[0],
    ]


@pytest.mark.parametrize(("batch", "queries"), [(65_536, 1), (1, 65_536)])
def test_only_the_first_grid_axis_grows_with_the_tokens(batch, queries):
    write = KvUpdate(
        latent_cache=torch.empty(9, 16, 32),
        rope_cache=None,
        latent=torch.empty(0),
        rope=None,
        slot_mapping=torch.empty(0).long(),
    )
    seen = launches(write, latent=(batch, queries, 32), slot_mapping=(batch, queries))
    seen += [launch for op in readers() for launch in launches(op, **attention_sizes(batch, queries))]
    assert len({launch.kernel.spec.kernel for launch in seen}) >= 6
    assert all(size <= 65_535 for launch in seen for size in launch.grid[1:])


def test_batch_size_and_table_width_make_no_new_kernels():
    for op in readers():
        warm = {launch.kernel for launch in launches(op, **attention_sizes(1, 1))}
        for batch, pages in [(2, 1), (3, 16), (16, 17), (17, 200), (300, 5)]:
            assert {launch.kernel for launch in launches(op, **attention_sizes(batch, 1, pages))} <= warm


@pytest.mark.gpu
def test_triton_compiles_nothing_after_warm_up(monkeypatch):
    def run(batch, length):
        for op in (
            attention_case((length,) * batch, dtype=BF16, oracle=False)[0],
            indexer_case((length,) * batch, dtype=BF16)[0],
        ):
            op.overload(**vars(op) | {name: tensor.cuda() for name, tensor in op.tensors().items()})

    run(4, 900)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    for batch, length in [(1, 5), (2, 253), (3, 40), (16, 300), (17, 1000)]:
        run(batch, length)
    assert not compiled


def test_indexer_scratch_stays_within_the_budget(monkeypatch):
    monkeypatch.setattr(operands, "SCRATCH_BYTES", 1 << 20)
    op = IndexerTopk(
        q=torch.empty(1, 256, 4, 32), weights=torch.empty(1, 256, 4), key_cache=torch.empty(1, 4096, 32), k=8
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        run_with(op, RecordingLauncher(TARGETS[90]))
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 1 << 20


@pytest.mark.gpu
def test_a_huge_selection_stays_within_the_budget():
    q, keys = (
        torch.randn(1, 8192, 16, 32, device="cuda").bfloat16(),
        torch.randn(1, 131_072, 32, device="cuda").bfloat16(),
    )
    op = IndexerTopk(q=q, weights=torch.rand(1, 8192, 16, device="cuda"), key_cache=keys, k=64)
    torch.cuda.reset_peak_memory_stats()
    resident = torch.cuda.memory_allocated()
    scores, _ = op.overload(**vars(op))
    assert torch.cuda.max_memory_allocated() - resident < 1.05 * operands.SCRATCH_BYTES
    want, _ = operands.restrict(op, slice(None), slice(8190, 8192)).reference()
    torch.testing.assert_close(scores[:, -2:].sort().values, want.sort().values, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("case", [{}, dict(projected=(32, 24), form="expanded"), dict(selected=9)])
def test_the_references_memory_does_not_grow_with_the_context(case):
    def peak(length):
        op, _ = attention_case(lengths=(length,), queries=8, oracle=False, **case)
        with torch.profiler.profile(profile_memory=True) as profile:
            op.reference()
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert peak(20_000) == peak(2_000)


@pytest.mark.parametrize(
    ("widths", "queries"), [((512, 128, 64, 128), 171), ((512, 192, 64, 256), 398), ((256, 64, 32, 64), 85)]
)
def test_where_expanding_starts_to_pay(widths, queries):
    assert round(cost.crossover(cost.Widths(*widths))) == queries


@triton.jit
def _square(source, out, rounds):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    for _ in tl.range(0, tl.load(rounds)):
        tl.store(out + at, tl.dot(tl.load(source + at), tl.load(source + at)))


def test_the_interpreter_still_needs_mending():
    source, out = torch.randn(32, 32).bfloat16(), torch.zeros(32, 32)
    arguments = {"source": source, "out": out, "rounds": torch.tensor([1])}
    triton_internals.interpret(_square, (1,), arguments)
    torch.testing.assert_close(out, source.float() @ source.float())
    with pytest.raises(Exception, match="outside its tensors"):
        triton_internals.interpret(_square, (1,), arguments | {"out": out[:16]})
    # Triton 3.6 fails at the loop, and later ones give a wrong product. If this passes, drop the mending.
    with pytest.raises(Exception, match=r"not close|scalar"):
        InterpretedFunction(_square.fn)[(1,)](*arguments.values())
        torch.testing.assert_close(out, source.float() @ source.float())
