"""Run on two ranks by torchrun. Each framework trains whole, and again from checkpoints."""

import collections
import itertools
import json
import math
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import torch.distributed.nn  # Before the group is made: see examples/imagenet_ddp.py.
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from lightning_parts import trainer
from torch.utils.data import DataLoader

import pyshard
from ordering import flat, labels, make, take, valid_labels
from pyshard import compat
from pyshard import transforms as T
from pyshard.accelerate import prepare
from pyshard.lightning import ShardDataModule
from shards import documented

BATCH, EPOCHS, ACCUMULATE = 3, 2, 2
IMAGE = pyshard.Image(transform=[T.RandomResizedCrop(4), T.ToTensor()])
FIELDS = {"image": IMAGE, "label": "cls", "valid": pyshard.Valid()}


def arrangements():
    """Each has 5 steps in an epoch, the last of them short."""
    dataset = pyshard.ShardDataset("shards", FIELDS)
    parts = dataset.subset(range(20)), dataset.subset(range(20, 25))
    return {
        "plain": dataset,
        "mix": pyshard.mix(parts, [1, 1]),
        "buckets": pyshard.buckets(dataset, [n % 5 < 3 for n in range(25)]),
    }


def evaluation_sets():
    dataset = pyshard.ShardDataset("val", FIELDS)
    return {"plain": dataset, "buckets": pyshard.buckets(dataset, [n % 3 for n in range(19)])}


