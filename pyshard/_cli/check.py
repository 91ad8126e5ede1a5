"""Decode every sample, and list each bad shard and sample with the cause."""

import argparse
import contextlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyshard._base.checks import Ints
from pyshard._base.errors import ShardError, printable
from pyshard._base.formats import first_dot_rule, to_bytes
from pyshard._base.image_formats import is_image_extension
from pyshard._base.launch import default_threads
from pyshard._base.progress import Progress
from pyshard._cli.common import format_count
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.naming.resolver import Manifest, Tar, resolve

EXAMPLES = """examples:
  pyshard check 'laion/{00000..00999}.tar'
  pyshard check laion --json > report.json

The exit status is 1 if any shard or sample is bad. A sample that lacks a member is listed, but
does not count as bad.
"""

_MAX_INCOMPLETE_PRINTED = 10
_MAX_FIELDS_PRINTED = 20


class _Incomplete(NamedTuple):
    """The samples that lack a field which most other samples have, such as a caption."""

    field: str  # In the form that a dataset accepts, with alternatives as in "jpg;png".
    shards: ShardIndex
    samples: Ints


@dataclass
class _Report:
    shards: int
    samples: int
    warnings: list[ShardError]
    bad_shards: list[ShardError]
    bad_samples: list[ShardError]
    incomplete: list[_Incomplete]
    undecoded: dict[str, int]  # The number of members of each field that has no decoder.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing, because `pyshard check` has only the options that all commands share."""


def run(options: argparse.Namespace) -> int:
    report = _check(options)
    if options.json:
        print(json.dumps(_as_json(report), indent=1))
    else:
        for line in _lines(report):
            print(printable(line))
    return 1 if report.bad_shards or report.bad_samples else 0


def _check(options: argparse.Namespace) -> _Report:
    from pyshard._fields.value import decoding_field_class

    sources = resolve(options.shards, options.storage)
    indexes, bad_shards = _open(sources, options)
    if not bad_shards:
        options.storage.options.check_used(name for index in indexes for name in index.names)
    shards = len(bad_shards) + sum(len(index.names) for index in indexes)
    samples = sum(index.size for index in indexes)
    counts = sum((Counter(index.native.field_counts()) for index in indexes), Counter[str]())

    warnings = [doubt for index in indexes for doubt in index.doubts()]
    if field := _field_cut_from_key(counts, samples):
        warnings.append(ShardError(first_dot_rule(field)))
    bad_shards += [damage for index in indexes for damage in (*index.damage(), *index.copies())]
    incomplete = list(_incomplete_samples(indexes, counts, samples))
    undecoded = {
        name: n for name, n in sorted(counts.items()) if decoding_field_class(name) is None
    }

    bad_samples: list[ShardError] = []
    with Progress("Checking", samples, " samples", options.show) as progress:
        done = 0
        for index in indexes:
            for count, failures in _decode_all(index, options.threads or default_threads()):
                bad_samples += failures
                progress.set(done := done + count)
    return _Report(shards, samples, warnings, bad_shards, bad_samples, incomplete, undecoded)


