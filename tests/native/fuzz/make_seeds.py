"""Writes the fuzzers' first inputs, which the C++ tests also read: make_seeds.py FOLDER."""

import io
import random
import struct
import sys
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

Seeds = Iterator[tuple[str, bytes]]
XMP = b"http://ns.adobe.com/xap/1.0/\0"


def member(name: str, data: bytes = b"", form: int = tarfile.PAX_FORMAT, **fields: Any) -> bytes:
    info = tarfile.TarInfo(name)
    info.size = len(data)
    for field, value in fields.items():
        setattr(info, field, value)
    return info.tobuf(form) + data + bytes(-len(data) % 512)


def tars() -> Seeds:
    end = bytes(1024)
    plain = b"".join(member(f"{key}.{field}", b"data") for key in "ab" for field in ("JPG", "txt"))
    yield "plain", plain + end
    yield "joined", plain + end + member("c.txt") + end
    yield "cut", plain[:-510]
    yield "interleaved", b"".join(map(member, ("b.x", "a.x", "b.y", "a.y", "a.x", "__m__/c.x")))
    yield "gap", member("a.bin", bytes(5000)) + member("b.bin") + end
    long = "folder/" * 20 + "a.txt"
    for form in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        yield f"long{form}", member(long, b"data", form) + end
    for kind in (tarfile.LNKTYPE, tarfile.SYMTYPE):
        for form in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
            links = member("b.txt", form=form, type=kind, linkname=long)
            links += member("d/c.txt", form=form, type=kind, linkname="../b.txt")
            yield f"links{kind.decode()}{form}", member(long, b"data") + links + end
    yield "folder", member("d/", type=tarfile.DIRTYPE) + member("d/a.x", type=b"\0") + end
    yield "global", tarfile.TarInfo.create_pax_global_header({"path": "g.x", "size": "4"}) + plain
    yield "pax_sparse", member("a.x", pax_headers={"GNU.sparse.name": "b.x", "size": "0"}) + end
    sparse = bytearray(member("a.x", form=tarfile.GNU_FORMAT, type=tarfile.GNUTYPE_SPARSE))
    sparse[482] = 1  # The map continues in the next block.
    sparse[148:154] = b"%06o" % (int(sparse[148:154], 8) + 1)
    yield "gnu_sparse", bytes(sparse) + bytes(512) + plain + end
    yield "huge", member("a.x", form=tarfile.GNU_FORMAT, size=1 << 40) + end


def varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def string(data: bytes) -> bytes:
    return varint(len(data)) + data


def segment(shards: list[list[list[bytes]]]) -> bytes:
    """Each sample is a list of fields. The hashes are left for the harness to fill in."""
    directory = tables = b""
    for samples in shards:
        layouts = [list(fields) for fields in dict.fromkeys(map(tuple, samples))]
        starts = records = b""
        for number, fields in enumerate(samples):
            starts += struct.pack("<I", len(records))
            records += string(b"key%d" % number) + varint(layouts.index(fields))
            records += (varint(2) + varint(300) + b"tag.") * len(fields)
        directory += varint(len(starts + records)) + string(b"a.tar") + varint(10240) + b"\2\2"
        directory += bytes(16) + string(b"") + string(b"warning") + varint(len(layouts))
        for fields in layouts:
            directory += varint(samples.count(fields)) + varint(len(fields))
            directory += b"".join(map(string, fields))
        tables += starts + records
    return b"PYSHARD\x1a" + struct.pack("<IQ", 1, 0) + string(directory) + tables


def indexes() -> Seeds:
    yield "empty", segment([])
    yield "one", segment([[[b"jpg", b"txt"]]])
    yield "mixed", segment([[[b"jpg", b"txt"], [b"png"], [b"jpg", b"txt"]], [], [[b"cls"]]])


def pattern(mode: str = "RGB", size: tuple[int, int] = (53, 41)) -> Image.Image:
    """The C++ tests know this formula."""
    width, height = size
    levels = bytes(
        (5 * x + 3 * y + 70 * channel) % 256
        for y in range(height)
        for x in range(width)
        for channel in range(4)
    )
    rgba = Image.frombytes("RGBA", size, levels)
    return rgba.convert(mode) if mode.endswith("A") else rgba.convert("RGB").convert(mode)


def encode(image: Image.Image, form: str, **options: Any) -> bytes:
    out = io.BytesIO()
    image.save(out, form, **options)
    return out.getvalue()


def tiff(order: str, kind: int, orientation: int) -> bytes:
    value = struct.pack(order + ("H2x" if kind == 3 else "I"), orientation)
    head = (b"II" if order == "<" else b"MM") + struct.pack(order + "HIH", 42, 8, 2)
    return head + struct.pack(order + "HHII HHI", 256, 4, 1, 53, 274, kind, 1) + value + bytes(4)


def with_segment(jpeg: bytes, body: bytes) -> bytes:
    return jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(body) + 2) + body + jpeg[2:]


