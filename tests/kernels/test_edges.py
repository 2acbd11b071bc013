"""The readers at the edges of their arguments: huge biases and caps, odd scales, broadcasting, and empty axes."""

import dataclasses
import itertools
import math

import pytest
import torch

from tests.cases import EXTREMES, Runner, assert_attends, assert_selection, attention_case, biases, indexer_case

BF16, FP16 = torch.bfloat16, torch.float16
SMALL = dict(lengths=(70, 9), heads=2, rope=0)
EXPANDED = dict(projected=(32, 24), form="expanded", queries=3)
PATHS = {
    "split": dict(lengths=(150, 9)),
    "whole": dict(lengths=(20, 0), dtype=BF16),
    "balanced, ragged": dict(lengths=(300, 9, 400), queries=[1, 2, 1], dtype=FP16),
    "many splits": dict(lengths=(2100,), page_size=None),
    "expanded": EXPANDED,
    "gathered": dict(selected=90),
    "sparse by masking": dict(**EXPANDED, selected=40),
}


def quick_first(names):
    return [pytest.param(name, marks=pytest.mark.slow if number else ()) for number, name in enumerate(names)]


@pytest.mark.parametrize("path", quick_first(PATHS))
@pytest.mark.parametrize("extreme", EXTREMES.values(), ids=EXTREMES)
def test_extreme_arguments(runner, path, extreme):
    assert_attends(runner, *attention_case(**SMALL | PATHS[path] | extreme))


def test_an_fp16_bias_hides_a_key_only_at_the_minimum(runner):
    assert_attends(runner, *attention_case(**SMALL, dtype=BF16, mask=biases(-65504, -65472, dtype=FP16)))


def test_an_infinite_cap_is_no_cap(runner):
    op, want = attention_case(**SMALL)
    assert_attends(runner, dataclasses.replace(op, softcap=math.inf), want)


@pytest.mark.parametrize("invariant", [False, True])
def test_equally_penalised_keys_count_alike_however_they_are_split(runner, invariant):
    # The last block of the reference, and the last split of the kernels, hold fewer keys than the others.
    op, want = attention_case(**SMALL | dict(lengths=(1030,)) | EXTREMES["-1e9 on every key"])
    assert_attends(runner, dataclasses.replace(op, batch_invariant=invariant), want)


@pytest.mark.parametrize("dtype", [torch.float32, BF16, FP16])
def test_the_indexer_hides_a_key_only_at_the_minimum(runner, dtype):
    op, _ = indexer_case(lengths=(4,), k=4, page_size=None)
    least = torch.tensor(torch.finfo(dtype).min, dtype=dtype)
    mask = torch.stack([least, least.nextafter(least * 0), least * 2, least / 2])
    assert runner(dataclasses.replace(op, mask=mask.view(1, 1, 1, 4)))[1].tolist() == [[[1, 3, -1, -1]]]


def test_the_indexer_fills_up_with_the_best_penalised_keys(runner):
    def penalty(shape):
        return torch.where(torch.arange(shape[-1]) < 2, 0.0, -1e4).expand(shape)

    op, scores = indexer_case(lengths=(30,), mask=penalty, k=4)
    assert torch.equal(runner(op)[1].long(), scores.topk(4).indices.sort().values)
    assert_selection(runner(op), scores, op.k)


READERS = {
    "decode": lambda **given: attention_case(**SMALL | dict(queries=2, oracle=False) | given)[0],
    "expanded": lambda **given: READERS["decode"](**EXPANDED | given),
    "gathered": lambda **given: READERS["decode"](selected=20, **given),
    "sparse by masking": lambda **given: READERS["expanded"](selected=20, **given),
    "indexer": lambda **given: indexer_case(**dict(lengths=(70, 9), queries=2, heads=2) | given)[0],
}


def addressing_in_full(op, additive):
    """Random bounds, mask and holes within the 9 keys that every sequence has."""
    rows, heads = op.q.shape[:2], op.q.shape[2] if op.name == "mla_attention" else 1
    keep = torch.rand(*rows, heads, op.capacity) > 0.3
    keep[0, 0, 0, 0] = True
    return dict(
        key_start=torch.randint(3, rows),
        key_end=torch.randint(6, 10, rows),
        mask=torch.randn(keep.shape).masked_fill(~keep, -math.inf) if additive else keep,
        holes=(torch.arange(rows.numel()) % 3 != 1).view(rows),
    )


def assert_broadcasts(runner, op, axes, additive):
    full = addressing_in_full(op, additive)
    cut = tuple(slice(1) if axis in axes else slice(None) for axis in range(4))
    narrow = {name: tensor[cut[: tensor.ndim]] for name, tensor in full.items()}
    repeated = {name: tensor.expand_as(full[name]).contiguous() for name, tensor in narrow.items()}
    want = dataclasses.replace(op, **repeated).reference()
    torch.testing.assert_close(runner(dataclasses.replace(op, **narrow)), want)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("axes", "additive"), [((0, 3), True), ((1, 2), False)], ids=str)
def test_axes_of_size_1_broadcast(runner, reader, axes, additive):
    assert_broadcasts(runner, READERS[reader](), axes, additive)


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("layout", [dict(page_size=None), dict(queries=[2, 1])], ids=["contiguous", "ragged"])
def test_any_set_of_axes_broadcasts(runner, reader, layout):
    op = READERS[reader](**layout)
    for count in range(1, 5):
        for axes in itertools.combinations(range(4), count):
            assert_broadcasts(runner, op, axes, additive=sum(axes) % 2)


