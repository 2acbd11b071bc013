"""Times `generate` on this machine: in eager mode, under Inductor, and through `latentc.optimize`."""

import os
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..integrations import weightless
from ..integrations.checkpoints.config import describe, model_class
from ..integrations.checkpoints.errors import ModelError
from ..integrations.checkpoints.loading import from_pretrained
from ..integrations.generation.optimize import optimize

_TIMED_CALLS = 3


@dataclass
class Timing:
    way: str
    first_call_s: float = 0.0  # with compilation
    first_token_ms: float = 0.0
    step_ms: float = 0.0
    call_ms: float = 0.0
    error: float = 0.0  # of the first token's logits, relative to eager's
    failure: str = ""

    def __str__(self) -> str:
        times = f"{self.first_token_ms:15.1f} {self.step_ms:9.2f} {self.call_ms:14.1f} {self.first_call_s:13.1f}"
        return f"{self.way:9} {self.failure or f'{times} {self.error:14.1e}'}"


HEADING = f"{'':9} first token, ms  step, ms whole call, ms first call, s logits' error"


def load(name: str, dtype: str | None, device: torch.device) -> tuple[Any, bool]:
    """The model, and whether its weights are random: they are for a config file, or a folder with nothing else."""
    described, path = describe(name), Path(name).expanduser()
    wanted = getattr(torch, dtype) if dtype else described.config.dtype or torch.bfloat16
    is_random = path.is_file() or (path.is_dir() and not any(map(_is_weights, path.iterdir())))
    if not is_random:
        placed = {"device_map": device} if transformers.utils.is_accelerate_available() else {}
        return from_pretrained(name, dtype=wanted, **placed).to(device), False
    _expect_room(weightless.build(described.config, wanted), device)
    torch.manual_seed(0)
    with device:
        return model_class(described.config)._from_config(described.config, dtype=wanted).eval(), True


def _is_weights(path: Path) -> bool:
    return path.suffix in (".safetensors", ".bin")


def _expect_room(model: nn.Module, device: torch.device) -> None:
    needed = weightless.weight_bytes(model)
    on_host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > (there := torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else on_host):
        raise ModelError(
            f"its random weights take {needed / 2**30:,.1f} GiB, and {device} has {there / 2**30:,.1f}; "
            "lower num_hidden_layers in a copy of the config"
        )


class _FirstToken(transformers.LogitsProcessor):
    logits: Tensor | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.logits is None:
            self.logits, self.at = scores.to("cpu", copy=True), time.perf_counter()
        return scores


def timings(model: Any, batch: int, prompt: int, tokens: int) -> Iterator[Timing]:
    """Medians of greedy calls. Inductor gets a static cache, and the prompt in eager mode, as transformers has it."""
    vocabulary = model.config.get_text_config().vocab_size
    ids = torch.randint(vocabulary, (batch, prompt), generator=torch.Generator().manual_seed(0)).to(model.device)
    inductor = transformers.CompileConfig(mode="reduce-overhead" if model.device.type == "cuda" else "default")
    inductor._compile_all_devices = True
    ways: dict[str, dict[str, Any]] = {
        "eager": {},
        "Inductor": {"cache_implementation": "static", "compile_config": inductor},
        "latentc": {},
    }
    right = None

    def call(**settings: Any) -> tuple[float, float, Tensor]:
        first, start = _FirstToken(), time.perf_counter()
        model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, eos_token_id=None, do_sample=False,
            num_beams=1, logits_processor=[first], **settings,
        ).cpu()  # fmt: skip
        assert first.logits is not None
        return first.at - start, time.perf_counter() - start, first.logits

    for way, settings in ways.items():
        if way == "latentc":
            optimize(model)
        try:
            (_, first_call, logits), *calls = [call(**settings) for _ in range(1 + _TIMED_CALLS)]
        except torch.OutOfMemoryError:
            yield Timing(way, failure="ran out of memory")
            continue
        right = logits if way == "eager" else right
        error = float("nan") if right is None else float((logits - right).norm() / right.norm())
        first = 1e3 * statistics.median(seconds for seconds, _, _ in calls)
        whole = 1e3 * statistics.median(seconds for _, seconds, _ in calls)
        yield Timing(way, first_call, first, (whole - first) / (tokens - 1), whole, error)
