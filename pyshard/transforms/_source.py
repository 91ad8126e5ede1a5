"""Holds the file or pixels of a PIL image that decodes on first use, called a lazy image.

Note [Late decoding]

A lazy image is decoded when its pixels are first used, which may be inside a user's function. The
error of a damaged file must still reach the code that handles bad samples, and not the function's
own `except Exception`. So that code runs the function under `decoding_guard`, where the error of a
sample's file is wrapped in a `LateDecodingError`. Afterwards it calls `ImageSource.verify`, in case
the function has ignored the pixels or caught the wrapper.

A file that seems to be cut short is decoded at once, so most damaged files never reach a function.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base import missing_codecs
from pyshard._base.errors import DataError, NeedsPillowError
from pyshard.transforms._images import pixels_of

Pixels = NDArray[np.uint8]  # Height x width x channels.
PipelineOutput = list[tuple[NDArray[np.uint8], int, int]]  # Each view's bytes, height and width.

NO_PIXEL_LIMIT = 2**62
_PLAIN_OPTIONS = {n: _core.DecodeOptions(n, False, None, 0.0, NO_PIXEL_LIMIT) for n in (1, 3)}
_INTERLEAVED = _core.View([], _core.Format(_core.Dtype.uint8, True, [1] * 3, [0] * 3))
_TO_PIXELS = _core.Pipeline(_PLAIN_OPTIONS[3], [], [_INTERLEAVED], 0)


class LateDecodingError(BaseException):
    """Carries the error of a damaged image past the `except Exception` of a user's function."""

    def __init__(self, source: "ImageSource", error: Exception) -> None:
        self._source, self._error = source, error

    def unwrap(self) -> Exception:
        """Return the original decoding error, and detach the damaged image from its sample.

        If the user's code keeps the image, its errors are then not blamed on a later sample.
        """
        self._source.belongs_to_sample = False
        return self._error