def test_one_column_of_a_mask_stands_for_every_key(runner):
    op, want = attention_case(**SMALL)
    out, _ = runner(dataclasses.replace(op, mask=torch.tensor([True, False]).view(2, 1, 1, 1)))
    torch.testing.assert_close(out[0], want[0][0].float())
    assert not out[1].any()


def test_a_narrow_mask_hides_the_keys_beyond_it(runner):
    op, _ = attention_case(**SMALL, oracle=False)
    want = dataclasses.replace(op, key_end=torch.tensor([[2]])).reference()
    torch.testing.assert_close(runner(dataclasses.replace(op, mask=torch.ones(1, 1, 1, 2, dtype=torch.bool))), want)


@pytest.mark.parametrize("reader", READERS)
def test_an_axis_that_does_not_broadcast_is_named(reader):
    op = READERS[reader]()
    given = addressing_in_full(op, additive=False)
    for name, tensor in given.items():
        misshapen = [tensor.repeat_interleave(3, axis) for axis in range(min(3, tensor.ndim))]
        for wrong in (*misshapen, tensor[0], tensor[None]):
            with pytest.raises(ValueError, match=f"{name} has shape"):
                Runner("reference")(dataclasses.replace(op, **given | {name: wrong}))
    for name in op.tensors().keys() & {"weights", "indices", "block_table"}:
        with pytest.raises(ValueError, match=f"{name} has shape"):
            Runner("reference")(dataclasses.replace(op, **{name: getattr(op, name)[:1]}))


def with_odd_strides(tensor):
    """The same values with the axes stored in reverse, one element off alignment and with gaps between them."""
    reverse = list(range(tensor.ndim))[::-1]
    spread = tensor.new_zeros(*tensor.permute(reverse).shape, 3)[..., 1]
    return spread.permute(reverse).copy_(tensor)


@pytest.mark.parametrize("reader", quick_first(READERS))
@pytest.mark.parametrize("queries", [2, pytest.param([2, 1], marks=pytest.mark.slow)], ids=["even", "ragged"])
def test_any_strides(runner, reader, queries):
    op = READERS[reader](queries=queries, **{} if reader == "indexer" else dict(rope=16, sinks=True))
    op = dataclasses.replace(op, **addressing_in_full(op, additive=True))
    odd = dataclasses.replace(op, **{name: with_odd_strides(tensor) for name, tensor in op.tensors().items()})
    torch.testing.assert_close(runner(odd), op.reference())


def emptied(op, **axes):
    """`op` with the given axis of each tensor that it has cut to nothing."""
    tensors = op.tensors()
    return dataclasses.replace(op, **{n: tensors[n].narrow(axis, 0, 0) for n, axis in axes.items() if n in tensors})


EMPTY_AXES = {
    "batch": dict(q=0, weights=0, indices=0, block_table=0),
    "queries": dict(q=1, weights=1, indices=1),
    "pages of a sequence": dict(block_table=1),
    "page size": dict(latent_cache=1, key_cache=1),
    "keys of the mask": dict(mask=3),
}


def assert_sees_nothing(op, result):
    assert [tensor.shape for tensor in result] == [tensor.shape for tensor in op.empty_outputs()]
    nothing = (-math.inf, -1) if op.name == "indexer_topk" else (0, -math.inf)
    assert all((tensor == value).all() for tensor, value in zip(result, nothing, strict=True))


@pytest.mark.parametrize("reader", READERS)
def test_empty_axes(runner, reader):
    op = dataclasses.replace(READERS[reader](), key_end=None, mask=torch.zeros(1, 1, 1, 9))
    ragged = READERS[reader](queries=[2, 1])
    no_sequence = dataclasses.replace(emptied(ragged, block_table=0), query_start_loc=torch.tensor([0]))
    empty = [no_sequence, *(emptied(op, **axes) for axes in EMPTY_AXES.values())]
    if reader == "indexer":
        empty.append(dataclasses.replace(op, k=0))
    else:
        empty.append(emptied(op, q=2, key_weight=0, value_weight=0))
    if op.name == "sparse_attention":
        empty.append(emptied(op, indices=2))
    for case in empty:
        assert_sees_nothing(case, runner(case))


@pytest.mark.parametrize("selected", [None, 20])
def test_keys_that_are_all_rope(runner, selected):
    assert_attends(runner, *attention_case(**SMALL | EXPANDED | dict(projected=(0, 24), rope=16, selected=selected)))


@pytest.mark.parametrize(
    ("reader", "axes", "message"),
    [
        ("decode", dict(q=3, latent_cache=2), "width of the cache's rows is 0"),
        ("indexer", dict(q=3, key_cache=2), "width of the cache's rows is 0"),
        ("expanded", dict(value_weight=1), "value width is 0"),
        ("decode", dict(query_start_loc=0), "length of query_start_loc is 0"),
    ],
)
def test_an_axis_that_cannot_be_empty_is_named(reader, axes, message):
    with pytest.raises(ValueError, match=message):
        Runner("reference")(emptied(READERS[reader](queries=[2, 1]), **axes))
