"""Several datasets in fixed shares. csrc/order/mixture.h says how they take turns."""

import functools
import hashlib
from typing import TYPE_CHECKING, Any, NoReturn

from pyshard._contents import Contents
from pyshard._ignored import WarnsOfTransform

if TYPE_CHECKING:
    from pyshard._dataset import ShardDataset


class Mix(WarnsOfTransform):
    """What `mix` returns. Its samples are numbered through the sources in turn."""

    def __init__(self, sources: list["ShardDataset"], weights: list[int]) -> None:
        contents = [source._contents for source in sources]
        self._contents = functools.reduce(Contents.followed_by, contents)
        self._views = [each.view for each in contents]
        self._sizes = tuple(map(len, sources))
        self._weights = tuple(weights)
        self._num_threads = next(filter(None, (source._num_threads for source in sources)), None)

    def __len__(self) -> int:
        return sum(self._sizes)

    def __getitem__(self, index: Any) -> NoReturn:
        raise refusal("indexing, as a plain DataLoader does,")

    def __repr__(self) -> str:
        total = sum(self._weights)
        shares = ", ".join(
            f"{100 * weight / total:.4g}% from {size} samples"
            for size, weight in zip(self._sizes, self._weights, strict=True)
        )
        return f"mix({shares}; fields={self._contents.schema!r})"

    @property
    def _fingerprint(self) -> str:
        pairs = zip(self._views, self._weights, strict=True)
        text = "mix" + "".join(f" {view.fingerprint}:{weight}" for view, weight in pairs)
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def refusal(user: str) -> TypeError:
    return TypeError(
        f"{user} does not work on a mix; pass it to pyshard.Loader, or give the DataLoader a "
        "pyshard.IterableShardDataset of it"
    )
