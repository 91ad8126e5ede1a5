"""Stand-ins for photographs, close to ImageNet's in dimensions, file size and chroma sampling."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image, ImageDraw

SIZES = ((500, 375), (500, 333), (375, 500), (500, 375), (640, 480), (333, 500), (500, 400))


def generated_jpeg(seed: int) -> bytes:
    """Flat shapes give the picture edges, and noise at every scale gives it texture."""
    rng = np.random.default_rng(seed)
    width, height = SIZES[seed % len(SIZES)]
    scene = Image.new("RGB", (width, height), (120, 120, 110))
    draw = ImageDraw.Draw(scene)
    for _ in range(24):
        x, y = rng.uniform(0, width), rng.uniform(0, height)
        dx, dy = rng.uniform(10, 120, size=2)
        colour = rng.integers(50, 170) + rng.integers(0, 50, size=3)
        draw.ellipse((x - dx, y - dy, x + dx, y + dy), fill=tuple(colour.tolist()))

    pixels = np.asarray(scene, dtype=np.float32)
    roughness = rng.uniform(0.3, 1.3)
    for cell, strength in ((64, 20), (16, 12), (4, 12 * roughness), (2, 9 * roughness), (1, 2)):
        shape = (height // cell + 1, width // cell + 1)
        noise = rng.normal(size=(*shape, 1)) + 0.35 * rng.normal(size=(*shape, 3))
        layer = Image.fromarray((128 + strength * noise).clip(0, 255).astype(np.uint8))
        pixels += np.asarray(layer.resize((width, height), Image.Resampling.BICUBIC)) - 128.0

    encoded = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
        encoded, "JPEG", quality=96, subsampling="4:2:0" if seed % 4 == 3 else "4:4:4"
    )
    return encoded.getvalue()
