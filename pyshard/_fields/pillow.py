"""Uses Pillow to read image metadata, and to decode the formats that pyshard's C++ cannot."""

import contextlib
import functools
import io
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
import PIL.PngImagePlugin
import PIL.TiffImagePlugin
import torch
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base import missing_codecs
from pyshard._base.errors import DataError, ShardError, describe, warn
from pyshard._base.image_formats import describe_unidentified, pillow_formats
from pyshard.transforms._files import info_of
from pyshard.transforms._images import ImageInfo, to_tensor

_ORIENTATION_TAG = 0x0112
_SUBFILE_TYPE_TAG = 254
_THUMBNAIL_OR_MASK = 0b101
_EXIF_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")
# The setting that a plugin reads when it opens an image, its default, and its value for one thread.
_THREAD_SETTINGS = {
    "PIL.AvifImagePlugin": ("DEFAULT_MAX_THREADS", 0, 1),
    "pillow_avif.AvifImagePlugin": ("DEFAULT_MAX_THREADS", 0, 1),
    "pillow_jxl.JpegXLImagePlugin": ("DECODE_THREADS", -1, 0),
}
# What precedes the compressed data in each kind of PNG chunk that has compressed metadata.
_PNG_METADATA_HEADS = {
    b"zTXt": re.compile(rb"[^\0]*\0\0"),
    b"iCCP": re.compile(rb"[^\0]*\0\0"),
    b"iTXt": re.compile(rb"[^\0]*\0\x01\0[^\0]*\0[^\0]*\0"),
}
_AVIF_WITHOUT_GIL = 13  # The first such version of Pillow.


class _Stream(io.BytesIO):
    """An in-memory file that records reads past its end, to detect truncated images.

    Pillow does not report those if the user has set LOAD_TRUNCATED_IMAGES.
    """

    ran_out = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.ran_out = self.ran_out or (not data and size != 0)
        return data


class Frame(NamedTuple):
    image: PIL.Image.Image  # It is valid only until the next frame is read.
    # Pillow applies a TIFF's orientation as it decodes, and then removes the tag.
    applied_orientation: int


class Pixels(NamedTuple):
    """An image that Pillow has decoded, in the form that the C++ transform steps accept."""

    pixels: NDArray[np.uint8]
    info: ImageInfo
    orientation: int  # The EXIF orientation that is still to be applied.
    applied_orientation: int


def frames(data: bytes, pipeline: _core.Pipeline | _core.MaskPipeline) -> Iterator[Frame]:
    """Decode an image file's pages or frames one by one, with Pillow.

    Raises if a frame exceeds the size limit of `pipeline`, the C++ steps that will process it.
    """
    if isinstance(pipeline, _core.Pipeline) and (
        jpeg := missing_codecs.decode_jpeg(data, pipeline)
    ):
        jpeg.image.getexif()[_ORIENTATION_TAG] = jpeg.orientation
        jpeg.image.info = info_of(data)
        yield Frame(jpeg.image, 1)
        return
    stream = _Stream(_with_small_metadata(data))
    formats = pillow_formats()  # This imports Pillow's plugins.
    with _as_data_errors(data), _one_thread_for_each_image():
        image = PIL.Image.open(stream, formats=formats)
    if image.format == "AVIF" and int(PIL.__version__.partition(".")[0]) < _AVIF_WITHOUT_GIL:
        _warn_of_avif()
    has_frame = True
    while has_frame:
        with _as_data_errors(data):
            pipeline.check_size(image.height, image.width)
            orientation = orientation_of(image) if image.format == "TIFF" else 1
            stream.ran_out = False
            image.load()
        if stream.ran_out and PIL.ImageFile.LOAD_TRUNCATED_IMAGES:
            raise DataError("the image file is truncated: its data ends before the image does")
        missing_codecs.note_pillow_image(image.format)
        yield Frame(image, orientation)
        with _as_data_errors(data):
            has_frame = _seek_next(image)


