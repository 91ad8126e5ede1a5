"""The `Video` field.

A clip must have the frames that decoding the whole file would give. So the field first finds the
presentation times of the wanted frames without decoding, then seeks, and recognises the frames by
those times. A container whose times cannot be trusted, such as AVI, is decoded from its start.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard._base import checks
from pyshard._base.checks import Ints, Transform
from pyshard._base.errors import DataError
from pyshard._base.released import public
from pyshard._fields import media
from pyshard._fields.field import NO_DEFAULT, BindContext, FieldReader, MemberField
from pyshard._fields.image import Image
from pyshard._fields.python_steps import describe_steps
from pyshard.transforms._containers import apply_all
from pyshard.transforms._program import Program, step_name

MAX_CLIP_FRAMES = 4096
MAX_CLIP_BYTES = 2 << 30
MAX_FILE_FRAMES = 2_000_000

_TIMED_FORMATS = "mov", "matroska"
_MAX_REORDERED_FRAMES = 32  # No frame is stored further than this from its place in time.
_INTRA_FRAME = 1  # FFmpeg's AV_PICTURE_TYPE_I.
_TOLERANCE_SECONDS = 0.002  # Matroska rounds times to milliseconds.
# The EXIF orientation for each number of quarter turns to the left.
_ORIENTATIONS = 1, 8, 3, 6

Seconds = NDArray[np.float64]


@public
class Video(MemberField):
    """A clip as a frames x channels x height x width tensor. It needs the `video` extra.

    The frames are those that decoding the whole file gives, turned upright as a player shows them.
    A video that is too short for the clip repeats its last frame.

    Args:
        source: The member's extension, or several as "mp4;webm". By default, any video extension.
        frames: The number of frames in the clip.
        stride: Take every `stride`-th frame.
        fps: Resample the video to this many frames a second before `stride` applies. Frames are
            skipped or repeated, and never blended.
        start: Where the clip starts: "random", "center" or "first".
        transform: Steps as for `Image`. All frames get the same random crops, flips and colours. A
            step that runs in Python gets the whole clip as one tensor, so it must come after
            ``ToTensor``.
        default: The value for a sample without the member.

    Example:
        video = pyshard.Video(frames=8, stride=2, transform=[T.RandomResizedCrop(32), T.ToTensor()])
        assert pyshard.ShardDataset("demo/clips", (video,))[1][0].shape == (8, 3, 32, 32)
    """

    _unpacks = False

    def __init__(
        self,
        source: str | Sequence[str] = media.VIDEO_EXTENSIONS,
        *,
        frames: int,
        stride: int = 1,
        fps: float | None = None,
        start: media.Start = "random",
        transform: Transform | Sequence[Transform] | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, default)
        self._frames = checks.integer("frames", frames, 1, MAX_CLIP_FRAMES)
        self._stride = checks.integer("stride", stride, 1, MAX_FILE_FRAMES)
        if fps is not None and not (isinstance(fps, Real) and 1e-6 < fps < 1e6):
            raise ValueError(f"fps must be None or a positive number, not {fps!r}")
        self._fps, self._start = None if fps is None else float(fps), media.checked_start(start)
        self._image = Image(transform=transform, native=False)

    def __repr__(self) -> str:
        parts = [] if self._named == media.VIDEO_EXTENSIONS else [repr(";".join(self._named))]
        parts += [f"frames={self._frames}", *describe_steps(self._image._program)]
        return f"Video({', '.join(parts)})"

    def bind(self, context: BindContext) -> FieldReader:
        media.library("av", "video")
        compiled = self._image._current()
        if (program := compiled.program).views:
            raise ValueError("Video cannot use Views. Give the dataset a Video field for each view")
        if program.gives_pil:
            raise ValueError(
                f"the step {step_name(program.python[0])} of a Video cannot run in C++. A Python "
                "step gets the whole clip as a frames x channels x height x width tensor, so put "
                "it after ToTensor() or PILToTensor()"
            )
        reader = media.StreamReader(
            self,
            context,
            functools.partial(self._decode, program, program.pipeline(len(context.readers))),
            functools.partial(apply_all, program.python) if program.python else None,
            is_random=program.draws or self._start == "random",
        )
        reader.transforms_default = False
        reader.python_step = program.python[0] if program.python else None
        reader.transform, reader.watch = self._image._steps, compiled.watch
        return reader

    def _decode(self, program: Program, pipeline: Any, file: Any, seed: int) -> torch.Tensor:
        reformatter = media.library("av", "video").video.reformatter.VideoReformatter()

        def transform(frame: Any) -> torch.Tensor:
            pixels = reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            orientation = _ORIENTATIONS[_quarter_turns(frame)]
            decoded, _ = pipeline.run_on_pixels(np.ascontiguousarray(pixels), orientation, seed, ())
            image: torch.Tensor = program.images(decoded.views)[0]
            if image.nbytes * self._frames > MAX_CLIP_BYTES:
                raise DataError(
                    f"the clip is over the limit of {MAX_CLIP_BYTES >> 30} GB. Take fewer frames, "
                    "or resize them in the transform"
                )
            return image.as_subclass(torch.Tensor)

        with media.open_stream(file, "video") as stream:
            wanted = self._wanted_times(stream, file.size, seed)
            found = {f.pts: transform(f) for f in _frames_at(stream, wanted)} if wanted else {}
        if not wanted or found.keys() != set(wanted):
            wanted, found = self._decode_from_start(file, seed, transform)
        if len({image.shape for image in found.values()}) > 1:
            raise DataError("its frames change in size. Give the field a transform that resizes")
        return torch.stack([found[key] for key in wanted])

    def _decode_from_start(
        self, file: Any, seed: int, transform: Callable[[Any], torch.Tensor]
    ) -> tuple[list[int], dict[int, torch.Tensor]]:
        """Return the numbers of the clip's frames, and those frames by number."""
        with media.open_stream(file, "video") as stream:
            stamps = [packet.pts for packet in _shown(media.all_packets(stream))]
            times = np.arange(len(stamps)) / float(stream.average_rate or stream.guessed_rate or 1)
            if None not in stamps:
                times = np.sort(stamps) * float(stream.time_base)
        while True:
            wanted, found, count = self._numbers(times, seed).tolist(), {}, 0
            with media.open_stream(file, "video") as stream:
                for count, frame in enumerate(_checked(stream.container.decode(stream)), 1):
                    if count - 1 in wanted:
                        found[count - 1] = transform(frame)
                    if count > wanted[-1]:
                        return wanted, found
            times = times[len(times) - count :]  # The first packets of a cut may give no frame.

    def _span(self, times: Seconds, seed: int) -> tuple[int, int]:
        """Return the numbers of the clip's first and last frame, given the time of each frame."""
        if len(times) == 0:
            raise DataError("the video has no frames")
        steps = (self._frames - 1) * self._stride
        if self._fps is None:
            starts = len(times) - steps
        else:
            latest = times[-1] - steps / self._fps + _TOLERANCE_SECONDS
            starts = int(np.searchsorted(times, latest, "right"))
        first = media.start_among(starts, self._start, seed)
        return first, first + int(self._offsets(times[first:])[-1])

    def _offsets(self, times: Seconds) -> Ints:
        """Return the numbers of the clip's frames, if it starts with the first of `times`."""
        steps = np.arange(self._frames) * self._stride
        if self._fps is None:
            return np.minimum(steps, len(times) - 1)
        moments = times[0] + steps / self._fps + _TOLERANCE_SECONDS
        return np.searchsorted(times, moments, "right") - 1

    def _numbers(self, times: Seconds, seed: int) -> Ints:
        first, _ = self._span(times, seed)
        return first + self._offsets(times[first:])

    def _wanted_times(self, stream: Any, file_size: int, seed: int) -> list[int]:
        """Return the presentation times of the clip's frames, or none if those are unreliable."""
        container, unit = stream.container, float(stream.time_base)
        if not container.format.name.startswith(_TIMED_FORMATS):
            return []
        if container.format.name.startswith("mov") and stream.frames and len(stream.index_entries):
            return self._times_from_index(stream, file_size, seed)
        if not _are_distinct(times := [packet.pts for packet in _shown(media.all_packets(stream))]):
            return []
        ordered = np.sort(times)
        return list(ordered[self._numbers(ordered * unit, seed)].tolist())

    def _times_from_index(self, stream: Any, file_size: int, seed: int) -> list[int]:
        """Do the same for an MP4, whose index lists every frame, and read only the clip's packets.

        The index has only decoding times, but they tell how many frames precede each key frame.
        """
        _check_frame_count(len(stream.index_entries))
        rows = [(e.timestamp, e.pos, e.size, e.is_discard) for e in stream.index_entries]
        stamps, places, sizes, hidden = np.array(rows, np.int64).T
        if (places + sizes).max() > file_size:
            raise DataError("its data ends before the video does")
        shown, unit = np.flatnonzero(hidden == 0), float(stream.time_base)
        first, last = self._span(stamps[shown] * unit, seed)
        earliest = max(shown[first] - _MAX_REORDERED_FRAMES, 0)
        stream.container.seek(int(stamps[earliest]), stream=stream)
        packets = stream.container.demux(stream)
        head = next(packets)
        entries = np.flatnonzero(places == head.pos)
        if len(entries) != 1 or (before := int(np.searchsorted(shown, entries[0]))) > first:
            return []
        count = last - before + 2 * _MAX_REORDERED_FRAMES
        times = [p.pts for p in itertools.islice(_shown(itertools.chain([head], packets)), count)]
        if not _are_distinct(times) or len(ordered := np.sort(times)[first - before :]) == 0:
            return []
        return list(ordered[self._offsets(ordered * unit)].tolist())


