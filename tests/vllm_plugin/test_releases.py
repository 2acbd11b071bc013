import importlib
import importlib.metadata
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PACKAGE = "latentc.integrations.vllm"


@pytest.mark.parametrize("release", ["0.23.0", "0.24.0", "0.24.1+cu130", "0.30.0", "0.35.0", "0.36.0", "0.37.0"])
def test_the_extra_installs_just_the_releases_that_the_backend_takes(release, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (extra,) = map(Requirement, project["optional-dependencies"]["vllm"])
    monkeypatch.setattr(importlib.metadata, "version", lambda name: release)
    for module in (PACKAGE, f"{PACKAGE}.releases"):
        monkeypatch.setitem(sys.modules, module, None)
        del sys.modules[module]
    if release in extra.specifier:
        assert importlib.import_module(PACKAGE).RELEASE.has_indexer_module == release.startswith("0.24")
    else:
        with pytest.raises(RuntimeError, match=f"does not support vLLM {release}; install one of 0.24, 0.35, 0.36"):
            importlib.import_module(PACKAGE)
