"""Opens the shared-memory caches of decoded pixels and JPEG seek tables, one set per machine.

A seek table lists places inside a JPEG where decoding can start, which makes crops faster.
Note [Sample cache] in csrc/io/sample_cache.h explains how the caches are shared and freed.
"""

import weakref

from pyshard import _core
from pyshard._base.launch import available_memory
from pyshard._storage.cache import digest

_MAX_SEEK_TABLE_BYTES = 4 << 30  # For all datasets of a process.
_SHARE_OF_MEMORY = 1 / 20
# A seek table's usual and largest share of its JPEG's bytes, and what the cache adds to each.
_USUAL_SHARE, _LARGEST_SHARE, _BYTES_PER_ENTRY = 0.026, 0.03, 48
_IMAGES_PER_SAMPLE = 2  # The number of entries allows for this many.
_SMALL_ENTRY_BYTES = 1024  # The number of entries allows for grey images of 28 x 28.

_seek_table_caches: "weakref.WeakValueDictionary[int, _core.SampleCache]"
_seek_table_caches = weakref.WeakValueDictionary()


def seek_table_cache(fingerprint: object, samples: int, tar_bytes: int) -> _core.SampleCache | None:
    """Return the shared cache of JPEG seek tables for some shards, or None if it would not fit.

    A seek table lists places inside a JPEG where decoding can start, which makes crops faster.
    """
    name = _name("seek tables", fingerprint)
    if (cache := _seek_table_caches.get(name)) is not None:
        return cache
    limit = min(_MAX_SEEK_TABLE_BYTES, int(available_memory() * _SHARE_OF_MEMORY))
    room = limit - sum(other.capacity for other in list(_seek_table_caches.values()))
    entries = samples * _IMAGES_PER_SAMPLE
    if tar_bytes * _USUAL_SHARE + entries * _BYTES_PER_ENTRY > room:
        return None
    size = min(int(tar_bytes * _LARGEST_SHARE) + entries * _BYTES_PER_ENTRY, room)
    cache = _seek_table_caches[name] = _core.SampleCache(name, size, entries)
    return cache


class PixelCache:
    """The cache of decoded images for `Image(cache_gb=...)`.

    All copies of the field, and all datasets that use it, share the cache.
    """

    def __init__(self, gigabytes: float) -> None:
        self.gigabytes = gigabytes
        self._first_dataset: object = None  # It keeps the cache apart from those of unrelated jobs.
        self._opened: tuple[int, _core.SampleCache] | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_opened": None}

    def open(self, dataset: object, settings: object) -> _core.SampleCache:
        """Return the shared memory that holds the decoded images, creating it if necessary.

        `settings` must identify everything that the pixels depend on, other than the image file.
        """
        size = int(self.gigabytes * 1e9)
        self._first_dataset = self._first_dataset or dataset
        name = _name("pixels", self._first_dataset, settings, size)
        if self._opened is None or self._opened[0] != name:
            if size > (available := available_memory(of_machine=True)):
                raise ValueError(
                    f"cache_gb={self.gigabytes:g} is more than the {available / 1e9:.1f} GB of "
                    "memory that this job may use. Pass a smaller value; the cache then keeps as "
                    "many images as fit"
                )
            self._opened = name, _core.SampleCache(name, size, size // _SMALL_ENTRY_BYTES)
        return self._opened[1]


def _name(*parts: object) -> int:
    return int(digest([_core.__file__, *parts])[:16], 16)