def _with_small_metadata(data: bytes) -> bytes:
    """Shorten a PNG's compressed metadata to Pillow's limits, past which it refuses the image.

    The start of a long text is kept, because it may give the orientation.
    """
    if not data.startswith(b"\x89PNG"):
        return data
    limit, budget = PIL.PngImagePlugin.MAX_TEXT_CHUNK, PIL.PngImagePlugin.MAX_TEXT_MEMORY // 2
    parts: list[bytes] = []
    copied, end = 0, 8
    while (kind := data[end + 4 : end + 8]).isalpha():
        start, end = end, end + 12 + int.from_bytes(data[end : end + 4], "big")
        pattern = _PNG_METADATA_HEADS.get(kind)
        if not pattern or not (head := pattern.match(data, start + 8, end - 4)):
            continue
        text, compressed = b"", data[head.end() : end - 4]
        if budget > 0:
            try:
                text = zlib.decompressobj().decompress(compressed, limit)
            except zlib.error:
                budget -= min(limit, 1032 * len(compressed))  # The most that deflate can expand.
                continue
            budget -= len(text)
            if len(text) < limit:
                continue
        parts.append(data[copied:start])
        copied = end
        if text and kind != b"iCCP":
            body = kind + head[0] + zlib.compress(text[:-1], 1)
            parts += (len(body) - 4).to_bytes(4, "big"), body, zlib.crc32(body).to_bytes(4, "big")
    return b"".join([*parts, data[copied:]])


@contextlib.contextmanager
def _one_thread_for_each_image() -> Iterator[None]:
    """Limit Pillow's plugins to one thread per image, since images are decoded in parallel."""
    with contextlib.ExitStack() as stack:
        for name, (setting, automatic, single) in _THREAD_SETTINGS.items():
            if getattr(plugin := sys.modules.get(name), setting, None) == automatic:
                stack.callback(setattr, plugin, setting, automatic)
                setattr(plugin, setting, single)
        yield


@functools.cache
def _warn_of_avif() -> None:
    warn(
        f"Pillow {PIL.__version__} holds the GIL while it decodes AVIF, so only one image is "
        f"decoded at a time. Install Pillow {_AVIF_WITHOUT_GIL} or later, or pass num_workers= "
        "to decode in several processes"
    )


def _seek_next(image: PIL.Image.Image) -> bool:
    """Move to the next page or frame. Thumbnails, layers and depth maps do not count."""
    if image.format in ("MPO", "PSD"):
        return False
    for number in range(image.tell() + 1, getattr(image, "n_frames", 1)):
        image.seek(number)
        if not getattr(image, "tag_v2", {}).get(_SUBFILE_TYPE_TAG, 0) & _THUMBNAIL_OR_MASK:
            return True
    return False


def info_for_steps(info: ImageInfo, is_rotated: bool) -> ImageInfo:
    """Return a PIL image's `info` without the entries that no longer describe its pixels.

    Those are the transparency and, if `is_rotated`, the EXIF orientation.
    """
    info = {key: value for key, value in info.items() if key != "transparency"}
    if not is_rotated or info.keys().isdisjoint(_EXIF_KEYS):
        return info
    image = PIL.Image.new("L", (1, 1))
    image.info = info
    try:
        PIL.ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # Pillow cannot rewrite some damaged EXIF.
        return {key: value for key, value in info.items() if key not in _EXIF_KEYS}
    return image.info


