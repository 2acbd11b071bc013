"""A transformers model from its config alone, on the meta device, where tensors have shapes but no memory."""

from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode

from ..inspection.explain import Explanation, explain
from ..ir.torch_internals import tree_leaves
from .checkpoints.config import Described, describe, model_class
from .checkpoints.errors import ModelError, failing_as
from .checkpoints.packing import expected_packings, install
from .checkpoints.schemes import recipes_of
from .hf import cache_argument

_FIRST_TOKENS = 8


def load_config(model: str) -> tuple[Any, list[str]]:
    """The config of a hub name, a folder or a file, and notes on how it was read."""
    described = describe(model)
    quantised = ["The checkpoint is quantised, which this config leaves out."] * (described.quantisation is not None)
    return described.config, described.notes + quantised


def build(config: Any, dtype: torch.dtype) -> Any:
    # On the meta device `grouped_mm` takes bf16 only. Either form of the experts becomes the same op.
    experts = {} if dtype == torch.bfloat16 else {"experts_implementation": "batched_mm"}
    with failing_as(f"transformers cannot build a {config.model_type} from this config"), torch.device("meta"):
        try:
            return model_class(config)._from_config(config, dtype=dtype, **experts).eval()
        except KeyError as error:
            for name, value in config.to_dict().items():
                if (value,) == error.args:
                    raise ModelError(f"the config's {name} is {value!r}, unknown to transformers") from None
            raise


def pack(model: Any, described: Described) -> list[str]:
    """Packs the weights as `from_pretrained` would if the files keep to their config, and returns their formats."""
    packings = dict(expected_packings(model, recipes_of(described.quantisation, described.path)))
    with failing_as(f"the quantization_config of {described.path} does not fit the model"):
        unpacked = install(model, packings)
    model.requires_grad_(False)
    return list(dict.fromkeys(packing.format.name for name, packing in packings.items() if name not in unpacked))


def weight_bytes(model: Any) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@torch.no_grad()
def started_cache(model: Any, batch: int, context: int) -> Any:
    """A `StaticCache` that a first call has given its tensors."""
    with failing_as(f"transformers cannot run this {model.config.model_type} on a static cache without weights"):
        cache = transformers.StaticCache(config=model.config, max_cache_len=context)
        model(**step(model, cache, batch, min(_FIRST_TOKENS, context)))
    return cache


def step(model: Any, cache: Any, batch: int, tokens: int) -> dict[str, Any]:
    """The arguments of one call."""
    ids = torch.zeros(batch, tokens, dtype=torch.int64, device="meta")
    return {"input_ids": ids, "use_cache": True, **cache_argument(model, cache)}


def explain_step(model: Any, cache: Any, batch: int, tokens: int) -> Explanation:
    with failing_as(f"this {model.config.model_type} cannot be traced without weights"):
        try:
            return explain(model, **step(model, cache, batch, tokens))
        except Exception:
            # The mode slows tracing down, so only a model that needs it gets it.
            with _ConstantsByWayOfTheCpu():
                return explain(model, **step(model, cache, batch, tokens))


class _ConstantsByWayOfTheCpu(TorchFunctionMode):
    """Dynamo fails on `torch.tensor(..., device="meta")`, which ignores its fake mode."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tensor and kwargs and kwargs.get("device") is not None:
            return function(*args, **{**kwargs, "device": "cpu"}).to(kwargs["device"])
        return function(*args, **(kwargs or {}))


def cache_bytes(cache: Any) -> list[int]:
    """What each of the cache's layers holds."""
    held = ([leaf for leaf in tree_leaves(vars(layer)) if isinstance(leaf, torch.Tensor)] for layer in cache.layers)
    return [sum(tensor.nbytes for tensor in set(tensors)) for tensors in held]
