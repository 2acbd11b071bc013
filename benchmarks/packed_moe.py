"""Checks and times `moe` on packed weights at DeepSeek-V3's sizes: python -m benchmarks.packed_moe

The rate is one read of the chosen experts' codes and scales over the whole op's time, against a plain read's.
"""

import argparse
import dataclasses
import sys
from typing import Any

import torch

from . import ops, packed_weights, timing

FORMATS = ("fp8_block", "int4", "mxfp4", "nvfp4")
# Both sides round to bf16 between the products.
ERROR_LIMIT = 1e-2


def measure(weight_format: str, counts: list[int]) -> timing.Job:
    torch.manual_seed(0)
    with torch.device("cuda"):
        layer = packed_weights.layer(weight_format, 1)
        calls = {str(tokens): dataclasses.replace(layer, **packed_weights.routing(tokens)) for tokens in counts}
    for op in calls.values():
        right = op.reference().float()
        if not (error := float((op.overload(**vars(op)) - right).norm() / right.norm())) <= ERROR_LIMIT:
            raise AssertionError(f"wrong result: relative error {error:.2e}")
    graphs = {tokens: timing.capture(lambda op=op: op.overload(**vars(op))) for tokens, op in calls.items()}
    yield
    return {
        tokens: (us, packed_weights.bytes_read(calls[tokens])) for tokens, us in timing.side_by_side(graphs).items()
    }


def describe(result: dict[str, Any], rate: float) -> str:
    if "error" in result:
        return f"FAILED: {result['error']}"
    return "; ".join(f"{tokens} tokens {us:.0f} us, {read / us / rate:.0%}" for tokens, (us, read) in result.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 64])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("needs a CUDA device")
    rate = ops.ceilings()["bytes"]
    print(f"{timing.machine()}; a plain read reaches {rate / 1e3:.0f} GB/s", flush=True)
    results = list(timing.in_turn(measure, [(weight_format, options.tokens) for weight_format in FORMATS]))
    for weight_format, result in zip(FORMATS, results, strict=True):
        print(f"{weight_format:9} {describe(result, rate)}")
    sys.exit(any("error" in result for result in results))


if __name__ == "__main__":
    main()
