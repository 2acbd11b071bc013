"""`latentc.from_pretrained`."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors

from .config import describe, model_class
from .errors import ModelError
from .files import is_scale, read_headers
from .quantizer import METHOD
from .schemes import recipes_of

_FETCHING = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# The loader takes these itself, although a config has them too.
_FOR_THE_LOADER = ("dtype", "torch_dtype", "quantization_config", "attn_implementation", "experts_implementation")


def from_pretrained(name_or_folder: str | os.PathLike[str], **kwargs: Any) -> Any:
    """The stock transformers model of a checkpoint, with quantised weights left packed as the files have them.

    `kwargs` are those of transformers' `from_pretrained`. Code that comes with the checkpoint is never run.
    """
    name, own_config = os.fspath(name_or_folder), kwargs.pop("config", None)
    kwargs.pop("trust_remote_code", None)
    wants_info = kwargs.pop("output_loading_info", False)
    fetching = {key: kwargs.pop(key) for key in _FETCHING if key in kwargs}
    settings = {key: kwargs.pop(key) for key in _FOR_THE_LOADER if key in kwargs}
    config, quantisation, path, unused, _ = describe(name, kwargs, **fetching)
    if own_config is not None:
        config, unused = type(own_config).from_dict(own_config.to_dict() | {"quantization_config": None}), kwargs
    if quantisation is not None:
        recipes_of(quantisation, path)
        if settings.get("quantization_config") is not None:
            raise ModelError(f"{name} is quantised already, so it takes no quantization_config")
        config.quantization_config = {
            "quant_method": METHOD,
            "published": quantisation,
            "key_mapping": unused.get("key_mapping"),
        }
    # By default transformers would put kernels from the hub into the model, which hide what they do from a compiler.
    arguments = {"use_kernels": False} | unused | settings | fetching
    source = os.fspath(
        Path(name).expanduser().parent if Path(name).expanduser().is_file() else os.path.expanduser(name)
    )
    try:
        model, info = model_class(config).from_pretrained(
            source, config=config, trust_remote_code=False, output_loading_info=True, **arguments
        )
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"the model.safetensors.index.json of {name} is not JSON in UTF-8: {error}") from None
    except (safetensors.SafetensorError, RuntimeError):
        # transformers does not say which file is damaged.
        read_headers(sorted(path.parent.glob("*.safetensors")))
        raise
    if quantisation is not None and info["missing_keys"]:
        raise ModelError(f"the checkpoint {name} lacks {min(info['missing_keys'])}")
    if quantisation is None and (scales := sorted(filter(is_scale, info["unexpected_keys"]))):
        raise ModelError(f"the checkpoint {name} has scales such as {scales[0]}, but {path} has no quantization_config")
    return (model, info) if wants_info else model
