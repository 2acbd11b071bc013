import ast
import graphlib
import importlib
import re
from collections import Counter
from pathlib import Path

import pytest

import latentc
from latentc.moved import MOVED

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {"ir": set(), "kernels": {"ir"}, "passes": {"ir"}, "lowering": {"ir", "kernels"}}


SOURCES = [path for folder in (*MAY_IMPORT, "latentc") for path in (ROOT / folder).rglob("*.py")]


def module_of(path):
    return ["latentc", *(part for part in path.relative_to(ROOT).with_suffix("").parts if part != "latentc")]


def imports(path):
    """The dotted names that a file imports, made absolute."""
    package = module_of(path.with_name("module.py"))[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


def test_kernels_does_not_shadow_the_package_that_transformers_imports():
    assert not (ROOT / "kernels" / "__init__.py").exists()


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_one_way(layer):
    assert (ROOT / "latentc" / layer).readlink() == Path("..", layer)
    for path in (ROOT / layer).rglob("*.py"):
        for name in imports(path):
            assert name[0] != "transformers", path
            assert name[0] != "latentc" or name[1] in {layer, *MAY_IMPORT[layer]}, path


def test_the_runtime_knows_no_pass_and_the_ir_runs_no_collective():
    for path in (ROOT / "latentc" / "runtime").rglob("*.py"):
        assert not [name for name in imports(path) if name[1:2] in (["passes"], ["driver"])], path
    for path in (ROOT / "ir").rglob("*.py"):
        assert not [name for name in imports(path) if name[:2] == ["torch", "distributed"]], path


def test_no_modules_import_each_other_in_a_circle():
    modules = {".".join(module_of(path)): path for path in SOURCES}
    needs = {
        module: {".".join(name[:end]) for name in imports(path) for end in (-1, None)} & modules.keys()
        for module, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(modules)


def test_private_calls_are_in_the_two_internals_modules():
    for path in (path for path in SOURCES if not path.stem.endswith("_internals")):
        for name in imports(path):
            assert name[0] != "torch" or not any(part[0] == "_" for part in name), path
            assert name[0] != "triton" or name[1:2] in ([], ["language"], ["experimental"]), path
        used = [ast.unparse(node) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]
        assert not [name for name in used if re.match(r"(torch|triton|aten|fx|dist)(\.\w+)*\._[^_]", name)], path


def test_no_two_classes_share_a_name():
    names = Counter(name for path in SOURCES for name in re.findall(r"^class ([A-Z]\w+)", path.read_text(), re.M))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("old", MOVED)
def test_import_paths_of_earlier_releases(old):
    assert importlib.import_module(old) is importlib.import_module(MOVED[old])
    assert callable(latentc.explain) and latentc.report.Report is latentc.Report


def test_the_benchmarks_import():
    for path in (ROOT / "benchmarks").glob("[!_]*.py"):
        if path.stem not in ("chart", "vllm_load", "vllm_worker"):  # these need matplotlib or vLLM
            assert importlib.import_module(f"benchmarks.{path.stem}").__doc__
