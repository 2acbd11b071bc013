"""Under the `compare` option: checks each call of a rewritten graph against the graph as it was."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...ir import KvUpdate, Op, formats
from ...ir.op import named_arguments
from ...ir.torch_internals import tree_leaves
from ...ir.verifier import nodes_of
from ...lowering.comparison import FP8_STEP, MismatchError, difference, tolerance_for, written_rows
from ...passes.graph import is_tensor, value
from .history import History
from .runs import REWRITTEN_NODE, ComparisonPlan, OriginalRun, Recording, RewrittenRun, excused, plain_tensors

__all__ = ["ComparedGraph", "History"]

# What is compared, the nodes that make it, the rewritten graph's value, the original's, and the tolerance.
_Pair = tuple[str, list[fx.Node], Any, Any, float]


class ComparedGraph:
    """Stands in for `module.forward`. It is made before the rewritten graph is put back into `module`.

    The rewritten graph runs on the caller's tensors, and the original on copies of those that either writes.
    """

    def __init__(self, module: fx.GraphModule, history: History) -> None:
        self._module, self._history, graph = module, history, history.graph
        for node in graph.nodes:
            node.meta[REWRITTEN_NODE] = node
        kept = {history.originals[node]: node for node in graph.nodes if node in history.originals}
        self._plan = ComparisonPlan(kept, history.checkpoints(), _tolerance(graph))
        self._inputs = [(node.name, history.writers_of(node)) for node in graph.find_nodes(op="placeholder")]

    def __call__(self, *inputs: Any) -> Any:
        written = plain_tensors([given for given, (_, writers) in zip(inputs, self._inputs, strict=True) if writers])
        copies = _Copies(written)
        cards = {tensor.device for tensor in plain_tensors(inputs) if tensor.is_cuda}
        recording, random_before = Recording(), _random_states(cards)
        ours = RewrittenRun(self._module, self._plan, recording).run(*inputs)
        random_after, original = _random_states(cards), OriginalRun(self._history.original, self._plan, recording)
        with torch.no_grad(), torch.random.fork_rng(cards):
            _set_random_states(cards, random_before)
            try:
                theirs = original.run(*map(copies.of, inputs))
            except (IndexError, RuntimeError, ValueError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise self._mismatch(f"only the original raises {error!r}", original, []) from error
            drawn: _Pair = "the random state", [], torch.cat(random_after), torch.cat(_random_states(cards)), 0
            for what, nodes, *values in (
                *self._pairs(ours, theirs, original),
                *self._writes(inputs, copies, recording),
                drawn,
            ):
                if (found := _difference(*values)) is not None:
                    copies.write_back()
                    raise self._mismatch(f"in {what}: {found}", original, nodes)
        return ours

    def _pairs(self, ours: Any, theirs: Any, original: OriginalRun) -> Iterator[_Pair]:
        tolerance = self._plan.tolerance
        for call, *values in original.arguments:
            yield f"an argument of {call.target}", [call], values[0], values[1], tolerance
        nodes = tree_leaves(self._history.graph.output_node().args)
        for number, (node, got, want) in enumerate(zip(nodes, tree_leaves(ours), tree_leaves(theirs), strict=True)):
            yield f"result {number}", [node] * isinstance(node, fx.Node), got, want, tolerance

    def _writes(self, inputs: Sequence[Any], copies: "_Copies", recording: Recording) -> Iterator[_Pair]:
        for given, (name, writers) in zip(inputs, self._inputs, strict=True):
            if not writers or not plain_tensors(given):
                continue
            packed = [op for op in recording.packed_writes if _memory(op.latent_cache) == _memory(given)]
            # Bytes that stand for numbers may differ as the numbers may.
            for op in packed:
                twin = dataclasses.replace(
                    op, latent_cache=copies.of(op.latent_cache), rope_cache=copies.of(op.rope_cache)
                )
                yield from ((f"{what} of {name}", writers, *rest) for what, *rest in written_rows(op, twin))  # type: ignore[misc]
            if not any(_memory(given) in map(_memory, _caches(op)) for op in recording.packed_writes):
                yield f"what it writes to {name}", writers, given, copies.of(given), self._plan.tolerance

    def _mismatch(self, found: str, original: OriginalRun, nodes: list[fx.Node]) -> MismatchError:
        account = self._history.account_of([original.first_difference] if original.first_difference else nodes)
        return MismatchError(f"the rewritten graph differs from the original, {found}. {account}")


class _Copies:
    """Of the memory of some tensors, so that those which overlap still do."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._memories = {_memory(tensor): tensor.untyped_storage() for tensor in tensors}
        self._copies = {key: memory.clone() for key, memory in self._memories.items()}

    def of(self, given: Any) -> Any:
        if not plain_tensors(given) or _memory(given) not in self._copies:
            return given
        return given.new_empty(0).set_(
            self._copies[_memory(given)], given.storage_offset(), given.shape, given.stride()
        )

    def write_back(self) -> None:
        for key, memory in self._memories.items():
            memory.copy_(self._copies[key])


def _memory(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _caches(op: KvUpdate) -> list[Tensor]:
    return plain_tensors([op.latent_cache, op.rope_cache])


def _tolerance(graph: fx.Graph) -> float:
    """Twice a kernel's, because here both sides round."""
    tensors = [value(node) for node in graph.nodes if is_tensor(node)]
    ops = [named_arguments(node) for node in nodes_of(graph, Op)]
    # One side may round a number up to 8 bits, and the other down.
    rounds_to_fp8 = any(
        given.get("cache_format", formats.PLAIN) != formats.PLAIN or given.get("products", "wide") != "wide"
        for given in ops
    ) or any(op.op != "placeholder" and is_tensor(op) and value(op).dtype == formats.FP8 for op in graph.nodes)
    return max(2 * tolerance_for(tensors), rounds_to_fp8 * FP8_STEP)


def _difference(ours: Any, theirs: Any, tolerance: float) -> str | None:
    if not plain_tensors(ours) or not plain_tensors(theirs):
        return None if isinstance(theirs, Tensor) or ours == theirs else f"{ours} rather than {theirs}"
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"{ours.dtype} {list(ours.shape)} rather than {theirs.dtype} {list(theirs.shape)}"
    ours, theirs = (torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in (ours, theirs))
    return difference(excused(ours, theirs), theirs, tolerance)


def _random_states(cards: set[torch.device]) -> list[Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, cards)]


def _set_random_states(cards: set[torch.device], states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    for card, state in zip(cards, states[1:], strict=True):
        torch.cuda.set_rng_state(state, card)
