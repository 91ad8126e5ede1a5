"""Checks an installation that was built without any codec library."""

import io
import itertools
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageFile

import pyshard
from pyshard import transforms as T

PACKAGES = {"JPEG": None, "PNG": "libpng-dev", "WEBP": "libwebp-dev", "BMP": None}
END = b"\xff\xd9"


def encode(image_format: str, mode: str = "RGB", **options: Any) -> bytes:
    levels = np.random.default_rng(0).integers(0, 256, (160, 176, 3), dtype=np.uint8)
    Image.fromarray(levels).convert(mode).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def pixels_of(file: bytes) -> Any:
    return np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))


def dataset_of(files: list[bytes], folder: str, field: Any, **options: Any) -> Any:
    shards = tempfile.mkdtemp(dir=folder) + "/shards"
    with pyshard.Writer(shards) as writer:
        for key, file in enumerate(files):
            writer.write(str(key), {"jpg": file})
    return pyshard.ShardDataset(shards, (field,), cache_dir=folder, **options)


def warnings_of(files: list[bytes], folder: str, **options: Any) -> list[str]:
    """From two epochs, in which the first image must have Pillow's pixels."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dataset = dataset_of(files, folder, "jpg", **options)
        assert not caught, "it warned before it met an image"
        for batch_size in (3, 2):
            (images,), *_ = pyshard.Loader(dataset, batch_size)
            np.testing.assert_array_equal(images[0].permute(1, 2, 0), pixels_of(files[0]))
    return [str(warning.message) for warning in caught]


def check_warnings(folder: str) -> None:
    for image_format, package in PACKAGES.items():
        messages = warnings_of([encode(image_format)] * 3, folder)
        assert len(messages) == bool(package), messages
        assert all(f"apt-get install {package}" in message for message in messages), messages
    usual, unusual = encode("JPEG"), encode("JPEG", "CMYK")
    assert not warnings_of([usual] * 3, folder, seek_tables=True)
    assert not warnings_of([unusual, *[usual] * 30] * 60, folder)
    (message,) = warnings_of([unusual] * 150, folder)
    assert "apt-get install libjpeg-dev" in message


def jpeg_cases() -> Iterator[tuple[bytes, bytes | None, bytes | None]]:
    """Yield a file, and the sound files that its whole and its top equal. None means an error."""
    kinds: list[dict[str, Any]] = [{}, {"progressive": True}, {"restart_marker_rows": 1}]
    for mode, options in itertools.product(("RGB", "CMYK"), kinds):
        jpeg = encode("JPEG", mode, **options)
        half = jpeg[: len(jpeg) // 2]
        yield jpeg, jpeg, jpeg
        yield jpeg[:-2], jpeg, jpeg
        yield half, None, None
        yield half.ljust(len(jpeg), b"\0"), None, None
        yield half + END, None, None if "progressive" in options else jpeg
        yield (
            half + b"\xff\x02" + jpeg[len(half) :],
            None,
            None if "progressive" in options else jpeg,
        )


def check_damaged_jpegs(folder: str) -> None:
    """The rules of docs/reference/bad-data.md hold, also for a function's lazy images."""
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    files, wholes, tops = zip(*jpeg_cases(), strict=True)
    for transform, sound_files, side in [
        (None, wholes, None),
        (lambda image: image.convert("RGB"), wholes, None),
        ([lambda image: image, T.CenterCrop((160, 176))], wholes, None),
        (lambda image: image.crop((0, 0, 16, 16)), tops, 16),
    ]:
        field = pyshard.Image(transform=transform, native=False)
        dataset = dataset_of(list(files), folder, field)
        for number, sound in enumerate(sound_files):
            try:
                (image,) = dataset[number]
            except pyshard.ShardError as error:
                if sound is not None or "bad JPEG" not in str(error):
                    raise
            else:
                assert sound is not None, number
                expected = pixels_of(sound)[:side, :side]
                np.testing.assert_array_equal(image.permute(1, 2, 0), expected)


def check_damaged_pngs(folder: str) -> None:
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    png = encode("PNG")
    files = [png[:-13] + bytes([png[-13] ^ 1]) + png[-12:], png[:-16], png[:30], png[:-12]]
    for transform in (None, lambda image: image.crop((0, 0, 16, 16))):
        field = pyshard.Image(transform=transform, native=False)
        dataset = dataset_of(files, folder, field, on_error="replace")
        assert list(dataset.filter(lambda _: True, field).keys()) == ["3"]


def main() -> None:
    info = pyshard.build_info()
    assert info["fast_jpeg"], info
    assert not info["codecs"], info
    with tempfile.TemporaryDirectory() as folder:
        check_warnings(folder)
        check_damaged_jpegs(folder)
        check_damaged_pngs(folder)


if __name__ == "__main__":
    main()
