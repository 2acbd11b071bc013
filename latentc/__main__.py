"""The `latentc` command."""

import argparse
import dataclasses
import functools
import importlib.util
import json
import logging
import sys
import textwrap
import warnings
from collections.abc import Sequence

from .driver.collector import collecting_seldom
from .kernels.targets import TARGETS

CARDS = {"a100": 80, "h100": 90, "h200": 90, "b200": 100, "rtx5090": 120} | {f"sm_{arch}": arch for arch in TARGETS}
CARD_GIB = {"a100": 80, "h100": 80, "h200": 140, "b200": 179, "rtx5090": 32}
# A message may quote a value of the config, of any length and with any number of lines.
_LONGEST_ERROR = 1000


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("latentc", description="A torch.compile backend for latent attention.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="compile a small DeepSeek with random weights, check it and time it")
    about = "show what each layer of a transformers model becomes; needs neither weights nor a GPU"
    explain = commands.add_parser("explain", help=about, description=about)
    explain.add_argument("model", metavar="MODEL", help="a hub name, a folder or a config.json")
    explain.add_argument("--card", type=str.lower, choices=CARDS, default="h200", help="default: h200")
    explain.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="default: the config's")
    explain.add_argument("--batch", type=_count, default=1, help="sequences; default: 1")
    explain.add_argument("--queries", type=_count, default=1, help="new tokens in each; default: 1, a decode step")
    explain.add_argument("--context", type=_count, default=4096, help="the cache's length; default: 4096")
    explain.add_argument("--json", action="store_true", help="print one JSON object")
    about = "time generate on this machine: in eager mode, under Inductor and through latentc.optimize"
    bench = commands.add_parser("bench", help=about, description=about)
    bench.add_argument("model", metavar="MODEL", help="a hub name or a folder; or a config.json, for random weights")
    bench.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="default: the config's")
    bench.add_argument("--batch", type=_count, default=1, help="prompts; default: 1")
    bench.add_argument("--prompt", type=_count, default=1024, help="tokens of each; default: 1024")
    bench.add_argument("--tokens", type=_count, default=64, help="new tokens for each, 2 or more; default: 64")
    bench.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _explain(given: argparse.Namespace) -> None:
    import transformers

    from .inspection.survey import survey
    from .integrations.checkpoints.errors import ModelError, failing_as

    if given.queries > given.context:
        sys.exit(f"latentc: {given.queries} queries do not fit a context of {given.context}; raise --context")
    if sys.stderr.isatty():
        print("Tracing one step, which takes a second or two for each kind of layer...", file=sys.stderr)
    # The libraries' advice is about running the model, which this does not do.
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), failing_as(f"cannot explain {given.model}"):
            target, memory = TARGETS[CARDS[given.card]], CARD_GIB.get(given.card, 0) << 30 or None
            found = survey(given.model, target, given.dtype, given.batch, given.queries, given.context, memory)
    except ModelError as error:
        sys.exit(f"latentc: {textwrap.shorten(str(error), _LONGEST_ERROR)}")
    finally:
        logging.disable(logging.NOTSET)
    print(json.dumps(dataclasses.asdict(found), indent=2) if given.json else found)


def _bench(given: argparse.Namespace) -> None:
    import torch

    from .inspection import bench
    from .integrations.checkpoints.errors import ModelError, failing_as

    if given.tokens < 2:
        sys.exit("latentc: --tokens must be 2 or more, so that there is a step to time")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    show = (lambda line: None) if given.json else functools.partial(print, flush=True)
    try:
        with failing_as(f"cannot time {given.model}"):
            model, is_random = bench.load(given.model, given.dtype, device)
            dtype, weights = str(model.dtype).removeprefix("torch."), " with random, unquantised weights" * is_random
            show(f"{model.config.model_type} in {dtype}{weights} on {name}")
            show(f"{given.batch} x {given.prompt:,} tokens, and {given.tokens:,} new ones\n\n{bench.HEADING}")
            timings = []
            for timing in bench.timings(model, given.batch, given.prompt, given.tokens):
                show(timing)
                timings.append(dataclasses.asdict(timing))
    except ModelError as error:
        sys.exit(f"latentc: {textwrap.shorten(str(error), _LONGEST_ERROR)}")
    if given.json:
        sizes = {size: getattr(given, size) for size in ("batch", "prompt", "tokens")}
        print(json.dumps({"device": name, "dtype": dtype, "random_weights": is_random, **sizes, "timings": timings}))


@collecting_seldom()
def main(arguments: Sequence[str] | None = None) -> None:
    given = _parser().parse_args(arguments)
    if importlib.util.find_spec("transformers") is None:
        sys.exit(f'latentc: {given.command} needs transformers: pip install "transformers>=5.17"')
    if given.command == "explain":
        _explain(given)
    elif given.command == "bench":
        _bench(given)
    else:
        from .inspection.demo import run_demo

        run_demo()


if __name__ == "__main__":
    main()
