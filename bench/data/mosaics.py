"""Stand-ins for camera originals: many photographs side by side, so every pixel has real detail."""

from __future__ import annotations

import io
import random
from collections.abc import Sequence

from PIL import Image

# From 3 to 12 megapixels. An odd count, so that each size comes with both chroma samplings.
SIZES = ((2048, 1536), (4000, 3000), (1944, 2592), (3264, 2448), (3000, 2000))
DISTINCT = 2 * len(SIZES)


def mosaic_jpeg(jpegs: Sequence[bytes], seed: int, sizes: Sequence[tuple[int, int]]) -> bytes:
    rng = random.Random(seed)
    mosaic = Image.new("RGB", sizes[seed % len(sizes)])
    top = 0
    while top < mosaic.height:
        left, heights = 0, []
        while left < mosaic.width:
            tile = Image.open(io.BytesIO(rng.choice(jpegs))).convert("RGB")
            # Off the tile's own 8-pixel grid, or its blocks would compress again too easily.
            mosaic.paste(tile, (left - 3, top - 3))
            left += max(8, tile.width // 8 * 8 - 8)
            heights.append(tile.height)
        top += max(8, min(heights) // 8 * 8 - 8)  # the next row covers the taller tiles' feet
    encoded = io.BytesIO()
    mosaic.save(encoded, "JPEG", quality=90, subsampling="4:2:2" if seed % 2 else "4:2:0")
    return encoded.getvalue()