def _are_distinct(times: list[Any]) -> bool:
    return None not in times and len(set(times)) == len(times)


def _shown(packets: Iterable[Any]) -> Iterator[Any]:
    """Leave out the packets that give no frame, such as those before the start of a cut."""
    for count, packet in enumerate(packets):
        _check_frame_count(count)
        if packet.size and not packet.is_discard:
            yield packet


def _frames_at(stream: Any, times: list[int]) -> Iterator[Any]:
    """Decode from the key frame before `times`, and yield the frames with those times.

    It stops early if the frames may differ from those of a full decode.
    """
    container, wanted = stream.container, set(times)
    for seconds_earlier in (0, 1, 10, 10_000):  # Some containers seek too far.
        container.seek(times[0] - int(seconds_earlier / stream.time_base), stream=stream)
        packets = container.demux(stream)
        if (head := next(packets)).pts is not None and head.pts <= times[0]:
            break
    # In HEVC, a frame that is marked as unused for reference may still serve higher layers.
    may_skip = stream.codec_context.name == "h264"
    is_clean = head.is_discard  # Such a packet is at the start of the file.
    for packet in itertools.chain([head], packets):
        if may_skip:
            stream.codec_context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        for frame in packet.decode():
            if None in (frame.pts, head.pts) or frame.pts < head.pts:
                continue
            # With intra refresh, a "key frame" is not whole, and the frames after it are wrong.
            is_clean = is_clean or (frame.pts == head.pts and frame.pict_type == _INTRA_FRAME)
            if not is_clean or frame.is_corrupt:
                return
            if frame.pts in wanted:
                yield frame
            if frame.pts >= times[-1]:
                return


def _checked(frames: Iterable[Any]) -> Iterator[Any]:
    for frame in frames:
        if frame.is_corrupt:
            raise DataError("a frame of the video is damaged")
        yield frame


def _check_frame_count(count: int) -> None:
    if count > MAX_FILE_FRAMES:
        raise DataError(f"the video is over the limit of {MAX_FILE_FRAMES:,} frames; split it")


def _quarter_turns(frame: Any) -> int:
    return int(round(frame.rotation / 90) % 4)


def video_size(file: Any, seed: int) -> torch.Tensor:
    """Return a video's upright height and width. FFmpeg reports the rotation only with a frame."""
    with media.open_stream(file, "video") as stream:
        if (frame := next(stream.container.decode(stream), None)) is None:
            raise DataError("the video has no frames")
        size = frame.height, frame.width
        return torch.tensor(size[::-1] if _quarter_turns(frame) % 2 else size, device="cpu")