def _open(
    sources: list[Tar | Manifest], options: argparse.Namespace
) -> tuple[list[ShardIndex], list[ShardError]]:
    """Index the shards that can be opened, and return an error for each one that cannot.

    One bad shard fails the whole list, so the list is bisected to find the bad ones.
    """
    try:
        return [ShardIndex(sources, options.storage, options.threads, options.show)], []
    except ShardError as error:
        if len(sources) == 1:
            return [], [error]
    first, second = (
        _open(half, options)
        for half in (sources[: len(sources) // 2], sources[len(sources) // 2 :])
    )
    return first[0] + second[0], first[1] + second[1]


def _field_cut_from_key(counts: Counter[str], samples: int) -> str | None:
    """Return a field name that suggests a stray dot in the tar's file names, or None.

    A file name is split at its first dot, so v1.2.jpg is the field "2.jpg" of the sample "v1". A
    field with a dot is suspect if it has digits before its extension, or if fewer than half of the
    samples have it.
    """
    for field, count in sorted(counts.items()):
        stem = field.removesuffix(".gz").rpartition(".")[0]
        if stem and (re.search(r"\d", stem) or count < samples / 2):
            return field
    return None


def _incomplete_samples(
    indexes: list[ShardIndex], counts: Counter[str], samples: int
) -> Iterator[_Incomplete]:
    """Yield the samples that lack a type of file, such as txt, which at least half of them have.

    Extensions such as jpg and png count as one field, unless there are more images than samples.
    """
    groups = defaultdict(list)
    for field in sorted(counts):
        stem, _, extension = field.removesuffix(".gz").rpartition(".")
        groups[stem, is_image_extension(extension) or extension].append(field)
    for fields in groups.values():
        are_alternatives = sum(counts[field] for field in fields) <= samples
        for names in [fields] if are_alternatives else [[field] for field in fields]:
            if samples / 2 <= sum(counts[name] for name in names) < samples:
                for index in indexes:
                    lacking = index.native.samples_lacking([list(map(to_bytes, names))])
                    yield _Incomplete(";".join(names), index, lacking)


def _decode_all(index: ShardIndex, threads: int) -> Iterator[tuple[int, list[ShardError]]]:
    """Decode every member of every sample, and yield each batch's size and decoding errors."""
    # These modules import torch, which some other commands do not need.
    from pyshard._engine.batch import Batch
    from pyshard._engine.stream import stream_batches
    from pyshard._fields.schema import Schema
    from pyshard._order.order import sequential_plans
    from pyshard._order.plans import plan_for_indices
    from pyshard._table.binding import Binding
    from pyshard._table.selection import Whole
    from pyshard._table.table import Table

    schema = Schema.of_members(index.native.field_counts(), only_checks=True)
    binding = Binding(index, schema, None, drops_missing=False, replaces_bad=True)
    table = Table([binding], Whole(index.size, index.fingerprint))

    def failures_of(batch: Batch) -> list[ShardError]:
        try:
            return list(batch.failures().values())
        except ShardError as error:  # A failed read stops the whole batch, so retry each sample.
            if len(indices := batch.plan.indices) == 1:
                return [error.with_traceback(None)]
        alone = (
            Batch(table, plan_for_indices(index, (), False)) for index in indices.reshape(-1, 1)
        )
        return [error for batch in alone for error in failures_of(batch)]

    # The batches are small, because they hold images at their full size.
    plans = sequential_plans(index.size, max(8, 2 * threads))
    with contextlib.closing(stream_batches(table, plans, failures_of, threads=threads)) as stream:
        yield from ((len(result.plan.indices), result.value) for result in stream)


def _as_json(report: _Report) -> dict[str, Any]:
    return {
        "shards": report.shards,
        "samples": report.samples,
        "bad_shards": [{"shard": e.shard, "cause": e.cause} for e in report.bad_shards],
        "bad_samples": [
            {"shard": e.shard, "key": e.key, "cause": e.cause} for e in report.bad_samples
        ],
        "warnings": [{"shard": e.shard, "cause": e.cause} for e in report.warnings],
        "incomplete_samples": [
            {"shard": e.shard, "key": e.key, "lacks": e.cause}
            for field, index, samples in report.incomplete
            for e in (index.error(sample, field) for sample in samples.tolist())
        ],
        "not_judged": report.undecoded,
    }


def _lines(report: _Report) -> Iterator[str]:
    yield from (f"warning: {error}" for error in report.warnings)
    yield from (f"bad shard: {error}" for error in report.bad_shards)
    yield from (f"bad sample: {error}" for error in report.bad_samples)
    missing = Counter[str]()
    for field, index, samples in report.incomplete:
        missing[field] += len(samples)
        for sample in samples[:_MAX_INCOMPLETE_PRINTED].tolist():
            yield f"incomplete: {index.error(sample, f'it has no {field}')}"
    for field, count in missing.items():
        yield (
            f"{field} is missing from {format_count(count, 'sample')}. A dataset that reads this "
            'field needs on_missing="drop", or a default= for the field.'
        )
    if report.undecoded:
        names = [f"{name} ({count:,})" for name, count in report.undecoded.items()]
        more = ", ..." if len(names) > _MAX_FIELDS_PRINTED else ""
        yield f"read, but not decoded: {', '.join(names[:_MAX_FIELDS_PRINTED])}{more}"
    yield (
        f"{format_count(report.samples, 'sample')} in {format_count(report.shards, 'shard')}: "
        f"{format_count(len(report.bad_shards), 'bad shard')}, "
        f"{format_count(len(report.bad_samples), 'bad sample')}"
        + (f", {format_count(missing.total(), 'missing member')}" if missing else "")
    )
