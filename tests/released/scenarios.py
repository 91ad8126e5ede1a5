"""The scenarios whose results each release stores, and the functions that summarize them.

make.py runs this module with a release, and test_released.py runs it with the current code. It
must use only public names, and an entry must never change once a release has stored its result.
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
from webdataset.filters import RestCurried

import pyshard
from pyshard import transforms as T

BATCH_SIZE = 4
MODULES = "", ".transforms", ".compat", ".lightning", ".accelerate"


def dataset(packed):
    steps = [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.PILToTensor()]
    fields = {"key": pyshard.Key(), "image": pyshard.Image(transform=steps), "label": "cls"}
    return pyshard.ShardDataset(packed / "index" / "pyshard-index.json", fields)


def _halves(data):
    return data.split([0.25, 0.75], seed=1)


def _weighted(data):
    return pyshard.weighted(data, np.arange(len(data)) % 5 / 2)


def _by_shape(data):
    steps = [T.ResizeToBucket([(16, 32), (24, 24), (20, 28)], crop="random"), T.PILToTensor()]
    fields = {"key": pyshard.Key(), "image": pyshard.Image(transform=steps), "label": "cls"}
    return pyshard.buckets(data.with_fields(fields), "image")


def _by_label(data):
    return pyshard.buckets(data, np.arange(len(data)) % 4 // 3)


# Each entry has a function that derives a dataset from the packed shards, and the loader's options.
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
    "repeats": (lambda data: data, {"shuffle": True, "repeats": 3}),
    "repeats in blocks": (lambda data: data, {"shuffle": pyshard.Blocks(run=3), "repeats": 2}),
    "weights": (_weighted, {"shuffle": True, "seed": 3}),
    "weights in order": (_weighted, {"shuffle": False}),
    "weights in blocks": (_weighted, {"shuffle": pyshard.Blocks(run=3, window=2)}),
    "weights with repeats": (_weighted, {"shuffle": True, "repeats": 2, "samples_per_epoch": 30}),
    "weights in a mix": (
        lambda data: pyshard.mix([_halves(data)[0], _weighted(_halves(data)[1])], [1, 2]),
        {"shuffle": True},
    ),
    "buckets by shape": (_by_shape, {"shuffle": True, "seed": 5}),
    "buckets by label": (_by_label, {"shuffle": True}),
    "buckets in order": (_by_label, {"shuffle": False}),
    "buckets with drop_last": (_by_label, {"shuffle": True, "drop_last": True}),
}


def loader(packed, name, rank, world_size, kind=pyshard.Loader):
    view, options = ORDERS[name]
    size = BATCH_SIZE // world_size
    return kind(view(dataset(packed)), size, rank=rank, world_size=world_size, **options)


def lines(batches):
    """Return a line for each sample, with its key, its label and a hash of its pixels."""
    return [
        f"{key} {label} {summary(image)}"
        for batch in batches
        for key, label, image in zip(batch["key"], batch["label"], batch["image"], strict=True)
    ]


def summary(value):
    """Summarize a value for JSON. Floats are summed, not hashed, since they vary with the CPU."""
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
    """Return every step of release 5fccafe, with non-default arguments, for PIL images."""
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
    """Return every field of release 5fccafe, set up to read the members of loose.tar."""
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
    """Return the pyshard objects that a checkpoint of any release may hold."""
    return {
        "steps": steps(),
        "fields": fields(),
        "shuffle": pyshard.Blocks(run=2, window=3, lanes=2),
        "collate_fn": functools.partial(pyshard.collate, as_list=[1]),
        "interpolation": T.InterpolationMode.BICUBIC,
        "error": pyshard.ShardError("cause", "a.tar", "key"),
    }


def _first_batch(shard, fields, **options):
    return summary(next(iter(pyshard.Loader(pyshard.ShardDataset(shard, fields), 3, **options))))


def _results_of_steps(steps, folder):
    with PIL.Image.open(folder / "picture.png") as image:
        called = []
        for step in steps:
            torch.manual_seed(1)
            called.append(summary(step(image)))
    in_fields = [[pyshard.Image(transform=step, native=True)] for step in steps]
    options = {"collate_fn": _collate_any_sizes}
    return {
        "steps in a field": [_first_batch(folder / "loose.tar", f, **options) for f in in_fields],
        "steps when called": called,
    }


def _collate_any_sizes(samples):
    images = [sample[0] for sample in samples]
    is_uneven = isinstance(images[0], torch.Tensor) and len({x.shape for x in images}) > 1
    return pyshard.collate(samples, as_list=[0] * is_uneven)


def results_of(held, folder):
    """Run the objects from `hyperparameters`, and summarize their results."""
    batch, error = functools.partial(_first_batch, folder / "loose.tar"), held["error"]
    return {
        **_results_of_steps(held["steps"], folder),
        "fields": batch(held["fields"]),
        "options": batch(["txt", "cls"], shuffle=held["shuffle"], collate_fn=held["collate_fn"]),
        "interpolation": held["interpolation"] is T.InterpolationMode.BICUBIC,
        "error": [isinstance(error, pyshard.ShardError), str(error), error.shard, error.key],
    }


def more_steps():
    """Return the steps that release ab3ac50 added, except Processor, which `additions` covers."""
    bilinear = T.InterpolationMode.BILINEAR
    return [
        T.AugMix(5, 2, 2, 0.5, False, bilinear, 7),
        T.AutoAugment(T.AutoAugmentPolicy.CIFAR10, bilinear, 9),
        T.PillowGaussianBlur((0.5, 1.5), 0.9),
        T.RandomAdjustSharpness(3, 0.9),
        T.RandomAffine(20, (0.1, 0.2), (0.8, 1.2), 10, bilinear, 5, (20, 10)),
        T.RandomAutocontrast(0.9),
        T.RandomChoice([T.RandomInvert(1), T.RandomVerticalFlip(1)], [0.3, 0.7]),
        T.RandomEqualize(0.9),
        T.RandomInvert(0.9),
        T.RandomOrder([T.RandomSolarize(90, 1), T.RandomPosterize(2, 1)]),
        T.RandomPerspective(0.3, 0.9, T.InterpolationMode.NEAREST, 3),
        T.RandomPosterize(3, 0.9),
        T.RandomRotation(30, bilinear, True, None, (1, 2, 3)),
        T.RandomShortestSize([16, 24], 30, "bicubic"),
        T.ResizeToBucket(T.aspect_shapes(32 * 32, step=8), crop="random", interpolation="bicubic"),
        T.ResizeToPatches(4, max_patches=30, min_patches=2),
        T.ScaleJitter((32, 32), (0.5, 1.5), "bicubic"),
    ]


def more_fields():
    """Return the fields that ab3ac50 added, for members.tar. Paths are relative to its folder."""
    crop = [T.RandomResizedCrop(16), T.RandomHorizontalFlip()]
    return {
        "image": pyshard.Image("jpg", transform=crop),
        "follower": pyshard.Image("right.jpg", follow="image", transform=T.ToTensor()),
        "images": pyshard.Images("*.jpg", transform=T.CenterCrop(8), mode="L"),
        "absent images": pyshard.Images("*.webp", default=[]),
        "mask": pyshard.Mask("mask.png", follow="image", fill=255, dtype=torch.int32),
        "absent mask": pyshard.Mask("depth.png", follow="image", default=7),
        "matrix": pyshard.Geometry("image", matrix=True),
        "size": pyshard.Size("jpg", exif_orientation=True),
        "null": pyshard.Json(path="score", default=-1, on_null="default"),
        "named array": pyshard.Array("npz", name="second"),
        "column": pyshard.Column("table.csv", "text", key="id", default=""),
        "column on a field": pyshard.Column(
            "table.csv", "score", key="uid", on=pyshard.Json(path="uid"), dtype=torch.float32
        ),
        "joined": pyshard.Joined("loose.tar", pyshard.Text(), on=pyshard.Key()),
        "key": pyshard.Key(transform=str.upper),
        "index": pyshard.Index(),
        "seed": pyshard.Seed(),
    }


def additions():
    """Return the additional objects that a checkpoint of release ab3ac50 or later may hold."""
    return {
        "steps": more_steps(),
        "fields": more_fields(),
        "processor": T.Processor(pixel_values),
        "policy": T.AutoAugmentPolicy.SVHN,
    }


def pixel_values(images, return_tensors):
    """Imitate a Hugging Face image processor, whose pickle format pyshard does not control."""
    return {"pixel_values": torch.from_numpy(np.array(images.resize((4, 4), 0)))[None]}


def results_of_additions(held, folder):
    """Run the objects from `additions` and summarize them. `folder` must be the current folder."""
    processed = pyshard.Image(transform=held["processor"], native=False)
    return {
        **_results_of_steps(held["steps"], folder),
        "fields": _first_batch(folder / "members.tar", held["fields"]),
        "processor": _first_batch(folder / "loose.tar", [processed]),
        "policy": held["policy"] is T.AutoAugmentPolicy.SVHN,
    }


# For each pickle's file name: the function that creates its objects, and the one that runs them.
PICKLES = {
    "hyperparameters": (hyperparameters, results_of),
    "additions": (additions, results_of_additions),
}


def names():
    """Return every public name and class member, with its parameters if it is callable."""
    found = {}
    for module in (importlib.import_module(f"pyshard{name}") for name in MODULES):
        for name in getattr(module, "__all__", None) or ["ShardDataModule"]:
            if isinstance(value := getattr(module, name), RestCurried):
                continue  # It is webdataset's own stage, and may wrap a builtin.
            found[f"{module.__name__}.{name}"] = parameters(value)
            for member in _members(value) if inspect.isclass(value) else ():
                found[f"{module.__name__}.{name}.{member}"] = parameters(getattr(value, member))
    return found


def _members(cls):
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    protocols = "__add__", "__call__", "__getitem__", "__getitems__", "__iter__", "__len__"
    ours = [base for base in cls.__mro__ if base.__module__.startswith(("pyshard", "webdataset"))]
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
    """Return the flags and positional arguments of each command, with the values they accept."""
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
