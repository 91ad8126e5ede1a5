"""How the package is imported and named."""

import ast
import shutil
from pathlib import Path

import pytest

import pyshard
from shards import run


@pytest.mark.parametrize("module", [pyshard, pyshard.transforms], ids=lambda m: m.__name__)
def test_public_classes_bear_their_public_path(module):
    values = [getattr(module, name) for name in module.__all__]
    assert {v.__module__ for v in values if isinstance(v, type)} == {module.__name__}


def foreign_private_names(source, folder):
    """The private names that a file takes from the modules of pyshard's other folders."""
    nodes, imported = list(ast.walk(ast.parse(source))), set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            package, *modules = (node.module or "").split(".")
            if package == "pyshard" and modules and modules[0] != folder:
                imported.update(alias.asname or alias.name for alias in node.names)
                yield from (alias.name for alias in node.names if alias.name.startswith("_"))
    for node in nodes:
        is_imported = isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in imported
        if is_imported and node.attr.startswith("_") and not node.attr.endswith("__"):
            yield node.attr


def test_no_folder_imports_another_folders_private_names():
    """Ruff's rule for private imports does not look at imports within one package."""
    violations = "from pyshard._base import launch, _a; launch._b"
    assert list(foreign_private_names(violations, "_index")) == ["_a", "_b"]
    root = Path(pyshard.__file__).parent
    for path in root.rglob("*.py"):
        folder = path.relative_to(root).parts[0].removesuffix(".py")
        assert list(foreign_private_names(path.read_bytes(), folder)) == [], path


def test_a_checkout_borrows_the_installed_extension(tmp_path):
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(pyshard.__file__).parent, tmp_path / "pyshard", ignore=unbuilt)
    script = "import pyshard; print(pyshard.__file__, pyshard.build_info()['version'])"
    printed = run("-c", script, cwd=tmp_path).stdout.split()
    assert printed == [str(tmp_path / "pyshard" / "__init__.py"), pyshard.__version__]
