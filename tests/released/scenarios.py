"""What a release is asked to store, and how its results are summed up.

make.py runs this under a release, and test_released.py under the present code. So it uses only
public names, and an entry is never changed once a release has stored its result.
"""

import argparse
import contextlib
import enum
import functools
import hashlib
import importlib
import inspect
from unittest import mock

import numpy as np
import PIL.Image
import torch

import pyshard
from pyshard import transforms as T

BATCH_SIZE = 4
MODULES = "pyshard", "pyshard.transforms", "pyshard.compat", "pyshard.lightning"


def dataset(packed):
    steps = [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.PILToTensor()]
    fields = {"key": pyshard.Key(), "image": pyshard.Image(transform=steps), "label": "cls"}
    return pyshard.ShardDataset(packed / "index" / "pyshard-index.json", fields)


def _halves(data):
    return data.split([0.25, 0.75], seed=1)


# Each gives what to load from the packed folder's dataset, and has the options of the order.
ORDERS = {
    "in order": (lambda data: data, {"shuffle": False}),
    "shuffled": (lambda data: data, {"shuffle": True, "seed": 7}),
    "drop_last": (lambda data: data, {"shuffle": True, "drop_last": True}),
    "blocks": (lambda data: data, {"shuffle": pyshard.Blocks(run=3, window=2)}),
    "default blocks": (lambda data: data, {"shuffle": pyshard.Blocks()}),
    "short epochs": (lambda data: data, {"shuffle": True, "samples_per_epoch": 26}),
    "long epochs": (lambda data: data, {"shuffle": True, "samples_per_epoch": 50}),
    "split by sample": (lambda data: _halves(data)[1], {"shuffle": True}),
    "split by shard": (lambda data: data.split([0.7, 0.3], by="shard")[0], {"shuffle": True}),
    "subset": (lambda data: data.subset(range(40, 10, -1)), {"shuffle": True}),
    "filter": (lambda data: data.filter(lambda label: label != 1, "cls"), {"shuffle": True}),
    "sum": (lambda data: _halves(data)[0] + data, {"shuffle": True}),
    "mix": (lambda data: pyshard.mix(_halves(data), [2, 1]), {"shuffle": True}),
    "mix in blocks": (
        lambda data: pyshard.mix(data.split([0.5, 0.5], seed=None), [1, 3]),
        {"shuffle": pyshard.Blocks(run=2, window=3)},
    ),
}


def loader(packed, name, rank, world_size, kind=pyshard.Loader):
    view, options = ORDERS[name]
    size = BATCH_SIZE // world_size
    return kind(view(dataset(packed)), size, rank=rank, world_size=world_size, **options)


def lines(batches):
    """A line for each sample: its key, its label and a hash of its pixels."""
    return [
        f"{key} {label} {summary(image)}"
        for batch in batches
        for key, label, image in zip(batch["key"], batch["label"], batch["image"], strict=True)
    ]


