"""Run through Lightning's own DDP launcher. Each rank writes down what it was given."""

import json
import sys
from pathlib import Path

import lightning.pytorch as package
from lightning_parts import progress_bar, recorder, trainer

import pyshard
from ordering import LABELS, WAYS, labels, make, valid_labels
from pyshard.lightning import ShardDataModule


def main(ranks, batch_size):
    data = ShardDataModule(
        "shards", LABELS, batch_size=batch_size, drop_last=True, val_shards="val"
    )
    dataset = pyshard.ShardDataset("val", LABELS)
    loaders = {way: make(way, dataset, 2)[0] for way in WAYS}
    model, bar = recorder(package), progress_bar(package)
    run = trainer(package, bar, devices=ranks, strategy="ddp", max_epochs=1)
    run.fit(model, data)
    report = {
        "train": labels(model.seen["train"]),
        "val": valid_labels(model.seen["val"]),
        "shown": bar.shown if run.is_global_zero else None,
        "weight": model.weight.item(),
    }
    for way, loader in loaders.items():
        model = recorder(package)
        trainer(package, devices=ranks, strategy="ddp", max_epochs=1).fit(model, loader)
        report[way] = valid_labels(model.seen["train"])
    Path(f"rank{run.global_rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
