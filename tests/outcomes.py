"""Compares what a transform gives natively with what it gives in Python, over many draws."""

import random
from collections import Counter

import numpy as np
import torch

import pyshard
from pixels import distance
from shards import chw, encode


def native_draws(dataset_of, image, transform, count):
    field = pyshard.Image(transform=transform, mode=image.mode, native=True)
    dataset = dataset_of({"a.png": encode(image, "PNG", compress_level=0)}, (field,))
    loader = pyshard.Loader(dataset, count, samples_per_epoch=count, collate_fn=list)
    return [sample[0] for sample in next(iter(loader))]


def python_draws(image, transform, count):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    results = (transform(image) for _ in range(count))
    return [r.as_subclass(torch.Tensor) if torch.is_tensor(r) else chw(r) for r in results]


def _distinct(images):
    """Each image once, with its share."""
    keys = [(image.shape, image.numpy().tobytes()) for image in images]
    examples = dict(zip(keys, images, strict=True))
    return [(examples[key], count / len(keys)) for key, count in Counter(keys).items()]


def _gap(a, b):
    alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return float((a.float() - b.float()).abs().max()) if alike else float("inf")


def assert_among(ours, theirs, tolerance=0):
    theirs = _distinct(theirs)
    for image, _ in _distinct(ours):
        assert min(_gap(image, other) for other, _ in theirs) <= tolerance


def assert_same_outcomes(ours, theirs, tolerance=0):
    """For a transform with few outcomes: the same ones, about as often."""
    assert_among(ours, theirs, tolerance)
    assert_among(theirs, ours, tolerance)
    noise = (1 / len(ours) + 1 / len(theirs)) ** 0.5
    sides = _distinct(ours), _distinct(theirs)
    for image, _ in sides[0]:
        a, b = (
            sum(n for other, n in side if _gap(image, other) <= 2 * tolerance) for side in sides
        )
        assert abs(a - b) <= 4.5 * noise * (max(a, b) * (1 - min(a, b))) ** 0.5 + 1e-9


def assert_same_distribution(ours, theirs):
    """Of sizes, spreads and a few random projections. Equal ones fail one in 10,000 times."""
    weights = torch.randn(3, max(i.numel() for i in ours + theirs), generator=torch.manual_seed(1))

    def measures(image):
        values = image.flatten().float()
        edges = (image[..., 1:].float() - image[..., :-1]).abs().sum()
        projections = weights[:, : len(values)] @ values
        return [*image.shape, values.mean(), values.std(), edges, *projections]

    bound = 2.5 * (1 / len(ours) + 1 / len(theirs)) ** 0.5
    step = 0.5 * (1 if ours[0].dtype == torch.uint8 else 1 / 55)
    tables = [torch.tensor([measures(image) for image in side]).T for side in (ours, theirs)]
    for number, (a, b) in enumerate(zip(*tables, strict=True)):
        # Rounding may move a frequent outcome a little, which is no change of its share.
        blur = (0, 0, 0, step)[min(number, 3)] * 0.1 + 0.02 * float(b.std())
        noise = [blur * torch.randn(len(side)) for side in (a, b)]
        assert distance(a + noise[0], b + noise[1]) < bound, number
