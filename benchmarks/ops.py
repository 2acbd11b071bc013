"""Checks and times the generated kernels beside their peers: python -m benchmarks.ops [D1 D2 ...]"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from latentc.ir import IndexerTopk, MlaAttention
from latentc.ir.reader import Reader
from latentc.lowering.operands import restrict

from . import timing, workloads

WORKLOADS = workloads.WORKLOADS | workloads.BETWEEN

# Relative to float64: bf16 attention, and the summed scores of an FP8 selection.
ATTENTION_ERROR_LIMIT, SELECTION_ERROR_LIMIT = 1e-2, 1e-3


def run(op: Reader) -> Tensor:
    return op.overload(**vars(op))[isinstance(op, IndexerTopk)]


class Checker:
    """Compares the last queries of the last sequences with the reference in float64."""

    def __init__(self, op: Reader) -> None:
        batch, tokens = self.rows = op.q.shape[:2]
        self.where = slice(max(0, batch - 4), batch), slice(max(0, tokens - 8), tokens)
        sample = restrict(op, *self.where)
        names = {"q", "q_rope", "key_weight", "value_weight", "weights"} & sample.tensors().keys()
        sample = dataclasses.replace(sample, **{name: getattr(sample, name).double() for name in names})
        self.selects = isinstance(op, IndexerTopk)
        if isinstance(sample, IndexerTopk):
            # Selecting everything gives every key's score, in order.
            self.right = dataclasses.replace(sample, k=sample.capacity).reference()[0]
        else:
            self.right = sample.reference()[0]

    def error(self, result: Tensor) -> float:
        result = result.reshape(*self.rows, -1)[self.where]
        if self.selects:
            # A row with fewer keys than picks is padded with -1.
            picked = self.right.gather(-1, result.long().clamp_min(0)).masked_fill(result < 0, -torch.inf)
            picked, best = (each.topk(result.shape[-1]).values.nan_to_num(neginf=0) for each in (picked, self.right))
            return float((picked - best).norm() / best.norm())
        return float((result.view_as(self.right) - self.right).norm() / self.right.norm())

    def verified_error(self, result: Tensor) -> float:
        error = self.error(result)
        if not error <= (SELECTION_ERROR_LIMIT if self.selects else ATTENTION_ERROR_LIMIT):
            raise AssertionError(f"wrong result: relative error {error:.2e}")
        return error


def measure(make: Callable[[], workloads.Workload], invariant: bool = False) -> timing.Job:
    workload = make()
    checker = Checker(workload.op)
    result: dict[str, Any] = {"error_to_float64": checker.verified_error(run(workload.op))}
    graphs = {"us": timing.capture(lambda: run(workload.op))}
    if invariant:
        op = dataclasses.replace(workload.op, batch_invariant=True)
        checker.verified_error(run(op))
        graphs["invariant_us"] = timing.capture(lambda: run(op))
        if isinstance(op, MlaAttention) and op.key_weight is not None:
            expanded = dataclasses.replace(op, form="expanded")
            checker.verified_error(run(expanded))
            graphs["invariant_expanded_us"] = timing.capture(lambda: run(expanded))
    # A graph does not keep the tensors that it reads, so each call is kept, and they with it.
    calls, errors, absent = {}, {}, {}
    for peer_name, prepare in workload.peers.items():
        try:
            peer = calls[peer_name] = prepare()
            errors[peer_name] = checker.error(peer())
            graphs[peer_name] = timing.capture(peer)
        except (ImportError, RuntimeError) as error:
            absent[peer_name] = str(error).partition("\n")[0]
    yield
    result |= timing.side_by_side(graphs)
    peers = {peer_name: result.pop(peer_name) for peer_name in errors if peer_name not in absent}
    if fastest := min(peers, key=peers.__getitem__, default=None):
        result |= {"peer": fastest, "peer_us": peers[fastest], "peer_error_to_float64": errors[fastest]}
    # FP8 products run at twice the rate.
    work = {"flop": workload.flop / (1 + checker.selects), "bytes": workload.bytes}
    return result | work | {"peers_us": peers, "absent_peers": absent}


def ceilings() -> dict[str, float]:
    """What this card reaches in a plain read and a plain matrix product, per microsecond."""
    big, square = torch.randn(1 << 30, device="cuda").bfloat16(), torch.randn(8192, 8192, device="cuda").bfloat16()
    return {
        "bytes": big.nbytes / timing.replay_microseconds(timing.capture(big.sum)),
        "flop": 2 * 8192**3 / timing.replay_microseconds(timing.capture(lambda: square @ square)),
    }


def describe(name: str, result: dict[str, Any]) -> str:
    if "error" in result:
        return f"{name} FAILED: {result['error']}"
    line = f"{name:4} {result['us']:8.1f} us"
    line += f", {result['share_of_ceiling']:4.0%} of ceiling" if "share_of_ceiling" in result else ""
    line += f", error {result['error_to_float64']:.1e}"
    line += f", batch-invariant {result['invariant_us']:.1f} us" if "invariant_us" in result else ""
    line += f" ({result['invariant_expanded_us']:.1f} us expanded)" if "invariant_expanded_us" in result else ""
    if "peer_us" in result:
        line += "".join(f"; {peer} {microseconds:.1f} us" for peer, microseconds in result["peers_us"].items())
        line += f"; {result['peer_us'] / result['us']:.2f}x the fastest"
        line += f", whose error is {result['peer_error_to_float64']:.1e}"
    return line + "".join(f"; no {peer}: {why}" for peer, why in result["absent_peers"].items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--batch-invariant", action="store_true", help="also time each with that option")
    options = parser.parse_args()
    if not torch.cuda.is_available() or set(options.workloads) - set(WORKLOADS):
        parser.error(f"needs a CUDA device, and workloads among {', '.join(WORKLOADS)}")
    names, limits = options.workloads or list(WORKLOADS), ceilings()
    print(f"{timing.machine()}; ceilings {limits['bytes'] / 1e3:.0f} GB/s, {limits['flop'] / 1e6:.0f} bf16 TFLOP/s")
    results = {}
    jobs = [(WORKLOADS[name], options.batch_invariant) for name in names]
    for name, result in zip(names, timing.in_turn(measure, jobs), strict=True):
        if "error" not in result:
            floor = max(result["bytes"] / limits["bytes"], result["flop"] / limits["flop"])
            result["share_of_ceiling"] = floor / result["us"]
        results[name] = result
        print(describe(name, result), flush=True)
        if options.json:
            options.json.write_text(json.dumps({"machine": timing.machine(), "results": results}, indent=1))
    sys.exit(any("error" in result for result in results.values()))


if __name__ == "__main__":
    main()
