"""Prints docs/reference/api.md, from the docstrings of the installed package."""

import inspect
import operator
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import pyshard

OPENING = """# Python API

Any name that is not here, in [Transforms](transforms.md) or in [`pyshard.compat`](compat.md) is
private. The examples read [the demo data](../tutorial.md#1-get-some-shards), after:

```python
import torch

import pyshard
from pyshard import transforms as T
```

<!-- Written from the docstrings, by `python tools/write_api.py > docs/reference/api.md`. -->"""
GROUPS = {
    "Datasets": "ShardDataset mix Mix weighted Weighted buckets Buckets packed Packed",
    "Loading": "Loader Blocks IterableShardDataset ShardSampler collate",
    "Fields that read a file": "Image Images Mask Boxes Size Text Label Json Array Bytes",
    "Fields for audio and video": "Audio Video Duration",
    "Fields from elsewhere": "Column Joined",
    "Fields that describe a sample": "Key Index Seed Valid Geometry",
    "Frameworks": "lightning.ShardDataModule accelerate.prepare ray.read_shards",
    "Writing, errors and the build": "Writer ShardError ReadError build_info",
}
ONLY_TYPES = "Buckets", "Mix", "Packed", "Weighted"


def call_of(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    bare = inspect.Signature([p for p in parameters if p.name not in ("self", "cls")])
    call = name + re.sub(r"=(<[^>]*>|\('(jpg|mp4|flac)'[^)]*\))", "=...", str(bare))
    return f"```text\n{textwrap.fill(call, 88, subsequent_indent='    ')}\n```"


def text_of(documented: Any) -> str:
    """A docstring as Markdown, with its arguments in a list and its example last."""
    text = inspect.cleandoc(documented.__doc__ or "").replace("``", "`")
    text, _, example = text.partition("\n\nExample:\n")
    text = text.replace("Args:\n", "").replace("Attributes:\n", "Attributes:\n\n")
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^        ", "  ", text, flags=re.MULTILINE)
    text = re.sub(r"docs/reference/([\w-]+)\.md", r"[Remote storage](\1.md)", text)
    return text + f"\n\n```python\n{textwrap.dedent(example)}\n```" * bool(example)


def section(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    if name not in ONLY_TYPES:
        yield call_of(name, value)
    yield text_of(value)
    for member, method in vars(value).items() if inspect.isclass(value) else ():
        method = getattr(method, "__func__", method)  # A classmethod's.
        if not member.startswith("_") and inspect.isfunction(method) and method.__doc__:
            yield f"#### {name.rpartition('.')[2]}.{member}"
            yield call_of(member, method)
            yield text_of(method)


def page() -> str:
    parts = [OPENING]
    for title, names in GROUPS.items():
        parts.append(f"## {title}")
        for name in names.split():
            parts += section(name, operator.attrgetter(name)(pyshard))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
