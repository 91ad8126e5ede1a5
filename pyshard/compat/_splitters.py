"""Values for nodesplitter= and workersplitter=. They are only names: pyshard deals samples."""

from typing import Any, NoReturn


def split_by_node(src: Any, group: Any = None) -> NoReturn:
    """Each rank gets its own share of the samples."""
    raise _called("split_by_node", "nodesplitter")


def single_node_only(src: Any, group: Any = None) -> NoReturn:
    """The default, which here splits as `split_by_node` does."""
    raise _called("single_node_only", "nodesplitter")


def split_by_worker(src: Any) -> NoReturn:
    """Each DataLoader worker gets its own share of the rank's samples."""
    raise _called("split_by_worker", "workersplitter")


def splits_ranks(nodesplitter: object, workersplitter: object, resampled: bool) -> bool:
    """Check both. Resampled streams differ between ranks and workers even with no splitter."""
    if nodesplitter not in (split_by_node, single_node_only, None):
        raise ValueError(
            f"nodesplitter must be pyshard.compat's split_by_node or None, not {nodesplitter!r}; "
            "for a split of your own, use pyshard.Loader(rank=..., world_size=...)"
        )
    if workersplitter is not split_by_worker and not (workersplitter is None and resampled):
        raise ValueError(
            f"workersplitter must be pyshard.compat's split_by_worker, not {workersplitter!r}; "
            "pyshard always deals the samples to the workers, so leave it out"
        )
    return resampled or nodesplitter is not None


def _called(name: str, argument: str) -> TypeError:
    return TypeError(
        f"pyshard deals samples, not shards, so {name} cannot be called; "
        f"pass it as WebDataset(urls, {argument}={name})"
    )