class Model(torch.nn.Module):
    """Its weights depend on every pixel and on the order of the steps."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.dropout = torch.nn.Linear(48, 1), torch.nn.Dropout(dropout)

    def forward(self, image, label, valid=None):
        guess = self.linear(self.dropout(image.flatten(1)))[:, 0]
        return {"loss": (guess - label / 25).square().mean(), "logits": guess}


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def with_accelerate(name, data, checkpoint=None, skip=False):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATE)
    loader = prepare(accelerator, pyshard.Loader(data, BATCH, shuffle=True))
    model = Model(dropout=0.5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    updates = EPOCHS * math.ceil(len(loader) / ACCUMULATE)
    scheduler = torch.optim.lr_scheduler.PolynomialLR(
        optimizer, updates * accelerator.num_processes
    )
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    step, synced, rates = checkpoint or 0, [], []
    if checkpoint:
        accelerator.load_state(f"accelerate/{name}/{checkpoint}")
    for _ in range(step // len(loader), EPOCHS):
        for batch in accelerator.skip_first_batches(loader, step % len(loader)) if skip else loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            step += 1
            synced.append(accelerator.sync_gradients)
            rates.append(scheduler.get_last_lr()[0])
            if accelerator.sync_gradients and not checkpoint:
                accelerator.save_state(f"accelerate/{name}/{step}")
    accelerator.wait_for_everyone()
    return {"weights": weights(model), "synced": synced, "rates": rates}


def accelerate_report():
    report = {}
    for name, data in arrangements().items():
        whole = with_accelerate(name, data)
        resumed = [with_accelerate(name, data, step) for step in (2, 5, 7)]
        resumed.append(with_accelerate(name, data, 7, skip=True))
        report[name] = {**whole, "resumed": [run["weights"] for run in resumed]}
    accelerator = Accelerator(cpu=True)
    report["evaluated"] = {
        name: flat(
            accelerator.gather_for_metrics(batch["label"]).tolist()
            for batch in prepare(accelerator, pyshard.Loader(data, BATCH))
        )
        for name, data in evaluation_sets().items()
    }
    return report


def bare_accelerate_report():
    # With dispatching, only rank 0 would raise, and rank 1 would wait for its batches.
    configuration = DataLoaderConfiguration(dispatch_batches=False)
    accelerator = Accelerator(cpu=True, dataloader_config=configuration)
    dataset = pyshard.ShardDataset("shards", {"label": "cls"})

    def webdataset():
        samples = compat.WebDataset("shards").decode().to_tuple("cls")
        return DataLoader(samples.map(lambda sample: {"label": sample[0]}), 1)

    def without_skipping(loader):
        return accelerator.skip_first_batches(loader, 0)

    cases = {
        "loader": (accelerator.prepare, make("loader", dataset, 1)[0]),
        "map": (accelerator.prepare, DataLoader(dataset, 1, collate_fn=pyshard.collate)),
        "compat": (accelerator.prepare, webdataset()),
        "unprepared compat": (iter, webdataset()),
    }
    for way in ("iterable", "sampler"):
        unsplit = make(way, dataset, 1, rank=0, world_size=1)[0]
        cases[way] = accelerator.prepare, make(way, dataset, 1)[0]
        cases[f"unsplit {way}"] = accelerator.prepare, unsplit
        cases[f"unprepared {way}"] = without_skipping, make(way, dataset, 1)[0]
    report = {}
    for name, (wrap, loader) in cases.items():
        try:
            report[name] = flat(labels(wrap(loader)))
        except ValueError as error:
            report[name] = str(error)
    return report


def trainer_report():
    shard_trainer = documented("how-to/frameworks.md", "class ShardTrainer")["ShardTrainer"]

    def make_trainer(kind, name, data=None, **options):
        arguments = transformers.TrainingArguments(
            f"trainer/{name}",
            use_cpu=True,
            ddp_backend="gloo",
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            gradient_accumulation_steps=ACCUMULATE,
            num_train_epochs=EPOCHS,
            learning_rate=0.02,
            label_names=["label"],
            remove_unused_columns=False,
            disable_tqdm=True,
            **options,
        )
        return kind(Model(dropout=0.5), arguments, pyshard.collate, data)

    report = {}
    for name, data in arrangements().items():
        whole = make_trainer(shard_trainer, name, data, save_steps=1)
        whole.train()
        report[name] = {"weights": weights(whole.model), "resumed": []}
        last = whole.state.global_step
        for update in (1, last // 2, last - 1):
            resumed = make_trainer(shard_trainer, name, data, save_strategy="no")
            resumed.train(f"trainer/{name}/checkpoint-{update}")
            report[name]["resumed"].append(weights(resumed.model))
    report["evaluated"] = {
        name: whole.predict(data).label_ids.tolist() for name, data in evaluation_sets().items()
    }
    center = pyshard.Image(transform=[T.CenterCrop(4), T.ToTensor()])
    fixed = pyshard.ShardDataset("val", {"image": center, "label": "cls"})
    report["losses"] = [
        make_trainer(kind, "losses").evaluate(fixed)["eval_loss"]
        for kind in (shard_trainer, transformers.Trainer)
    ]
    return report


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.seen = Model(), collections.defaultdict(list)

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def validation_step(self, batch):
        self.seen["plain"].append(batch)

    def test_step(self, batch):
        self.seen["buckets"].append(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)
        updates = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, updates)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def lightning_report():
    def fit(data, *callbacks, **resume):
        sets = ShardDataModule.from_datasets(data, *evaluation_sets().values(), batch_size=BATCH)
        options = {"devices": 2, "strategy": "ddp", "max_epochs": EPOCHS}
        module, run = Module(), trainer(lightning.pytorch, *callbacks, **options)
        run.fit(module, sets, **resume)
        return module, run, sets

    report = {}
    for name, data in arrangements().items():
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            f"lightning/{name}", "{step}", save_top_k=-1, every_n_train_steps=1
        )
        module, run, sets = fit(data, saving)
        resumed = [fit(data, ckpt_path=f"lightning/{name}/step={n}.ckpt")[0] for n in (2, 5, 7)]
        report[name] = {"weights": weights(module), "resumed": list(map(weights, resumed))}
        report[name]["last rate"] = run.optimizers[0].param_groups[0]["lr"]
    module.seen.clear()
    run.validate(module, sets, verbose=False)
    run.test(module, sets, verbose=False)
    report["evaluated"] = {
        name: everyones(valid_labels(batches)) for name, batches in module.seen.items()
    }
    return report


def fabric_report():
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()

    def fit(name, data, checkpoint=None):
        loader = pyshard.Loader(data, BATCH, shuffle=True, device=fabric.device)
        model = Model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
        model, optimizer = fabric.setup(model, optimizer)
        state = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}
        if checkpoint:
            fabric.load(f"fabric/{name}/{checkpoint}.ckpt", state)
        for _ in range(state["step"] // len(loader), EPOCHS):
            for batch in loader:
                fabric.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
                state["step"] += 1
                if not checkpoint:
                    fabric.save(f"fabric/{name}/{state['step']}.ckpt", state)
        return weights(model)

    report = {
        name: {"weights": fit(name, data), "resumed": [fit(name, data, n) for n in (2, 5, 7)]}
        for name, data in arrangements().items()
    }
    report["evaluated"] = {}
    for name, data in evaluation_sets().items():
        batches = pyshard.Loader(data, BATCH, device=fabric.device)
        report["evaluated"][name] = valid_labels(map(fabric.all_gather, batches))
    return report


def sharded_fabric_report():
    """The batches after a checkpoint, and those of a loader that the manual's recipe resumes."""
    try:
        from lightning.fabric.strategies import ModelParallelStrategy
        from torch.distributed.fsdp import fully_shard
    except ImportError:
        return None
    recipe = documented("how-to/frameworks.md", "def resume(")
    strategy = ModelParallelStrategy(
        lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), 2, 1
    )
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()

    def parts():
        model = fabric.setup(Model())
        optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.02))
        return model, optimizer, pyshard.Loader(arrangements()["plain"], BATCH, shuffle=True)

    model, optimizer, loader = parts()
    take(batches := iter(loader), 2)
    recipe["save"](fabric, "sharded", model, optimizer, loader=loader)
    model, optimizer, resumed = parts()
    recipe["resume"](fabric, "sharded", model, optimizer, loader=resumed)
    return {"is sharded": Path("sharded").is_dir(), "rest": [labels(batches), labels(resumed)]}


def disagreement_report():
    """The frameworks give the loaders their ranks, which must not switch the comparison off."""
    data, rank = arrangements()["plain"], dist.get_rank()
    module = ShardDataModule.from_datasets(data, batch_size=1, seed=10 + rank)
    module.trainer = trainer(lightning.pytorch, devices=2, strategy="ddp")
    module.trainer.strategy.set_world_ranks()
    loaders = {
        "accelerate": prepare(
            Accelerator(cpu=True), pyshard.Loader(data, 1, shuffle=True, seed=20 + rank)
        ),
        "lightning": module.train_dataloader(),
    }
    report = {}
    for turn, (name, loader) in itertools.product(range(2), loaders.items()):
        try:
            take(loader, 5 * (turn == rank))
        except ValueError as error:
            report[name] = str(error)
        dist.barrier()
    return report


def everyones(values):
    dist.all_gather_object(gathered := [None, None], values)
    return flat(gathered)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    report = {
        "accelerate": accelerate_report(),
        "bare accelerate": bare_accelerate_report(),
        "trainer": trainer_report(),
        "lightning": lightning_report(),
        "fabric": fabric_report(),
        "sharded fabric": sharded_fabric_report(),
        "disagreement": disagreement_report(),
    }
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()
