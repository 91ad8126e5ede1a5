"""Decode everything, and list each bad shard and sample with its cause."""

import argparse
import json
from collections import Counter

from pyshard._base.cpus import default_threads
from pyshard._base.errors import ShardError, printable
from pyshard._base.progress import Progress
from pyshard._cli.wording import counted
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.names import Manifest, Tar, resolve

EXAMPLES = """examples:
  pyshard check 'laion/{00000..00999}.tar'
  pyshard check laion --json > report.json

The exit status is 1 if anything is bad. A sample that lacks a member is listed, but is not bad.
"""
_GAPS_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes only the shared ones."""


def run(options: argparse.Namespace) -> int:
    # They import torch, which some other commands do without.
    from pyshard._datasets.audit import audit
    from pyshard._datasets.survey import Survey

    threads = options.threads or default_threads()
    sources = resolve(options.shards, options.storage)
    indexes, bad_shards = _open(sources, options)
    if not bad_shards:
        options.storage.options.check_used(name for index in indexes for name in index.names)
    shards = len(bad_shards) + sum(len(index.names) for index in indexes)
    samples = sum(index.size for index in indexes)
    warnings = [doubt for index in indexes for doubt in index.doubts()]
    bad_shards += [damage for index in indexes for damage in (*index.damage(), *index.copies())]
    survey = Survey(indexes)
    warnings += survey.doubts()
    gaps, unjudged = list(survey.gaps()), survey.unjudged()
    bad_samples: list[ShardError] = []
    with Progress("Checking", samples, " samples", options.show) as progress:
        done = 0
        for index in indexes:
            for count, failures in audit(index, threads):
                bad_samples += failures
                progress.set(done := done + count)

    if options.json:
        report = {
            "shards": shards,
            "samples": samples,
            "bad_shards": [{"shard": e.shard, "cause": e.cause} for e in bad_shards],
            "bad_samples": [
                {"shard": e.shard, "key": e.key, "cause": e.cause} for e in bad_samples
            ],
            "warnings": [{"shard": e.shard, "cause": e.cause} for e in warnings],
            "incomplete_samples": [
                {"shard": e.shard, "key": e.key, "lacks": e.cause}
                for field, index, samples in gaps
                for e in (index.error(sample, field) for sample in samples.tolist())
            ],
            "not_judged": unjudged,
        }
        print(json.dumps(report, indent=1))
    else:
        kinds = {"warning": warnings, "bad shard": bad_shards, "bad sample": bad_samples}
        for kind, errors in kinds.items():
            for error in errors:
                print(printable(f"{kind}: {error}"))
        for field, index, lacking in gaps:
            for sample in lacking[:_GAPS_SHOWN].tolist():
                print(printable(f"incomplete: {index.error(sample, f'it has no {field}')}"))
        lacks = Counter[str]()
        for gap in gaps:
            lacks[gap.field] += len(gap.samples)
        for field, count in lacks.items():
            print(
                f"{printable(field)} is missing from {counted(count, 'sample')}, which a dataset "
                'with that field refuses without on_missing="drop" or a default='
            )
        if unjudged:
            names = ", ".join(f"{name} ({n:,})" for name, n in list(unjudged.items())[:20])
            print(f"read, but not judged: {printable(names)}{', ...' * (len(unjudged) > 20)}")
        print(
            f"{counted(samples, 'sample')} in {counted(shards, 'shard')}: "
            f"{counted(len(bad_shards), 'bad shard')}, {counted(len(bad_samples), 'bad sample')}"
            + f", {counted(lacks.total(), 'missing member')}"
            * bool(lacks)
        )
    return 1 if bad_shards or bad_samples else 0


def _open(
    sources: list[Tar | Manifest], options: argparse.Namespace
) -> tuple[list[ShardIndex], list[ShardError]]:
    """Index all that can be. Halving the list finds the shards that cannot even be opened."""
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
