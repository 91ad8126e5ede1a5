"""Opens the caches in which the processes of one machine share JPEG seek tables and pixels.

Note [Sample cache] in csrc/io/sample_cache.h explains how they are shared and freed.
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
_SMALL_IMAGE_BYTES = 32 * 32  # The number of entries allows for images of this size.

_seek_table_caches: "weakref.WeakValueDictionary[int, _core.SampleCache]"
_seek_table_caches = weakref.WeakValueDictionary()


def seek_table_cache(fingerprint: object, samples: int, tar_bytes: int) -> _core.SampleCache | None:
    """Return the cache for the seek tables of a set of shards, or None if they would not fit."""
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


def pixel_cache(identity: object, gigabytes: float) -> _core.SampleCache:
    """Return the cache for an image field. `identity` stands for all that its pixels depend on."""
    if (size := int(gigabytes * 1e9)) > (available := available_memory(of_machine=True)):
        raise ValueError(
            f"cache_gb={gigabytes:g} is more than the {available / 1e9:.1f} GB of memory that this "
            "job may use. Pass a smaller value; the cache then keeps as many images as fit"
        )
    return _core.SampleCache(_name("pixels", identity, size), size, size // _SMALL_IMAGE_BYTES // 4)


def _name(*parts: object) -> int:
    return int(digest([_core.__file__, *parts])[:16], 16)
