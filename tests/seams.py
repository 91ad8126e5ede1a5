"""The only place where the tests name private parts of pyshard.

Test public behaviour if you can. A seam is for injecting a fault, for shrinking a constant to keep
a test quick, or for observing the extension. Read one as `seams.NAME`, and replace it with `patch`.
Seams are looked up on use, so one that has moved fails just the tests that need it.

This module does not import torch. A script can import it if it runs with `env=seams.importable()`.
"""

import functools
import os
import pkgutil
import threading
from pathlib import Path

# A function is listed under the module that calls it, since that is where a patch takes effect.
LOCATIONS = {
    # The extension and the command line
    "core": "pyshard:_core",
    "main": "pyshard._cli:main",
    # Constants
    "CGROUP_FOLDER": "pyshard._base.launch:_CGROUPS",
    "CGROUP_MEMBERSHIP_FILE": "pyshard._base.launch:_MEMBERSHIP",
    "CHECKED_PUBLISHED_SHARDS": "pyshard._index.published:_MAX_CHECKED_SHARDS",
    "CLAIM_EXPIRY_SECONDS": "pyshard._storage.cache:_CLAIM_EXPIRY_SECONDS",
    "CREDENTIAL_RENEWAL_SECONDS": "pyshard._storage.stores.cloud:_RENEWAL_SECONDS",
    "CSV_BLOCK_CHARACTERS": "pyshard._tabular.delimited:_CSV_BLOCK_CHARACTERS",
    "FILTER_BATCH_SIZE": "pyshard._computed.chunks:_MAX_BATCH_SIZE",
    "FILTER_CHUNK_SIZE": "pyshard._computed.chunks:_CHUNK_UNIT",
    "FILTER_IMAGE_BATCH_SIZE": "pyshard._computed.chunks:_MAX_IMAGE_BATCH_SIZE",
    "FIRST_RETRY_PAUSE_SECONDS": "pyshard._storage.stores.store:_FIRST_PAUSE_SECONDS",
    "JSON_BLOCK_BYTES": "pyshard._tabular.json_tables:_JSON_BLOCK_BYTES",
    "JSON_SAMPLE_ROWS": "pyshard._tabular.json_tables:_JSON_SAMPLE_ROWS",
    "KEY_CHUNK_SIZE": "pyshard._index.keys:CHUNK_SIZE",
    "LARGE_GIL_SHARE": "pyshard._engine.stream:_LARGE_GIL_SHARE",
    "MAX_AUDIO_VALUES": "pyshard._fields.audio:MAX_VALUES",
    "MAX_BATCHES_AHEAD": "pyshard._engine.read_ahead:_MAX_BATCHES_AHEAD",
    "MAX_BATCH_TRIES": "pyshard._engine.stream:_MAX_BATCH_TRIES",
    "MAX_BYTES_AHEAD": "pyshard._engine.stream:_MAX_BYTES_AHEAD",
    "MAX_CLIP_BYTES": "pyshard._fields.video:MAX_CLIP_BYTES",
    "MAX_CSV_ROW_BYTES": "pyshard._tabular.delimited:_MAX_ROW_BYTES",
    "MAX_JSON_BYTES": "pyshard._fields.decoding:JSON_BYTES_LIMIT",
    "MAX_UNPACKED_MEMBER_BYTES": "pyshard._fields.decoding:UNPACKED_MEMBER_LIMIT",
    "MAX_VIDEO_FRAMES": "pyshard._fields.video:MAX_FILE_FRAMES",
    "SLOW_PYTHON_WARNING_SECONDS": "pyshard._engine.stream:_SLOW_PYTHON_WARNING_SECONDS",
    "TABLE_CHUNK_ROWS": "pyshard._tabular.files:CHUNK_ROWS",
    "TABLE_EXPANSION_ALLOWANCE": "pyshard._tabular.files:_EXPANSION_ALLOWANCE",
    "UNPACK_GROWTH_FLOOR_BYTES": "pyshard._storage.file_types:GROWTH_FLOOR_BYTES",
    "WITHOUT_RANGES_SECONDS": "pyshard._storage.stores.store:_WITHOUT_RANGES_SECONDS",
    # Fields and transforms
    "Field": "pyshard._fields.field:Field",
    "FieldReader": "pyshard._fields.field:FieldReader",
    "Stack": "pyshard._fields.field:Stack",
    "ValueField": "pyshard._fields.value:ValueField",
    "ImageKind": "pyshard.transforms._images:ImageKind",
    "compile_image_transform": "pyshard._fields.image:compile_transform",
    "compile_mask_transform": "pyshard.transforms._motion:compile_remaining",
    "json_probe": "pyshard._core:json_probe",
    # Tables
    "read_table_column": "pyshard._tabular.formats:read_column",
    "table_spawning_popen": "pyshard._tabular.columns:get_spawning_popen",
    # Filters and values
    "compute_values": "pyshard._computed.values:Values._compute_chunk",
    "settings_digest": "pyshard._computed.digests:settings_digest",
    "spot_check": "pyshard._computed.chunks:ChunkedComputation._spot_check",
    # Order and loading
    "CancelledError": "pyshard._base.errors:CancelledError",
    "DataError": "pyshard._base.errors:DataError",
    "Order": "pyshard._order.order:Order",
    "EpochOffset": "pyshard._order.plans:EpochOffset",
    "Ranks": "pyshard._base.launch:Ranks",
    "Stats": "pyshard._engine.stream:Stats",
    "Timings": "pyshard._engine.batch:Timings",
    "conversion_factors": "pyshard._engine.delivery:_factors",
    "copy_stream": "pyshard._engine.delivery:_copy_stream",
    "cpus_for_workers": "pyshard._loading.loader:rank_cpus",
    "default_threads": "pyshard._base.launch:default_threads",
    "first_epochs": "pyshard._order.position:_first_epochs",
    "iterable_module": "pyshard._loading:iterable",
    "wait_for_batch": "pyshard._engine.prefetch:ThreadProducer.wait",
    # Indexes and caches
    "SeekTables": "pyshard._index.shard_index:SeekTables",
    "ShardIndex": "pyshard._index.shard_index:ShardIndex",
    "add_index_segment": "pyshard._index.catalog:Catalog._add",
    "cache_digest": "pyshard._storage.cache:digest",
    "Cache": "pyshard._storage.cache:Cache",
    "flush_unpacked_shard": "pyshard._storage.cache:flush_to_disk",
    "lock_ledger": "pyshard._storage.disk_cache.ledger:locked",
    "lock_partial_file": "pyshard._storage.cache:hold",
    "partial_file_beside": "pyshard._storage.cache:temporary_beside",
    # Remote storage
    "RequestError": "pyshard._storage.stores.store:RequestError",
    "RetryPolicy": "pyshard._storage.stores.store:RetryPolicy",
    "Storage": "pyshard._storage.storage:Storage",
    "bucket_settings": "pyshard._storage.stores.credentials:settings_for",
    "bucket_url": "pyshard._storage.stores.credentials:bucket_url",
    "resolve_shard_names": "pyshard._storage.naming.resolver:resolve",
    "retry_clock": "pyshard._storage.stores.store:time",
    "retry_loop": "pyshard._storage.stores.store:RetryPolicy.retry",
    "socket_timeout": "pyshard._storage.options:stall_timeout",
    "seek_table_limit": "pyshard._index.sample_cache:_MAX_SEEK_TABLE_BYTES",
    # Writing
    "tar_header": "pyshard._writing.shards:_tar_header",
    "write_to_shard": "pyshard._writing.shards:_write_all",
}


