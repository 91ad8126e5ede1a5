"""Make the small datasets that the manual's examples read, in the folder demo/.

What is there already stays. The tables need pyarrow and the clips need av: run it again after
installing those.
"""

import importlib.util
import io
import random
import tarfile
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw

import pyshard

COLOURS = ("red", "green", "blue", "yellow")
SAMPLES = 96
SHAPES = [(200, 120), (160, 160), (120, 200)] * 10  # Widths and heights.


def discs(number: int, size: tuple[int, int] = (160, 120)) -> tuple[PIL.Image.Image, ...]:
    """A picture of discs in one colour, and a mask that holds 1 + that colour's label."""
    draw, label = random.Random(number), number % len(COLOURS)
    image, mask = PIL.Image.new("RGB", size, "grey"), PIL.Image.new("L", size)
    for _ in range(12):
        x, y = map(draw.randrange, size)
        for picture, ink in ((image, COLOURS[label]), (mask, 1 + label)):
            PIL.ImageDraw.Draw(picture).ellipse((x - 16, y - 16, x + 16, y + 16), ink)
    return image, mask


def caption(number: int) -> str:
    return f"{COLOURS[number % len(COLOURS)]} discs"


def metadata(number: int) -> dict[str, Any]:
    return {"similarity": number / 100, "uid": f"{number:032x}"}


def shards(folder: Path) -> None:
    with pyshard.Writer(folder, name="part", shard_samples=24) as writer:
        for n in range(SAMPLES):
            members = {"jpg": discs(n)[0], "cls": n % len(COLOURS), "txt": caption(n)}
            writer.write(f"{n:09}", members | {"json": metadata(n)})


def mixed(folder: Path) -> None:
    """Images of three shapes, with masks, depth and boxes."""
    with pyshard.Writer(folder, name="part") as writer:
        for n, (width, height) in enumerate(SHAPES):
            image, mask = discs(n, (width, height))
            members = {
                "jpg": image,
                "txt": caption(n),
                "mask.png": mask,
                "depth.npy": np.ones((height // 2, width // 2), np.float16),
                "json": {"boxes": [[0, 0, width / 2, height / 2]] * (1 + n // 3 % 2)},
            }
            writer.write(f"{n:09}", members)


def latents(folder: Path) -> None:
    with pyshard.Writer(folder, name="part") as writer:
        for n in range(SAMPLES):
            writer.write(f"{n:09}", {"npy": np.full((4, 8, 8), n, np.float16)})


def photos(folder: Path) -> None:
    """Plain files, with a folder for each class."""
    for n in range(32):
        path = folder / COLOURS[n % len(COLOURS)] / f"{n}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        discs(n)[0].save(path)


def imagenet(folder: Path) -> None:
    """Eight training and eight validation images, named and stored as ImageNet's are."""

    def write(path: Path, images: dict[str, int]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(path, "w") as tar:
            for name, n in images.items():
                discs(n)[0].save(jpeg := io.BytesIO(), "JPEG")
                member = tarfile.TarInfo(name)
                member.size = jpeg.tell()
                tar.addfile(member, io.BytesIO(jpeg.getvalue()))

    for label in range(len(COLOURS)):
        images = {f"n{label:08}_{n}.JPEG": n for n in (label, label + len(COLOURS))}
        write(folder / f"train/n{label:08}.tar", images)
    images = {f"ILSVRC2012_val_{n + 1:08}.JPEG": n for n in range(8)}
    write(folder / "ILSVRC2012_img_val.tar", images)
    lines = [f"{name} {n % len(COLOURS)}\n" for name, n in images.items()]
    (folder / "val.txt").write_text("".join(lines))


def tables(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    scores = [{"key": f"{n:09}", **metadata(n)} for n in range(SAMPLES)]
    captions = [row | {"text": f"{caption(n)} on grey"} for n, row in enumerate(scores[:90])]
    sizes = [{"key": n, "width": w, "height": h} for n, (w, h) in enumerate(SHAPES)]
    folder.mkdir()
    for name, rows in (("scores", scores), ("captions", captions), ("sizes", sizes)):
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{name}.parquet")


def clips(folder: Path) -> None:
    import av

    with pyshard.Writer(folder, name="part") as writer:
        for n, seconds in enumerate((0.2, 3)):
            with av.open(video := io.BytesIO(), "w", "mp4") as file:
                stream = file.add_stream("mpeg4", 20, width=160, height=120)
                pictures = (np.asarray(discs(k)[0]) for k in range(int(seconds * 20)))
                for frame in (*map(av.VideoFrame.from_ndarray, pictures), None):
                    file.mux(stream.encode(frame))
            with wave.open(sound := io.BytesIO(), "wb") as noise:
                noise.setparams((2, 2, 44100, 0, "NONE", ""))
                noise.writeframes(np.random.default_rng(n).bytes(4 * int(44100 * seconds)))
            writer.write(f"{n:09}", {"mp4": video.getvalue(), "wav": sound.getvalue()})


# Each part, and the package that it needs.
PARTS: dict[Callable[[Path], None], str] = {
    **dict.fromkeys((shards, mixed, latents, photos, imagenet), "pyshard"),
    tables: "pyarrow",
    clips: "av",
}


def make(folder: Path = Path("demo")) -> list[str]:
    """Returns a line for each part."""
    lines = []
    for write, package in PARTS.items():
        path = folder / write.__name__
        if not path.exists() and importlib.util.find_spec(package):
            write(path)
        lines.append(str(path) if path.exists() else f"{path} is left out: it needs {package}")
    return lines


if __name__ == "__main__":
    print(*make(), sep="\n")
