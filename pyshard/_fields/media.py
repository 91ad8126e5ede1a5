"""What the fields for audio and video share, and `Duration`, which reads the length of either."""

import contextlib
import copy
import importlib
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

from pyshard import _core
from pyshard._base import checks
from pyshard._base.checks import Transform
from pyshard._base.errors import DataError
from pyshard._base.released import public
from pyshard._fields.field import (
    ABSENT,
    NO_DEFAULT,
    BindContext,
    FieldReader,
    MemberField,
    NativeWork,
    Samples,
)
from pyshard._fields.image import DEFAULT_MAX_PIXELS

VIDEO_EXTENSIONS = "mp4", "m4v", "mov", "webm", "mkv", "avi", "ts", "mpg", "mpeg", "flv", "wmv"
AUDIO_EXTENSIONS = "flac", "wav", "mp3", "ogg", "opus", "m4a", "aac", "aiff", "aif", "wma"
Start: TypeAlias = Literal["random", "center", "first"]

# FFmpeg also has formats, such as playlists, that open other files or URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,aac,mp3,flac,wav,aiff"
_FORMATS_WITHOUT_LENGTH = "aac", "mp3"  # FFmpeg estimates their length from the bit rate.
_UNKNOWN_LENGTH = 2**63 - 1
# A clip's start has its own random stream, so that it is independent of the transform's draws.
_START_STREAM = 2**32


class StreamReader(FieldReader):
    """Gives each sample's file to `decode`, with the sample's seed, on several threads.

    Only the parts of the file that `decode` uses are read. `transform` then runs on one thread.
    """

    transforms_default = True

    def __init__(
        self,
        field: MemberField,
        context: BindContext,
        decode: Callable[[Any, int], Any],
        transform: Transform | None = None,
        *,
        is_random: bool = False,
    ) -> None:
        self.work = NativeWork(field._named, is_random=is_random, is_streamed=True)
        self._default, self._decode, self._transform = field._default, decode, transform
        self.python_step = transform
        # Fields of one kind get different clips. The first Audio and Video get the same draw.
        self._number = sum(type(context.fields[name]) is type(field) for name in context.readers)

    def finish(self, samples: Samples) -> list[Any]:
        files = [samples.open(row, self.work.sources) for row in range(len(samples.indices))]
        values: list[Any] = [None] * len(files)
        present = [row for row, file in enumerate(files) if file is not None]

        def decode(row: int) -> None:
            with files[row] as file:
                values[row] = self._decode(
                    file, _core.draw_seed(int(samples.seeds[row]), self._number, 0)
                )

        def transform(row: int) -> None:
            if files[row] is None:
                values[row] = copy.deepcopy(self._default)
                if not self.transforms_default or values[row] is None or values[row] is ABSENT:
                    return
            if self._transform:
                values[row] = self._transform(values[row])

        samples.for_each(
            decode, lambda row: f"member {files[row].extension!r}", present, parallel=True
        )
        samples.for_each(transform, lambda _: "the field's transform")
        return values


