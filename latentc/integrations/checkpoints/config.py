"""Reads a model's config, without running any code that came with it."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from .errors import ModelError, failing_as

# A config is a few kilobytes. A file beyond this is more likely the weights.
_LARGEST_CONFIG = 16 << 20
_DEEPEST_NESTING = 32
# These name what to fetch: the model's own code, a kernel on the hub, or another config.
_FETCHING_KEY = re.compile(r"auto_map|_?(attn|experts)_implementation(_internal)?|configuration_files")
# transformers makes a Python object for each of these, so an absurd count would take hours, or all the memory.
_MOST_OF = {
    r"(n|num)_(\w+_)?layers?|(en|de)coder_layers|depth|\w+_iters": 1 << 10,
    r"(n|num)_(\w+_)?experts": 1 << 16,
    r"num_labels": 1 << 20,
    # A kernel's source grows with these.
    r"\w+_lora_rank|(\w+_)?head_dim": 1 << 14,
}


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
    for part in _objects_in(given, path):
        for key in list(filter(_FETCHING_KEY.fullmatch, part)):
            del part[key]
        _check_settings(part, path)
    model_type = given.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        given["model_type"] = _type_by_architecture(given, path)
        notes.append(f"transformers has no model type {model_type!r}; its architecture is {given['model_type']}'s.")
    with tempfile.TemporaryDirectory() as folder, failing_as(f"{path} is not a valid {given['model_type']} config"):
        Path(folder, "config.json").write_text(json.dumps(given))
        config, unused = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False, return_unused_kwargs=True, **changes or {}
        )
    with failing_as(f"{path} is for {config.model_type}, whose model transformers cannot import"):
        generates_text = model_class(config) is not None
    if not generates_text:
        raise ModelError(f"{path} is for {config.model_type}, of which transformers has no model that generates text")
    quantisation = next(filter(None, quantisations), None) or _model_optimizers_config(model, path, fetching)
    if isinstance(quantisation, dict) and "expert_dtype" in given:
        quantisation = {"expert_dtype": given["expert_dtype"]} | quantisation
    return Described(config, quantisation, path, {key: unused[key] for key in changes or {} if key in unused}, notes)


def _objects_in(given: Any, path: Path, depth: int = 0) -> Iterator[dict[str, Any]]:
    """The config and its sub-configs, at any depth."""
    if depth > _DEEPEST_NESTING:
        raise ModelError(f"{path} is nested too deeply for a config")
    if isinstance(given, dict):
        yield given
    for part in given.values() if isinstance(given, dict) else given if isinstance(given, list) else ():
        yield from _objects_in(part, path, depth + 1)


def _check_settings(part: dict[str, Any], path: Path) -> None:
    for key, count in part.items():
        for pattern, most in _MOST_OF.items():
            if type(count) is int and count > most and re.fullmatch(pattern, key):
                raise ModelError(f"{path} has {key} {count}, and more than {most:,} cannot be right")
    if type(layers := part.get("num_hidden_layers")) is int and layers < 0:
        raise ModelError(f"{path} has num_hidden_layers {layers}, which is negative")
    if part.get("backbone") and not part.get("backbone_config") and _may_have_a_backbone(part.get("model_type")):
        raise ModelError(f"{path} names a backbone, which transformers would look up on the hub")


def _may_have_a_backbone(model_type: Any) -> bool:
    is_known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    return is_known and "backbone_config" in transformers.CONFIG_MAPPING[model_type].sub_configs


def _locate(model: str, fetching: dict[str, Any]) -> Path:
    if not model:
        raise ModelError("the model's name is empty")
    with failing_as(f"cannot look for {model}"):
        path = Path(model).expanduser()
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
    except ValueError:
        raise ModelError(f"{path} has a number of thousands of digits") from None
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
