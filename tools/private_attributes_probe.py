"""Deliberate violations, which the plugin in private_attributes.py must report. Nothing runs this.

Strict mypy rejects an ignore comment that is not needed, so it fails if the plugin misses one.
"""

from pyshard._base.launch import Ranks


def use_private_attributes(ranks: Ranks) -> None:
    print(ranks._of_parent)  # type: ignore[private-attribute]
    ranks._of_job()  # type: ignore[private-attribute]
    print(Ranks._of_parent)  # type: ignore[private-attribute]
    Ranks._of_job(ranks)  # type: ignore[private-attribute]
