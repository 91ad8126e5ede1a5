"""Checks an installation that was built without any codec library."""

import io
import tarfile
import tempfile
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

import pyshard


def main() -> None:
    assert not pyshard.build_info()["codecs"], pyshard.build_info()
    jpeg = io.BytesIO()
    levels = np.random.default_rng(0).integers(0, 256, (40, 56, 3), dtype=np.uint8)
    Image.fromarray(levels).save(jpeg, "JPEG")

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        shard = Path(folder, "0.tar")
        with tarfile.open(shard, "w") as tar:
            member = tarfile.TarInfo("a.jpg")
            member.size = len(jpeg.getvalue())
            tar.addfile(member, io.BytesIO(jpeg.getvalue()))
        (image,) = pyshard.ShardDataset(shard, fields=("jpg",), cache_dir=folder)[0]

    np.testing.assert_array_equal(image.permute(1, 2, 0).numpy(), np.asarray(Image.open(jpeg)))
    messages = [str(warning.message) for warning in caught]
    assert sum("apt-get install libjpeg-dev" in message for message in messages) == 1, messages


if __name__ == "__main__":
    main()
