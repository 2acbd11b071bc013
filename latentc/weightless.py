"""A transformers model from its config alone, on the meta device, where tensors have shapes but no memory."""

import contextlib
import json
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode

from .explain import Explanation, explain
from .hf import cache_argument
from .ir.torch_internals import tree_leaves

# A config is a few kilobytes. A file beyond this is more likely the weights.
_LARGEST_CONFIG = 16 << 20
_FIRST_TOKENS = 8


class ModelError(ValueError):
    """The model cannot be read, built or run. The message is one line."""


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Whatever transformers raises inside becomes one line."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        words = textwrap.shorten(str(error).strip().split("\n\n")[0], 300)
        raise ModelError(f"{what}: {type(error).__name__}: {words}") from error


def load_config(model: str) -> tuple[Any, list[str]]:
    """The config of a hub name, a folder or a file, and notes on how it was read. No code of the model's is run."""
    path = _locate(model)
    given, notes = _read(path), []
    given.pop("auto_map", None)
    if given.pop("quantization_config", None):
        notes.append("The checkpoint is quantised; this is the model with its weights unquantised.")
    model_type = given.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        given["model_type"] = _type_by_architecture(given, path)
        notes.append(f"transformers has no model type {model_type!r}; its architecture is {given['model_type']}'s.")
    with tempfile.TemporaryDirectory() as folder, failing_as(f"{path} is not a valid {given['model_type']} config"):
        Path(folder, "config.json").write_text(json.dumps(given))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if _model_class(config) is None:
        raise ModelError(f"{path} is for {config.model_type}, of which transformers has no model that generates text")
    return config, notes


def _locate(model: str) -> Path:
    path = Path(model).expanduser()
    if not model:
        raise ModelError("the model's name is empty")
    with failing_as(f"cannot look for {model}"):
        if path.is_dir() and not (path / "config.json").exists():
            raise ModelError(f"the folder {path} has no config.json")
        if path.exists():
            return path / "config.json" if path.is_dir() else path
    if model.endswith(".json") or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise ModelError(f"there is no file or folder {model}")
    with failing_as(f"{model} is no file or folder, and its config.json could not be fetched from the hub"):
        return Path(transformers.utils.cached_file(model, "config.json"))


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_CONFIG + 1)
        if len(content) > _LARGEST_CONFIG:
            raise ModelError(f"{path} is too large for a config; give the model's folder or its config.json")
        given = json.loads(content)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ModelError(f"{path} is not JSON: {error}" if content.strip() else f"{path} is empty") from None
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not JSON: byte {error.start} is not {error.encoding} text") from None
    if not isinstance(given, dict):
        raise ModelError(f"{path} holds a {type(given).__name__}, where a config is a JSON object")
    return given


def _type_by_architecture(given: dict[str, Any], path: Path) -> str:
    """Some checkpoints, such as Kimi K2's, have a type of their own and the class of another."""
    names = given.get("architectures")
    for name in names if isinstance(names, list) else []:
        if config_class := getattr(getattr(transformers, str(name), None), "config_class", None):
            return config_class.model_type
    if "model_type" not in given:
        raise ModelError(f'{path} has no "model_type"')
    raise ModelError(
        f"{path} has model_type {given['model_type']!r}, unknown to transformers {transformers.__version__}"
    )


def _model_class(config: Any) -> Any:
    for table in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in table:
            return table[type(config)]
    # Not every model is in a table.
    return getattr(transformers, type(config).__name__.replace("Config", "ForCausalLM"), None)


def build(config: Any, dtype: torch.dtype) -> Any:
    # On the meta device `grouped_mm` takes bf16 only. Either form of the experts becomes the same op.
    experts = {} if dtype == torch.bfloat16 else {"experts_implementation": "batched_mm"}
    with failing_as(f"transformers cannot build a {config.model_type} from this config"), torch.device("meta"):
        try:
            return _model_class(config)._from_config(config, dtype=dtype, **experts).eval()
        except KeyError as error:
            for name, value in config.to_dict().items():
                if (value,) == error.args:
                    raise ModelError(f"the config's {name} is {value!r}, unknown to transformers") from None
            raise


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
