"""How the package is imported and named."""

import shutil
from pathlib import Path

import pytest

import pyshard
from shards import run


@pytest.mark.parametrize("module", [pyshard, pyshard.transforms], ids=lambda m: m.__name__)
def test_public_classes_bear_their_public_path(module):
    values = [getattr(module, name) for name in module.__all__]
    assert {v.__module__ for v in values if isinstance(v, type)} == {module.__name__}


def test_a_checkout_borrows_the_installed_extension(tmp_path):
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(pyshard.__file__).parent, tmp_path / "pyshard", ignore=unbuilt)
    script = "import pyshard; print(pyshard.__file__, pyshard.build_info()['version'])"
    printed = run("-c", script, cwd=tmp_path).stdout.split()
    assert printed == [str(tmp_path / "pyshard" / "__init__.py"), pyshard.__version__]
