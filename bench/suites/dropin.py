"""Runs the same pipelines on webdataset and on pyshard.compat, and compares their CPU time.

The time is for all processes: the consumer and two workers. Each pipeline shuffles its samples,
takes a random crop, and yields normalised float32 batches with captions.
"""

from __future__ import annotations

import importlib
import itertools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import functional

from bench.data.task import BATCH_SIZE, CROP, MEAN, SHUFFLE_BUFFER, STD
from bench.harness.isolation import Server
from bench.harness.options import chosen_workloads, common_parser, output_folder
from bench.harness.summary import alternated, median_ratio, medians, new_report, publish, table
from bench.harness.usage import cpu_seconds
from pyshard import transforms as T

WORKERS = 2
PACKAGES = "webdataset", "pyshard.compat"
PREPROCESS = transforms.Compose(
    [
        transforms.RandomResizedCrop(CROP),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
)

Pipeline = Callable[[Any, list[str]], Iterable[Any]]


def _samples(wds: Any, shards: list[str]) -> Any:
    # The stream is endless, so that the workers start only once.
    dataset = wds.WebDataset(shards, shardshuffle=len(shards)).repeat()
    return (
        dataset.shuffle(SHUFFLE_BUFFER, initial=SHUFFLE_BUFFER).decode("pil").to_tuple("jpg", "txt")
    )


def chained(wds: Any, shards: list[str], transform: Any = PREPROCESS) -> Any:
    dataset = _samples(wds, shards).map_tuple(transform, None).batched(BATCH_SIZE)
    return wds.WebLoader(dataset, batch_size=None, num_workers=WORKERS)


def plain_loader(wds: Any, shards: list[str]) -> Any:
    dataset = _samples(wds, shards).map_tuple(PREPROCESS, None)
    return DataLoader(dataset, BATCH_SIZE, num_workers=WORKERS)


def staged(wds: Any, shards: list[str], reader: Any = None) -> Any:
    dataset = wds.DataPipeline(
        wds.ResampledShards(shards),
        reader or wds.tarfile_to_samples(handler=wds.warn_and_continue),
        wds.shuffle(SHUFFLE_BUFFER, initial=SHUFFLE_BUFFER),
        wds.select(lambda sample: "txt" in sample and "jpg" in sample),
        wds.decode("pilrgb", handler=wds.warn_and_continue),
        wds.rename(image="jpg;png", text="txt"),
        wds.map_dict(image=PREPROCESS),
        wds.to_tuple("image", "text"),
        wds.batched(BATCH_SIZE, partial=False),
    )
    return wds.WebLoader(dataset, batch_size=None, num_workers=WORKERS)


def own_reader(wds: Any, shards: list[str]) -> Any:
    tars = wds.tariterators

    def read(urls: Iterable[Any]) -> Iterator[dict[str, Any]]:
        files = filter(None, tars.tar_file_expander(tars.url_opener(urls)))
        named = ((*tars.base_plus_ext(file["fname"]), file["data"]) for file in files)
        for key, members in itertools.groupby(named, lambda member: member[0]):
            yield {"__key__": key, **{extension: data for _, extension, data in members}}

    return staged(wds, shards, read)


NATIVE_PREPROCESS = T.Compose(PREPROCESS)
FLOATS_FIRST = transforms.Compose(
    [
        transforms.ToTensor(),
        transforms.Resize(CROP, antialias=True),
        transforms.RandomCrop(CROP),
        transforms.Normalize(MEAN, STD),
    ]
)


def in_a_function(wds: Any, shards: list[str], ours: Any = PREPROCESS, theirs: Any = None) -> Any:
    transform = theirs if theirs and wds.__name__ == "webdataset" else ours
    dataset = _samples(wds, shards).map(lambda sample: (transform(sample[0]), sample[1]))
    return wds.WebLoader(dataset.batched(BATCH_SIZE), batch_size=None, num_workers=WORKERS)


def call_by_call(image: Any) -> Any:
    image = functional.resize(image, CROP)
    image = functional.crop(image, *transforms.RandomCrop.get_params(image, (CROP, CROP)))
    return functional.normalize(functional.to_tensor(image), MEAN, STD)


PIPELINES: dict[str, Pipeline] = {
    "WebDataset with chained calls, in a WebLoader": chained,
    "DataPipeline with ResampledShards, select and map_dict": staged,
    "The same, behind a reader built on tariterators": own_reader,
    "Single samples, batched by a plain DataLoader": plain_loader,
    "A torchvision Compose inside map(lambda ...)": in_a_function,
    "The same, wrapped once in T.Compose": partial(
        in_a_function, ours=NATIVE_PREPROCESS, theirs=PREPROCESS
    ),
    "resize, crop, to_tensor and normalize, one by one": partial(in_a_function, ours=call_by_call),
    "ToTensor first, then Resize and a crop": partial(chained, transform=FLOATS_FIRST),
}


def measure(name: str, package: str, shards: list[str], seconds: float) -> dict[str, float]:
    warnings.simplefilter("ignore")
    batches = iter(PIPELINES[name](importlib.import_module(package), shards))
    for _ in range(6 * WORKERS):  # The shuffle buffers fill, and the batch memory is first used.
        next(batches)
    count, start, cpu_start = 0, time.perf_counter(), cpu_seconds()
    while (elapsed := time.perf_counter() - start) < seconds or not count:
        count += sum(len(next(batches)[0]) for _ in range(WORKERS))
    return {"images_per_s": count / elapsed, "cpu_ms": 1e3 * (cpu_seconds() - cpu_start) / count}


def main() -> None:
    parser = common_parser(__doc__, shards=False, workloads=["laion"])
    parser.add_argument("--only", default="", metavar="TEXT", help="part of the pipelines' names")
    parser.set_defaults(seconds=4.0)
    args = parser.parse_args()

    (workload,) = chosen_workloads(args, workers=WORKERS)
    names = [name for name in PIPELINES if args.only in name]
    rounds: dict[str, dict[str, list[Any]]] = {n: {p: [] for p in PACKAGES} for n in names}
    with Server(__name__, timeout_s=args.timeout, optional=PACKAGES) as server:
        for number, name in itertools.product(range(args.rounds), names):
            for package in alternated(list(PACKAGES), number):
                arguments = name, package, list(workload.shards), args.seconds
                rounds[name][package].append(server.call(f"{__name__}:measure", *arguments))

    rows = []
    for name, by_package in rounds.items():
        theirs, ours = by_package.values()
        cpu = median_ratio((f["cpu_ms"] for f in theirs), (f["cpu_ms"] for f in ours))
        rate = median_ratio((f["images_per_s"] for f in ours), (f["images_per_s"] for f in theirs))
        times = (f"{medians(each)['cpu_ms']:.2f}" for each in (theirs, ours))
        rows.append([name, *times, f"{cpu:.1f}x", f"{rate:.1f}x"])
    report = {**new_report([workload], rounds=args.rounds), "rounds": rounds}
    header = ["Pipeline", *PACKAGES, "Less CPU time", "More images a second"]
    publish(
        output_folder(args), "dropin", report, [table("CPU milliseconds a sample", header, rows)]
    )
