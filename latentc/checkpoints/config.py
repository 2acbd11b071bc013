"""Reads a model's config, without running any code that came with it."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from .errors import ModelError, failing_as

# A config is a few kilobytes. A file beyond this is more likely the weights.
_LARGEST_CONFIG = 16 << 20
# These name code to fetch: the model's own, or a kernel on the hub.
_CODE_KEYS = (
    "auto_map",
    "attn_implementation",
    "_attn_implementation",
    "experts_implementation",
    "_experts_implementation",
)


class Described(NamedTuple):
    config: Any  # without its quantisation
    quantisation: Any  # as the files have it, or None
    path: Path
    unused: dict[str, Any]  # those of the changes that are no settings of the config
    notes: list[str]


def describe(model: str, changes: dict[str, Any] | None = None, **fetching: Any) -> Described:
    """`model` is a hub name, a folder or a file, and `fetching` holds arguments such as `revision`."""
    path = _locate(model, fetching)
    given, notes = _read(path), []
    parts = [given, *(part for part in given.values() if isinstance(part, dict))]
    quantisations = [part.pop("quantization_config", None) for part in parts]
    for part in parts:
        for key in _CODE_KEYS:
            part.pop(key, None)
    model_type = given.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        given["model_type"] = _type_by_architecture(given, path)
        notes.append(f"transformers has no model type {model_type!r}; its architecture is {given['model_type']}'s.")
    with tempfile.TemporaryDirectory() as folder, failing_as(f"{path} is not a valid {given['model_type']} config"):
        Path(folder, "config.json").write_text(json.dumps(given))
        config, unused = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False, return_unused_kwargs=True, **changes or {}
        )
    if model_class(config) is None:
        raise ModelError(f"{path} is for {config.model_type}, of which transformers has no model that generates text")
    quantisation = next(filter(None, quantisations), None) or _model_optimizers_config(model, path, fetching)
    if isinstance(quantisation, dict) and "expert_dtype" in given:
        quantisation = {"expert_dtype": given["expert_dtype"]} | quantisation
    return Described(config, quantisation, path, {key: unused[key] for key in changes or {} if key in unused}, notes)


def _locate(model: str, fetching: dict[str, Any]) -> Path:
    path = Path(model).expanduser()
    if not model:
        raise ModelError("the model's name is empty")
    with failing_as(f"cannot look for {model}"):
        if path.is_dir():
            path /= fetching.get("subfolder") or ""
            if not (path / "config.json").exists():
                raise ModelError(f"the folder {path} has no config.json")
            return path / "config.json"
        if path.exists():
            return path
    if model.endswith(".json") or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise ModelError(f"there is no file or folder {model}")
    with failing_as(f"{model} is no file or folder, and its config.json could not be fetched from the hub"):
        return Path(transformers.utils.cached_file(model, "config.json", **fetching))


def _model_optimizers_config(model: str, config_path: Path, fetching: dict[str, Any]) -> dict[str, Any] | None:
    """NVIDIA's Model Optimizer may describe its work in a file of its own."""
    path = config_path.with_name("hf_quant_config.json")
    if not Path(model).expanduser().exists():
        # Few models have one. If it is needed and cannot be fetched, the load fails on the scales that it finds.
        with contextlib.suppress(OSError, LookupError):
            path = Path(transformers.utils.cached_file(model, path.name, **fetching))
    return {"quant_method": "modelopt"} | _read(path) if path.exists() else None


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
    except RecursionError:
        raise ModelError(f"{path} is nested too deeply for a config") from None
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not JSON: byte {error.start} is not {error.encoding} text") from None
    if not isinstance(given, dict):
        raise ModelError(f"{path} holds a {type(given).__name__}, where a config is a JSON object")
    return given


def _type_by_architecture(given: dict[str, Any], path: Path) -> str:
    """Some checkpoints, such as Kimi K2's, have a type of their own and the class of another."""
    names = given.get("architectures")
    for name in names if isinstance(names, list) else []:
        with failing_as(f"{path} names the architecture {name!r}, which transformers cannot import"):
            if config_class := getattr(getattr(transformers, str(name), None), "config_class", None):
                return config_class.model_type
    if "model_type" not in given:
        raise ModelError(f'{path} has no "model_type"')
    raise ModelError(
        f"{path} has model_type {given['model_type']!r}, unknown to transformers {transformers.__version__}"
    )


def model_class(config: Any) -> Any:
    for table in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in table:
            return table[type(config)]
    # Not every model is in a table.
    return getattr(transformers, type(config).__name__.replace("Config", "ForCausalLM"), None)
