"""Prints docs/api.md, from the docstrings of the installed package."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import pyshard
import pyshard.accelerate
from pyshard.lightning import ShardDataModule

OPENING = """# API reference

`python tools/write_api.py > docs/api.md` writes this page from the docstrings. The steps of
`pyshard.transforms` are in [Transforms](transforms.md), and `pyshard.compat` is in
[Migration](migration.md). Any other name is private."""
ONLY_TYPES = "Buckets", "Mix", "Weighted"
FIRST = ["ShardDataset", "Loader", "IterableShardDataset", "ShardSampler", "Blocks", "mix"]


def call_of(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    bare = inspect.Signature([p for p in parameters if p.name not in ("self", "cls")])
    return f"`{name}{re.sub(r'=<[^>]*>', '=...', str(bare))}`"


def text_of(documented: Any) -> str:
    """A docstring as Markdown, with its arguments in a list."""
    text = inspect.cleandoc(documented.__doc__ or "").replace("``", "`")
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^        ", "  ", text, flags=re.MULTILINE)


def section(name: str, value: Any) -> Iterator[str]:
    yield f"## {name}"
    if name not in ONLY_TYPES:
        yield call_of(name, value)
    yield text_of(value) + " Do not make one yourself." * (name in ONLY_TYPES)
    for member, method in vars(value).items() if inspect.isclass(value) else ():
        method = getattr(method, "__func__", method)  # A classmethod's.
        if not member.startswith("_") and inspect.isfunction(method) and method.__doc__:
            yield f"{call_of('.' + member, method)}\n{text_of(method)}"


def page() -> str:
    rest = sorted(
        set(pyshard.__all__) - {*FIRST, "__version__", "transforms"}, key=lambda n: (n.lower(), n)
    )
    public = {name: getattr(pyshard, name) for name in FIRST + rest}
    public["lightning.ShardDataModule"] = ShardDataModule
    public["accelerate.prepare"] = pyshard.accelerate.prepare
    parts = [part for name, value in public.items() for part in section(name, value)]
    return "\n\n".join([OPENING, *parts]) + "\n"


if __name__ == "__main__":
    print(page(), end="")
