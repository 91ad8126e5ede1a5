"""Comparisons of images and of distributions."""

import functools

import PIL
import pytest
import torch

# pillow-simd rounds the weights of its resize and of its conversion to grey to 16 bits.
PILLOW_SIMD = "post" in PIL.__version__
TOLERANCE = 2 if PILLOW_SIMD else 0
needs_plain_pillow = pytest.mark.skipif(PILLOW_SIMD, reason="pillow-simd is not exact")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def assert_close(image, expected, tolerance=TOLERANCE):
    assert image.shape == expected.shape
    assert (image.int() - expected).abs().max() <= tolerance


def distance(a, b):
    """Kolmogorov and Smirnov's: the largest gap between two samples' distributions."""
    a, b = a.double().sort().values, b.double().sort().values
    points = torch.cat([a, b])
    below = [torch.searchsorted(side, points, right=True) / len(side) for side in (a, b)]
    return (below[0] - below[1]).abs().max()


def in_python(steps, image):
    """Call the steps one by one. `T.Compose` would run them natively."""
    return functools.reduce(lambda value, step: step(value), steps, image)