def stored_values(image: PIL.Image.Image, data: bytes) -> NDArray[Any]:
    """Return an image's pixel values as its file stores them, undoing any scaling by Pillow.

    Raises DataError if Pillow drops bits at the file's bit depth.
    """
    values: NDArray[Any] = np.asarray(image)
    bits, is_signed = 8 * values.itemsize, True
    if image.format == "PNG" and image.mode != "P":
        bits = data[24]
    elif isinstance(image, PIL.TiffImagePlugin.TiffImageFile) and image.mode != "P":
        bits, is_signed = max(image.tag_v2.get(258, [1])), image.tag_v2.get(339, [1])[0] != 1
    elif image.format == "PPM" and image.mode in ("L", "I", "RGB"):
        max_value = int(re.sub(rb"#.*", b"", data[:4096]).split()[3])
        bits, full = (16, 65535) if max_value > 255 else (8, 255)
        values = np.rint(values * (max_value / full)).astype(values.dtype)
    if bits > 8 * values.itemsize or (image.format == "BMP" and image.mode == "1" and data[28] > 1):
        raise DataError(
            "Pillow does not keep the mask's values at this file's bit depth; store it as a grey "
            "PNG"
        )
    if image.mode == "1":
        return values.view(np.uint8).clip(0, 1)  # Pillow stores True as the byte 255.
    if bits < 8:
        return np.asarray(values // (255 // (2**bits - 1)))
    return values if is_signed or image.mode != "I" else values.view(np.uint32)


def alpha_values(image: PIL.Image.Image) -> NDArray[np.uint8]:
    """Return each pixel's opacity from 0 to 255. Encoders omit the alpha of an opaque image."""
    if image.format in ("JPEG", "MPO"):
        raise DataError(
            "a JPEG has no alpha channel. Give Mask the extension of the file with the "
            "transparency, or leave out channel="
        )
    if not image.has_transparency_data:
        return np.full((image.height, image.width), 255, np.uint8)
    if _has_16_bits(image):
        return np.asarray((np.asarray(image) != image.info["transparency"]) * np.uint8(255))
    with_alpha = image if "A" in image.getbands() else image.convert("RGBA")
    return np.asarray(with_alpha.getchannel("A"))


def size_of(data: bytes, rotates: bool) -> tuple[int, int]:
    """Return an image's height and width, after the EXIF rotation if `rotates` is true."""
    with _as_data_errors(data):
        image = PIL.Image.open(io.BytesIO(_with_small_metadata(data)), formats=pillow_formats())
    width, height = image.size
    if isinstance(image, PIL.TiffImagePlugin.TiffImageFile):
        # Pillow always rotates a TIFF as it decodes it, but only some versions report that size.
        width, height, rotates = image.tag_v2[256], image.tag_v2[257], True
    return (width, height) if rotates and orientation_of(image) >= 5 else (height, width)


@contextlib.contextmanager
def _as_data_errors(data: bytes) -> Iterator[None]:
    try:
        yield
    except PIL.UnidentifiedImageError:
        raise DataError(describe_unidentified(data)) from None
    except PIL.Image.DecompressionBombError as error:
        raise DataError(f"{error} To allow it, raise PIL.Image.MAX_IMAGE_PIXELS") from error
    except (ShardError, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"Pillow cannot decode the image file ({describe(error)})") from error


def orientation_of(image: PIL.Image.Image) -> int:
    try:
        orientation = image.getexif().get(_ORIENTATION_TAG, 1)
    except Exception:  # Broken metadata does not spoil good pixels.
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _has_16_bits(image: PIL.Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))


def to_pixels(
    image: PIL.Image.Image, mode: str, background: tuple[int, int, int] | None
) -> NDArray[np.uint8]:
    """Return the image in `mode` as an 8-bit array of height x width x channels."""
    if _has_16_bits(image):
        levels = np.asarray(image)  # Pillow would clip these at 255.
        transparent = image.info.get("transparency")
        bits = max(getattr(image, "tag_v2", {}).get(258, [16]))  # A TIFF may have 12.
        image = PIL.Image.fromarray((levels >> (bits - 8)).astype(np.uint8))
        if transparent is not None:
            image.putalpha(PIL.Image.fromarray((levels != transparent) * np.uint8(255)))
    transparent = "transparency" in image.info or image.mode in ("RGBA", "LA", "PA", "RGBa", "La")
    if background is not None and (transparent or image.mode == "P"):
        front = image.convert("RGBA")
        image = PIL.Image.new("RGB", front.size, background)
        image.paste(front, mask=front)
    elif image.mode == "P" and transparent:
        image = image.convert("RGBA")  # Pillow warns about a direct conversion.
    if image.mode != mode:
        image = image.convert(mode)
    return np.asarray(image).reshape(image.height, image.width, -1)


def require_scalable_levels(image: PIL.Image.Image) -> None:
    """Raise for an image of floats or wide integers, which has no range to scale to 8 bits."""
    if image.mode not in ("F", "I") or _has_16_bits(image):
        return
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 255:
        held, dtype = ("floats", "float32") if image.mode == "F" else ("integers", "int64")
        raise DataError(
            f"the image holds {held} from {values.min()} to {values.max()}, which 8 bits would "
            f"clip or round. Read the values with pyshard.Mask(source, dtype=torch.{dtype})"
        )


def tensors_for_images(value: Any) -> Any:
    """Replace each PIL image, also inside plain containers, with its tensor."""
    if isinstance(value, PIL.Image.Image):
        return to_tensor(value)
    if isinstance(value, torch.Tensor) and type(value).__module__.startswith("torchvision."):
        return value.as_subclass(torch.Tensor)  # As on the native path.
    if type(value) in (list, tuple):
        return type(value)(map(tensors_for_images, value))
    if type(value) is dict:
        return {name: tensors_for_images(item) for name, item in value.items()}
    return value
