"""Measures people's own transforms in pyshard, beside webdataset with the very same object."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from bench.contenders import earlier, pillow_simd
from bench.data.task import COLUMNS, Task
from bench.harness.imports import is_installed
from bench.harness.isolation import MeasurementError, Server
from bench.harness.options import chosen_workloads, common_parser, output_folder, positive
from bench.harness.summary import (
    against_earlier,
    alternated,
    median_ratio,
    medians,
    new_report,
    not_run,
    publish,
)
from bench.suites.recipes import tables
from bench.suites.recipes.rows import PEERS, RECIPES, Recipe

PROBES = "bench.suites.recipes.probes"


def parse_arguments() -> argparse.Namespace:
    parser = common_parser(__doc__, workloads=("imagenet", "laion", "megapixels"))
    add = parser.add_argument
    add(
        "--recipes",
        "--transforms",
        nargs="+",
        choices=RECIPES,
        default=list(RECIPES),
        help="which to run",
    )
    add("--threads", type=positive, default=2, help="webdataset's workers, and each loader's CPUs")
    add("--batch-size", type=positive, default=16, help="of every loader")
    add("--install-pillow-simd", action="store_true", help="build it in the work folder, once")
    earlier.add_option(parser)
    return parser.parse_args()


def packages_of(recipe: Recipe) -> list[str]:
    return [module.partition(".")[0] for module in recipe.needs]


def why_skipped(recipe: Recipe, args: argparse.Namespace) -> str | None:
    for package in ("torchvision", "webdataset", *packages_of(recipe)):
        if not is_installed(package):
            return f"{package} is not installed"
    if not args.shards and recipe.workload not in args.workloads:
        return f"--workloads leaves out {recipe.workload}"
    return None


def compare(
    servers: Mapping[str, Server], name: str, task: Task, args: argparse.Namespace
) -> dict[str, Any]:
    """A loader that fails is left out of the later rounds, and of the figures."""
    rounds: dict[str, list[dict[str, float]]] = {loader: [] for loader in servers}
    for number in range(args.rounds):
        for loader in alternated(list(rounds), number):
            try:
                figures = servers[loader].call(
                    f"{PROBES}:measure", loader, RECIPES[name], task, args.seconds
                )
            except MeasurementError as error:
                tqdm.write(f"{loader} failed on {name}: {error}", file=sys.stderr)
                del rounds[loader]
            else:
                rounds[loader].append(figures)

    speeds = {loader: [figures["images_per_s"] for figures in rounds[loader]] for loader in rounds}
    peers = [peer for peer in PEERS if peer in rounds]
    best = max(peers, key=lambda peer: statistics.median(speeds[peer]), default=None)
    has_earlier = "pyshard" in rounds and "earlier" in rounds
    return {
        "recipe": name,
        "workload": task.workload.name,
        "failed": [loader for loader in servers if loader not in rounds],
        "median": {loader: medians(rounds[loader]) for loader in rounds},
        "best_peer": best,
        "against_webdataset": {
            loader: median_ratio(speeds[loader], speeds[best])
            for loader in rounds
            if best and loader not in PEERS
        },
        "against_earlier": against_earlier(rounds["pyshard"], rounds["earlier"])
        if has_earlier
        else None,
        "rounds": rounds,
    }


def main() -> None:
    args = parse_arguments()
    if args.install_pillow_simd:
        pillow_simd.install(args.work_dir)
    skipped = {name: why for name in args.recipes if (why := why_skipped(RECIPES[name], args))}
    recipes = {name: RECIPES[name] for name in args.recipes if name not in skipped}
    if not recipes:
        sys.exit(not_run(skipped))
    args.workloads = list(dict.fromkeys(recipe.workload for recipe in recipes.values()))
    modules = [module for recipe in recipes.values() for module in recipe.needs]
    packages = [package for recipe in recipes.values() for package in packages_of(recipe)]

    with contextlib.ExitStack() as stack:
        folders = {"pyshard": None} | ({"earlier": args.earlier} if args.earlier else {})
        if (simd := pillow_simd.packages_folder(args.work_dir)).exists():
            folders["pillow-simd"] = simd
        builds = {
            build: stack.enter_context(
                Server(PROBES, timeout_s=args.timeout, packages=folder, optional=modules)
            )
            for build, folder in folders.items()
        }
        workloads = {
            workload.name: replace(workload, batch_size=args.batch_size)
            for workload in chosen_workloads(args, workers=args.threads)
        }
        report = new_report(
            list(workloads.values()),
            threads=args.threads,
            rounds=args.rounds,
            seconds=args.seconds,
            batch_size=args.batch_size,
        )
        if args.earlier:
            earlier.verify(builds["earlier"], args.earlier)
        report["versions"] = {
            build: server.call(f"{PROBES}:versions", packages, simd=build == "pillow-simd")
            for build, server in builds.items()
        }
        report["skipped"] = skipped
        report["results"] = []
        servers = builds | {"webdataset": builds["pyshard"]}
        for name, recipe in tqdm(recipes.items(), unit="recipe", disable=None):
            workload = workloads["custom" if args.shards else recipe.workload]
            task = Task(workload, COLUMNS["train-float32"], args.threads)
            report["results"].append(compare(servers, name, task, args))
    publish(output_folder(args), "recipes", report, tables.sections(report))
