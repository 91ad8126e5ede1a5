"""Checks an installation that was built without any codec library."""

import io
import tempfile
import warnings

import numpy as np
from PIL import Image

import pyshard

PACKAGES = {"JPEG": "libjpeg-dev", "PNG": "libpng-dev", "WEBP": "libwebp-dev", "BMP": None}


def warnings_of(image_format: str) -> list[str]:
    """From two epochs of three images, which must have Pillow's pixels."""
    levels = np.random.default_rng(0).integers(0, 256, (40, 56, 3), dtype=np.uint8)
    Image.fromarray(levels).save(file := io.BytesIO(), image_format)
    field = image_format.lower()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pyshard.Writer(f"{folder}/shards") as writer:
            for key in "abc":
                writer.write(key, {field: file.getvalue()})
        dataset = pyshard.ShardDataset(f"{folder}/shards", (field,), cache_dir=folder)
        assert not caught, "it warned before it met an image"
        for (images,) in [*pyshard.Loader(dataset, 3), *pyshard.Loader(dataset, 2)]:
            np.testing.assert_array_equal(images[0].permute(1, 2, 0), np.asarray(Image.open(file)))
    return [str(warning.message) for warning in caught]


def main() -> None:
    assert not pyshard.build_info()["codecs"], pyshard.build_info()
    for image_format, package in PACKAGES.items():
        messages = warnings_of(image_format)
        assert len(messages) == bool(package), messages
        assert all(f"apt-get install {package}" in message for message in messages), messages


if __name__ == "__main__":
    main()
