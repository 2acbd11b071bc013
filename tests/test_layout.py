import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {"ir": set(), "kernels": set(), "passes": {"ir"}, "lowering": {"ir", "kernels"}}


def imports(path):
    """The dotted names that a file imports, made absolute."""
    package = ["latentc", *path.relative_to(ROOT).parent.parts]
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


@pytest.mark.parametrize("folder", [*MAY_IMPORT, "latentc"])
def test_private_torch_modules_are_imported_in_one_place(folder):
    for path in (ROOT / folder).rglob("*.py"):
        private = [name for name in imports(path) if name[0] == "torch" and any(part[0] == "_" for part in name)]
        assert not private or path.name == "torch_internals.py", path