class DecodingGuard(threading.local):
    """A context in which this thread's decoding errors are raised as `LateDecodingError`."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1


decoding_guard = DecodingGuard()


@dataclasses.dataclass
class Usage:
    """Counts how often the user's code needs a field's pixels, to decide when to decode early.

    The decision changes only the speed, so threads may update the counts without a lock.
    """

    offered: int = 0  # Images that other threads could have decoded in advance.
    needed: int = 0  # Images whose pixels the Python thread had to wait for.
    reused: int = 0  # Images whose pixels it needed more than once.

    @property
    def usually_needs_pixels(self) -> bool:
        return 3 * self.needed > self.offered

    @property
    def usually_reuses(self) -> bool:
        return 3 * self.reused > self.needed


class Decoding(NamedTuple):
    """The settings for decoding an image file. `fallback` is called if C++ finds it damaged."""

    options: _core.DecodeOptions
    usage: Usage
    fallback: Callable[[], PIL.Image.Image] | None = None


class ImageSource:
    """An image file or pixel array, shared by a `LazyImage` and its deferred crops and resizes.

    The first use of a file decodes only the region that it needs. If there is a second use, or if
    earlier images had one, the whole file is decoded, and the pixels are kept until `release`.
    """

    belongs_to_sample = False  # If this is True, see Note [Late decoding].

    def __init__(self, content: bytes | Pixels, size: _core.Size, decoding: Decoding) -> None:
        self._original = self._content = content
        self._size, self._decoding = size, decoding
        self._uses, self._is_offered = 0, False
        self._needs_verifying = isinstance(content, bytes)
        self._job_ahead: _core.ImageJob | None = None

    @classmethod
    def of_pixels(cls, pixels: Pixels) -> "ImageSource":
        height, width, channels = pixels.shape
        decoding = Decoding(_PLAIN_OPTIONS[min(channels, 3)], Usage())
        return cls(pixels, _core.Size(height, width), decoding)

    @property
    def is_encoded(self) -> bool:
        """True if the image file has not been decoded, and no thread is decoding it."""
        return isinstance(self._content, bytes) and self._job_ahead is None

    def extended(self, steps: Sequence[_core.Step], pipeline: _core.Pipeline) -> _core.Pipeline:
        """Return a C++ pipeline that decodes this image, runs `steps`, and then `pipeline`."""
        return pipeline.preceded_by(steps, self._decoding.options, self._size)

    def job(
        self,
        extended: _core.Pipeline,
        seed: int,
        slots: tuple[NDArray[np.uint8], ...] = (),
        owners: Any = None,
    ) -> _core.ImageJob:
        """Return a job that runs the C++ pipeline `extended` on this image, on any thread.

        `slots` is memory for the output, such as rows of a batch tensor. The caller must handle the
        job's failure.
        """
        self._take_job_ahead()
        self._needs_verifying = False
        return _core.ImageJob(extended, self._content, seed, slots, owners)

    def pillow_job(
        self,
        extended: _core.Pipeline,
        seed: int,
        slots: tuple[NDArray[np.uint8], ...] = (),
        owners: Any = None,
    ) -> _core.ImageJob:
        """Decode this JPEG with Pillow, and return a job that runs `extended` on the pixels.

        It replaces a C++ decoding job that raised NeedsPillowError. The pixels are not kept,
        because the failed job has only checked the image rows that it needed.
        """
        return _core.ImageJob(extended, self._pillow_pixels(), seed, slots, owners)

    def run(self, extended: _core.Pipeline, seed: int) -> PipelineOutput:
        """Run the C++ pipeline `extended` on this image, on the calling thread without the GIL."""
        self._count_use()
        if self._uses == 1:
            if self.is_encoded and self._decoding.usage.usually_reuses:
                self._job_ahead = self._whole_job()
            with contextlib.suppress(DataError):  # The code below finds out what is at fault.
                return finish(self.job(extended, seed), lambda: self.pillow_job(extended, seed))
        self._decode()
        return finish(self.job(extended, seed))

    def pixels(self, steps: Sequence[_core.Step] = ()) -> Pixels:
        """Return the image after these steps. The caller must not change the array."""
        if steps:
            return _as_pixels(self.run(self.extended(steps, _TO_PIXELS), 0))
        self._count_use()
        return self._decode()

    def decode_ahead(self, pool: _core.ThreadPool) -> None:
        """Decode the file on other threads, if the user's code usually needs the pixels."""
        if self.is_encoded and not self._is_offered:
            self._is_offered, usage = True, self._decoding.usage
            usage.offered += 1
            if usage.usually_needs_pixels:
                self._job_ahead = self._whole_job()
                pool.submit(self._job_ahead)

    def verify(self) -> None:
        """Raise if the image file is damaged. Does nothing if a job was created to decode it."""
        if self._needs_verifying:
            self.pixels()

    def release(self) -> None:
        """Free an image file's decoded pixels, so that a PIL image kept by the user stays small."""
        self._content, self._job_ahead = self._original, None

    def decode_now(self) -> None:
        """Decode the whole file now, and raise DataError if it is damaged, with no fallback."""
        self._content, self._needs_verifying = self._whole_pixels(), False

    def _count_use(self) -> None:
        self._uses += 1
        self._decoding.usage.needed += self._uses == 1
        self._decoding.usage.reused += self._uses == 2

    def _whole_job(self) -> _core.ImageJob:
        return _core.ImageJob(self.extended((), _TO_PIXELS), self._content, 0, (), None)

    def _whole_pixels(self) -> Pixels:
        try:
            return _as_pixels(finish(self._whole_job()))
        except NeedsPillowError:
            return self._pillow_pixels()

    def _pillow_pixels(self) -> Pixels:
        whole = self.extended((), _TO_PIXELS)
        assert isinstance(self._original, bytes)
        jpeg = missing_codecs.decode_jpeg(self._original, whole)
        assert jpeg is not None
        pixels = pixels_of(jpeg.image.convert("L" if whole.shapes[0].channels == 1 else "RGB"))
        return _as_pixels(whole.run_on_pixels(pixels, jpeg.orientation, 0, ())[0].views)

    def _take_job_ahead(self) -> None:
        if job := self._job_ahead:
            self._job_ahead = None
            # It may have been cancelled, or belong to a parent process. Damage is found again.
            with contextlib.suppress(Exception):
                self._content = _as_pixels(finish(job))

    def _decode(self) -> Pixels:
        self._take_job_ahead()
        if isinstance(content := self._content, bytes):
            self._needs_verifying = True
            try:
                content = self._content = self._decode_with_fallback()
            except Exception as error:
                is_late = self.belongs_to_sample and decoding_guard.depth
                if is_late and not isinstance(error, MemoryError):
                    raise LateDecodingError(self, error) from None
                raise
        self._needs_verifying = False
        return content

    def _decode_with_fallback(self) -> Pixels:
        try:
            return self._whole_pixels()
        except DataError:
            if self._decoding.fallback is None:
                raise
        return np.ascontiguousarray(pixels_of(self._decoding.fallback())[..., :3])


def seems_complete(file: bytes) -> bool:
    """Return True if a JPEG, PNG or WebP file ends as its format prescribes."""
    if file.startswith(b"RIFF"):
        return len(file) >= 8 + int.from_bytes(file[4:8], "little")
    return file.endswith((b"\xff\xd9", b"IEND\xaeB`\x82"))


def finish(
    job: _core.ImageJob, retry: Callable[[], _core.ImageJob] | None = None
) -> PipelineOutput:
    """Return the result of a C++ image job, running it here unless another thread has started it.

    If the job raises NeedsPillowError, the job that `retry` returns runs in its place.
    """
    if not job.has_ended(0):
        job.work()
    try:
        while not job.wait(100):  # Python handles signals in between.
            pass
        return job.take().views
    except NeedsPillowError:
        if retry is None:
            raise
    return finish(retry())


def _as_pixels(output: PipelineOutput) -> Pixels:
    ((flat, height, width),) = output
    return flat.reshape(height, width, -1)