def summary(value):
    """Plain values for JSON. Floats, whose last bit may depend on the CPU, are summed."""
    if isinstance(value, PIL.Image.Image):
        value = torch.from_numpy(np.array(value))
    if isinstance(value, dict):
        return {name: summary(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(summary, value))
    if not isinstance(value, torch.Tensor):
        return repr(value)
    kind = f"{value.dtype}{list(value.shape)}"
    if not value.is_floating_point():
        digest = hashlib.sha256(kind.encode() + value.contiguous().numpy().tobytes())
        return digest.hexdigest()[:12]
    weights = torch.arange(value.numel(), dtype=torch.double).sin()
    return [kind, float(value.double().flatten() @ weights) / value.numel() ** 0.5]


def steps():
    """Every step that takes a PIL image, with arguments other than its defaults."""
    return [
        T.RGB(),
        T.CenterCrop((20, 30)),
        T.ColorJitter(0.4, (0.5, 0.9), 0.3, 0.1),
        T.Compose([T.Resize(20), T.PILToTensor(), T.ConvertImageDtype(torch.float16)]),
        T.Compose([T.ToImage(), T.ToDtype(torch.float32, scale=True), T.ToPureTensor()]),
        T.Compose([T.ToTensor(), T.Normalize([0.4, 0.5, 0.6], 0.25, inplace=True)]),
        T.Compose([T.ToTensor(), T.RandomErasing(1, (0.1, 0.2), (0.5, 2), value=[1, 0, 0.5])]),
        T.GaussianBlur((3, 5), (0.5, 1.5)),
        T.Grayscale(3),
        T.Pad((1, 2, 3, 4), (9, 8, 7)),
        T.RandAugment(3, 7, 21, T.InterpolationMode.BILINEAR, 128),
        T.RandomApply([T.Grayscale(3), T.RandomVerticalFlip(1)], 0.7),
        T.RandomCrop(60, 2, pad_if_needed=True, padding_mode="reflect"),
        T.RandomGrayscale(0.6),
        T.RandomHorizontalFlip(0.6),
        T.RandomResizedCrop((16, 24), (0.2, 0.9), (0.5, 2), "bicubic"),
        T.RandomSolarize(100, 0.8),
        T.RandomVerticalFlip(0.6),
        T.Resize(30, T.InterpolationMode.LANCZOS, max_size=33),
        T.TrivialAugmentWide(11, fill=(1, 2, 3)),
        T.Views([[T.RandomResizedCrop(16), T.ToTensor()], T.CenterCrop(8)]),
    ]


def fields():
    """Every field, for the members of loose.tar."""
    grey = PIL.Image.new("RGB", (9, 7), (90, 100, 110))
    return {
        "plain image": pyshard.Image(),
        "image": pyshard.Image(
            "png;jpg",
            transform=[T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ToTensor()],
            mode="L",
            exif_orientation=True,
            background="white",
            reducing_gap=2.0,
            max_pixels=10**6,
            channels_last=True,
        ),
        "absent image": pyshard.Image("webp", transform=T.Resize((4, 5)), default=grey),
        "image in Python": pyshard.Image(transform=[T.Resize(8), np.array, np.shape], native=False),
        "geometry": pyshard.Geometry("image"),
        "text": pyshard.Text(encoding="cp1252", transform=str.upper),
        "absent text": pyshard.Text("caption", default="none"),
        "label": pyshard.Label(),
        "json": pyshard.Json(),
        "box": pyshard.Json(path="boxes.0", dtype=torch.float32, default=[0, 0]),
        "array": pyshard.Array(),
        "absent array": pyshard.Array("latent.npy", default=[1, 2]),
        "bytes": pyshard.Bytes("cls", transform=len),
        "key": pyshard.Key(),
        "valid": pyshard.Valid(),
    }


def hyperparameters():
    """What a checkpoint may hold."""
    return {
        "steps": steps(),
        "fields": fields(),
        "shuffle": pyshard.Blocks(run=2, window=3, lanes=2),
        "collate_fn": functools.partial(pyshard.collate, as_list=[1]),
        "interpolation": T.InterpolationMode.BICUBIC,
        "error": pyshard.ShardError("cause", "a.tar", "key"),
    }


def results_of(held, folder):
    """What the `hyperparameters` do."""

    def batch(fields, **options):
        data = pyshard.ShardDataset(folder / "loose.tar", fields)
        return summary(next(iter(pyshard.Loader(data, 3, **options))))

    with PIL.Image.open(folder / "picture.png") as image:
        called = []
        for step in held["steps"]:
            torch.manual_seed(1)
            called.append(summary(step(image)))
    error = held["error"]
    return {
        "steps in a field": [
            batch([pyshard.Image(transform=step, native=True)]) for step in held["steps"]
        ],
        "steps when called": called,
        "fields": batch(held["fields"]),
        "options": batch(["txt", "cls"], shuffle=held["shuffle"], collate_fn=held["collate_fn"]),
        "interpolation": held["interpolation"] is T.InterpolationMode.BICUBIC,
        "error": [isinstance(error, pyshard.ShardError), str(error), error.shard, error.key],
    }


def names():
    """Every public name and member, with its parameters if it can be called."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in getattr(module, "__all__", None) or ["ShardDataModule"]:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = parameters(value)
            for member in _members(value) if inspect.isclass(value) else ():
                found[f"{module.__name__}.{name}.{member}"] = parameters(getattr(value, member))
    return found


def _members(cls):
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    protocols = "__add__", "__call__", "__getitem__", "__getitems__", "__iter__", "__len__"
    ours = [base for base in cls.__mro__ if base.__module__.startswith("pyshard")]
    members = {name for base in ours for name in vars(base)}
    return sorted(name for name in members if name[0] != "_" or name in protocols)


def parameters(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, enum.Enum)):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _default(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def _default(value):
    return getattr(value, "__name__", None) or repr(value)


def flags():
    """For each command, every flag and positional argument, with what it takes."""
    from pyshard._cli import main  # The entry point of the installed script.

    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse_args, contextlib.suppress(SystemExit):
        main([])
    parser = parse_args.call_args.args[0]
    (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    return {
        name: {
            flag: {
                "values": action.nargs,
                "default": repr(action.default),
                "choices": action.choices and list(action.choices),
                "required": action.required,
            }
            for action in own._actions
            if action is not commands
            for flag in action.option_strings
            or [f"positional {own._get_positional_actions().index(action)}"]
        }
        for name, own in {"": parser, **commands.choices}.items()
    }