def library(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ImportError(
            f"this field needs the package {name}. Install pyshard with its [{extra}] extra"
        ) from None


def checked_start(start: Start) -> Start:
    return checks.choice("start", start, ("random", "center", "first"))


def start_among(count: int, start: Start, seed: int) -> int:
    """Return at which of `count` possible places a clip starts."""
    if start == "random":
        return _core.draw_seed(seed, _START_STREAM, 0) * max(count, 1) >> 64
    return max(count - 1, 0) // 2 if start == "center" else 0


@contextlib.contextmanager
def open_stream(file: Any, *kinds: str) -> Iterator[Any]:
    """Open a file with PyAV, and yield its first stream of the first of `kinds` that it has."""
    av = library("av", kinds[0])
    file.seek(0)
    has_header = file.read(8)[4:] == b"ftyp"
    file.seek(0)
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    if has_header and kinds == ("video",):  # Otherwise FFmpeg would first decode some frames.
        options |= {"probesize": "32", "fpsprobesize": "0"}
    # Before version 19, PyAV raises on a tag that is not UTF-8, unless it gets this option.
    lenient = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
    try:
        with av.open(file, "r", container_options=options, **lenient) as container:
            streams = [stream for kind in kinds for stream in getattr(container.streams, kind)]
            is_cover = av.stream.Disposition.attached_pic
            stream = next((each for each in streams if not each.disposition & is_cover), None)
            if stream is None or stream.codec_context is None:
                raise DataError(
                    f"the file has no {' or '.join(kinds)} stream that FFmpeg can decode"
                )
            stream.codec_context.thread_count = 1
            # Valid video frames may refer to ones before a cut, which strict decoding refuses.
            is_video, limit = stream.type == "video", {"max_pixels": str(DEFAULT_MAX_PIXELS)}
            if is_video and stream.width * stream.height > DEFAULT_MAX_PIXELS:
                raise DataError(
                    f"its frames have {stream.width} x {stream.height} pixels, over the limit of "
                    f"{DEFAULT_MAX_PIXELS:,}"
                )
            stream.codec_context.options = limit if is_video else {"err_detect": "explode"}
            yield stream
    except av.FFmpegError as error:
        raise DataError(f"FFmpeg cannot decode it ({error.strerror})") from None


def all_packets(stream: Any) -> Iterator[Any]:
    """Yield a stream's packets. Raise if a Matroska file ends early, which FFmpeg ignores."""
    container, end = stream.container, 0.0
    if not container.format.name.startswith("matroska"):
        yield from container.demux(stream)
        return
    for packet in container.demux():
        if packet.pts is not None:
            end = max(end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream.index == stream.index:
            yield packet
    if end < 0.9 * (promised := (container.duration or 0) / 1e6) - 0.5:
        raise DataError(f"its data ends after {end:.1f} of its {promised:.1f} seconds")


def seconds_of(stream: Any) -> float | None:
    """Return the stream's length from the header, or None if FFmpeg could only estimate it."""
    if stream.duration is None or stream.container.format.name in _FORMATS_WITHOUT_LENGTH:
        return None
    return float(stream.duration * stream.time_base)


def open_sound(file: Any) -> Any:
    """Open a file with soundfile, or return None if that is not the best library for it."""
    soundfile, head = library("soundfile", "audio"), file.read(256)
    if head.startswith(b"ID3") and len(head) >= 10:  # The tag's size has 7 bits in each byte.
        file.seek(10 + sum(byte << 7 * n for n, byte in enumerate(head[9:5:-1])))
        head = file.read(256)
    file.seek(0)
    if b"OpusHead" in head[:64]:  # FFmpeg decodes Opus over twice as fast.
        return None
    try:
        # soundfile makes many small reads, which the buffer serves without running Python code.
        sound = soundfile.SoundFile(io.BufferedReader(file, 1 << 16))
    except soundfile.SoundFileError:
        return None
    is_estimate = sound.format == "MP3" and not (b"Xing" in head or b"Info" in head)
    if is_estimate or sound.frames == _UNKNOWN_LENGTH:
        sound.close()
        return None
    return sound


@public
class Duration(MemberField):
    """The length of an audio or video file in seconds, read from its header if that has one.

    Args:
        source: The member's extension, or several as "mp4;webm".
        transform: A function of the seconds.
        default: The value for a sample without the member.
    """

    _unpacks = False

    def __init__(
        self,
        source: str | Sequence[str],
        *,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, default)
        self._transform = checks.optional_callable("transform", transform)

    def __repr__(self) -> str:
        return f"Duration({';'.join(self._named)!r})"

    def bind(self, context: BindContext) -> FieldReader:
        for name in self._named:
            is_audio = _is_audio(name)
            library(*(("soundfile", "audio") if is_audio else ("av", "video")))
        return StreamReader(self, context, _duration, self._transform)


def _is_audio(extension: str) -> bool:
    return extension.rpartition(".")[2] in AUDIO_EXTENSIONS


def _duration(file: Any, seed: int) -> float:
    if _is_audio(file.extension) and (sound := open_sound(file)) is not None:
        with sound:
            return float(sound.frames / sound.samplerate)
    with open_stream(file, "video", "audio") as stream:
        if (seconds := seconds_of(stream)) is not None:
            return seconds
        if (
            stream.container.duration
            and stream.container.format.name not in _FORMATS_WITHOUT_LENGTH
        ):
            return float(stream.container.duration / 1e6)
        return float(sum(p.duration or 0 for p in all_packets(stream)) * stream.time_base)