def interlaced_png() -> bytes:
    def chunk(data: bytes) -> bytes:
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    passes = [(1, 1), (1, 1), (2, 1), (2, 2), (4, 2), (4, 4), (8, 4)]
    rows = b"".join((b"\0" + bytes(range(2 * width))) * height for width, height in passes)
    header = b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, 0, 0, 0, 1)
    chunks = [header, b"IDAT" + zlib.compress(rows, 0), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def images() -> Seeds:
    for progressive in (False, True):
        name = "progressive" if progressive else "baseline"
        for sampling in range(3):
            jpeg = encode(pattern(), "JPEG", subsampling=sampling, progressive=progressive)
            yield f"{name}{sampling}.jpg", jpeg
        for mode in ("L", "CMYK"):
            yield f"{name}_{mode}.jpg", encode(pattern(mode), "JPEG", progressive=progressive)
    yield "restarts.jpg", encode(pattern(), "JPEG", restart_marker_blocks=2)
    yield "scan_restarts.jpg", encode(pattern(), "JPEG", restart_marker_blocks=2, progressive=True)
    yield "large.jpg", encode(pattern(size=(211, 150)), "JPEG", quality=10)
    yield "tall.jpg", encode(pattern(size=(2, 300)), "JPEG")
    jpeg = encode(pattern(), "JPEG")
    yield "unended.jpg", jpeg[:-2]
    for turn in range(2, 9):
        yield f"turned{turn}.jpg", with_segment(jpeg, b"Exif\0\0" + tiff("<", 3, turn))
    for mode in ("1", "L", "LA", "P", "RGB", "RGBA"):
        yield f"{mode}.png", encode(pattern(mode), "PNG")
    yield "transparent.png", encode(pattern("P"), "PNG", transparency=3)
    yield "stored.png", encode(pattern(size=(9, 7)), "PNG", compress_level=0)
    yield "interlaced.png", interlaced_png()
    yield "exif.png", encode(pattern(), "PNG", exif=tiff("<", 3, 6))
    for mode in ("RGB", "RGBA"):
        yield f"lossy_{mode}.webp", encode(pattern(mode), "WEBP")
        yield f"lossless_{mode}.webp", encode(pattern(mode), "WEBP", lossless=True)
    yield "exif.webp", encode(pattern(), "WEBP", exif=tiff("<", 3, 6))
    yield "animated.webp", encode(pattern(), "WEBP", save_all=True, append_images=[pattern("L")])
    yield "other.gif", encode(pattern(size=(4, 4)), "GIF")


def jpegs() -> Seeds:
    """Some are long enough for a seek table, and for lanes that start at a guess."""
    noise = Image.frombytes("RGB", (72, 56), random.Random(1).randbytes(3 * 72 * 56))
    for sampling in range(3):
        yield f"plain{sampling}", encode(pattern(), "JPEG", subsampling=sampling)
        options = {"subsampling": sampling, "optimize": sampling == 1}
        yield f"noise{sampling}", encode(noise, "JPEG", quality=100 - 20 * sampling, **options)
        yield f"restarts{sampling}", encode(noise, "JPEG", restart_marker_blocks=3, **options)
    yield "grey", encode(noise.convert("L"), "JPEG", quality=90, optimize=True)
    yield "grey_2x2", encode(noise.convert("L"), "JPEG", subsampling=2)
    yield "narrow", encode(pattern(size=(3, 170)), "JPEG", quality=98)
    yield "coarse", encode(pattern(size=(211, 150)), "JPEG", quality=3)
    yield "progressive", encode(noise, "JPEG", progressive=True, quality=50)
    yield "progressive_restarts", encode(noise, "JPEG", progressive=True, restart_marker_rows=1)
    yield "cmyk", encode(noise.convert("CMYK"), "JPEG", quality=30)
    # Motion JPEG leaves out the standard Huffman tables.
    jpeg = encode(noise, "JPEG", quality=95)
    yield "motion", jpeg[: jpeg.index(b"\xff\xc4")] + jpeg[jpeg.index(b"\xff\xda") :]


def zlib_streams() -> Seeds:
    draw = random.Random(1)
    skewed = bytes(int(draw.expovariate(0.3)) % 256 for _ in range(1500))
    contents = {"short": b"abcabcabd", "runs": bytes(700) + b"abc" * 300, "skewed": skewed * 2}
    strategies = {"default": 0, "literals": zlib.Z_HUFFMAN_ONLY, "fixed": zlib.Z_FIXED}
    for content, data in contents.items():
        for name, strategy in strategies.items():
            packer = zlib.compressobj(memLevel=3, strategy=strategy)
            yield f"{content}_{name}", packer.compress(data) + packer.flush()
    yield "stored", zlib.compress(skewed[:99], 0)
    yield "large", zlib.compress(skewed + bytes(31000) + skewed)


def seek_files() -> Seeds:
    """The directory's hash is left for the harness to fill in."""
    tables = varint(0) + string(b"first") + varint(2) + string(b"second")
    section = struct.pack("<3I", 12, 12, 12 + len(tables)) + tables
    directory = struct.pack("<6Q", 1, 0, len(section), 2, 0, 0)
    yield "two", b"PYSHSEEK\1\0\0\0" + section + directory + struct.pack("<2Q", len(directory), 0)


def exifs() -> Seeds:
    """All say that the orientation is 6."""
    jpeg = b"\xff\xd8\xff\xfe\0\4hi\xff\xda\0\2\xff\xd9"
    for number, (order, kind) in enumerate([("<", 3), ("<", 4), (">", 3), (">", 4)]):
        yield f"tiff{number}", tiff(order, kind, 6)
        yield f"exif{number}.jpg", with_segment(jpeg, b"Exif\0\0" + tiff(order, kind, 6))
    for number, xmp in enumerate([b'<a tiff:Orientation="6"/>', b"<tiff:Orientation>6</a>"]):
        yield f"xmp{number}.jpg", with_segment(jpeg, XMP + xmp)


def main() -> None:
    harnesses = {
        "tar": tars,
        "index": indexes,
        "image": images,
        "jpeg": jpegs,
        "inflate": zlib_streams,
        "seek": seek_files,
        "exif": exifs,
        "header": images,
    }
    for harness, seeds in harnesses.items():
        folder = Path(sys.argv[1], harness)
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in seeds():
            (folder / name).write_bytes(data)


if __name__ == "__main__":
    main()