class MissingSeam(BaseException):
    """Not an Exception, so that neither the package nor `pytest.raises(Exception)` absorbs it."""


def _locate(name):
    """The module or class that holds a seam, and the attribute's name."""
    module, _, path = LOCATIONS[name].partition(":")
    *parents, attribute = path.split(".")
    try:
        owner = functools.reduce(getattr, parents, pkgutil.resolve_name(f"{module}:"))
        if not hasattr(owner, attribute):
            pkgutil.resolve_name(f"{module}.{path}:")  # A submodule that is not imported yet.
    except (ImportError, AttributeError) as error:
        message = f"The seam {name} is no longer at {LOCATIONS[name]}. Update tests/seams.py."
        raise MissingSeam(message) from error
    return owner, attribute


def _get(name):
    return getattr(*_locate(name))


def __getattr__(name):
    if name not in LOCATIONS:
        raise AttributeError(f"there is no seam called {name!r}")
    return _get(name)


def patch(monkeypatch, **values):
    """Replace seams until the end of the test."""
    for name, value in values.items():
        monkeypatch.setattr(*_locate(name), value)


def patch_process(**values):
    """Replace seams permanently. This is for scripts."""
    for name, value in values.items():
        setattr(*_locate(name), value)


def importable():
    """The environment variables with which a child process can import this module."""
    paths = os.environ.get("PYTHONPATH"), str(Path(__file__).parent)
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def record_native(monkeypatch, class_name):
    """A list that collects the objects of one of the extension's classes as they are created."""
    core, created = _get("core"), []
    create = getattr(core, class_name)

    def record(*arguments):
        created.append(instance := create(*arguments))
        return instance

    monkeypatch.setattr(core, class_name, record)
    return created


def tolerate_slow_replies(monkeypatch):
    """Let a short `timeout_seconds` limit only the retries, and not the wait for each reply.

    Otherwise a healthy request fails whenever a busy machine delays the test's server.
    """
    patch(monkeypatch, socket_timeout=lambda timeout_seconds: 30.0)


# The functions below use private attributes, and raise AttributeError if those have moved.


def _index_of(dataset):
    return dataset._table.bindings[0].index


def native_index(dataset):
    return _index_of(dataset).native


def index_segment_count(dataset):
    return len({entry.segment for entry in _index_of(dataset).opened.entries})


def is_known_to_ascend(dataset):
    return dataset._table.selection.ascending


def has_key_table(dataset):
    """True if the dataset has built its lookup table of all keys."""
    return "key_hashes" in vars(dataset._table)


def columns_in_memory(field):
    """The names of the columns that a `Column` holds of a table that was passed as an object."""
    return list(field._table._columns)


def buffer_pool_count(loader):
    return len(loader._maker.memory._pools)


def has_unused_state(iterable_dataset):
    """True until a worker has consumed the state that was loaded."""
    return iterable_dataset._position.unused_state is not None


def remove_shared_keys_option(field):
    """Make the field look like one from a release that did not have this option."""
    del field._allows_shared_keys


def native_share(size, *, rank, world_size, epoch, consumed, **options):
    """One rank's samples of an epoch, for a dataset that may be too large to create."""
    order = _get("Order")(range(size), ranks=_get("Ranks")(rank, world_size), **options)
    return order.plans(_get("EpochOffset")(epoch, consumed)).share


def native_pipeline(transform):
    """The compiled form of a transform, for RGB images."""
    return _get("compile_image_transform")(transform, _get("ImageKind")(3), False).pipeline()


def shard_reader(shards, storage_options):
    """A function from a remote shard's number to its bytes. It does not import torch."""
    storage = _get("Storage")(storage_options, _get("Cache")(None))
    index = _get("ShardIndex")(_get("resolve_shard_names")(shards, storage), storage)

    def read(number):
        remote = index.remote(number)
        [data] = storage.read_each(remote, [(0, remote.size)], threading.Event())
        return bytes(data)

    return read
