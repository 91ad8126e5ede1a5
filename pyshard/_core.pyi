"""The compiled core. Names and paths go in as bytes, and come out as str."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Ints: TypeAlias = NDArray[np.int64]
_Seeds: TypeAlias = NDArray[np.uint64]
_Bytes: TypeAlias = NDArray[np.uint8]

VERSION: str
COMPILER: str
SIMD: str
FAST_JPEG: bool
SEEK_VERSION: int
JPEG_EXTENSIONS: tuple[str, ...]
CODECS: dict[str, str]
INDEX_VERSION: int
IMAGE_SIDE_LIMIT: int

# The index.

def hash_bytes(data: bytes, /) -> int: ...

class Segment:
    @staticmethod
    def open(path: bytes, disposable: bool, /) -> Segment: ...
    @staticmethod
    def of(content: bytes, /) -> Segment: ...
    def shards(self) -> list[tuple[str, int, int, int]]:
        """Path, size, and the times of the last write and the last change."""

def scan_source(
    name: bytes,
    size: int,
    modified: int,
    changed: int,
    damage: str,
    read: Callable[[int, int], Any],
    /,
) -> bytes:
    """A segment with the entry of one shard, whose bytes `read` gives by begin and end."""

class SeekFileEncoder:
    def head(self) -> bytes: ...
    def add(self, key: int, section: bytes, /) -> None: ...
    def tail(self) -> bytes: ...

class SeekFile:
    def __init__(self, path: bytes, /) -> None: ...
    def keys(self) -> list[int]: ...
    def section(self, number: int, /) -> bytes: ...
    def section_size(self, number: int, /) -> int: ...
    def is_intact(self, number: int, /) -> bool: ...

class Index:
    def __init__(
        self, shards: Iterable[tuple[Segment, int, bytes, bytes]], seek_files: Sequence[SeekFile], /
    ) -> None: ...
    def sizes(self) -> NDArray[np.uint64]:
        """Of each shard's plain tar."""
    def stamp(self, shard: int, /) -> tuple[int, int]:
        """Its size and its time of modification."""
    def seek_keys(self, published: bool, /) -> list[int]: ...
    def jpeg_bytes(self, shard: int, /) -> int: ...
    def starts(self) -> _Ints: ...
    def encode(self, published_names: Sequence[bytes] | None, /) -> bytes: ...
    def times_seen(self) -> dict[int, int]: ...
    def expect_times(self, times: dict[int, int], /) -> None: ...
    def complaints(self) -> list[tuple[int, str, str]]:
        """Shard, damage and warning."""
    def fingerprint(self) -> int: ...
    def field_counts(self) -> dict[str, int]: ...
    def keys(self, samples: _Ints, /) -> list[str]: ...
    def hash_keys(self, samples: _Ints, /) -> _Seeds: ...
    def samples_lacking(self, required: Sequence[Sequence[bytes]], /) -> _Ints: ...

class KeySet:
    """Distinct keys, numbered as they first arrive."""

    def __len__(self) -> int: ...
    def key(self, number: int, /) -> str: ...
    def add(self, keys: list[str | bytes], /) -> _Ints:
        """The number of each."""
    def match(self, index: Index, samples: _Ints, /) -> _Ints:
        """The number of each sample's key, or -1."""

# The order.

def draw_seed(seed: int, epoch: int, position: int, /) -> int: ...
def permute(size: int, seed: int, positions: _Ints, /) -> _Ints: ...
def compare_exchange(words: _Ints, index: int, expected: int, desired: int, /) -> bool: ...

class Share:
    def __init__(
        self,
        *,
        dataset_size: int,
        epoch_size: int,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        batch_size: int,
        rank: int,
        world_size: int,
        epoch: int,
        consumed: int,
        blocks: tuple[int, int, int] | None = None,  # Run, window and lanes.
        sources: Sequence[tuple[int, int]] = (),  # A mix's sizes and weights.
    ) -> None: ...
    @property
    def samples(self) -> int: ...
    @property
    def steps(self) -> int: ...
    def consumed_after(self, taken: int, /) -> int: ...
    def picks(self, first: int, count: int, /) -> tuple[_Ints, _Ints, _Seeds, NDArray[np.bool_]]:
        """Indices, positions, seeds and validity."""
    def windows(self, first: int, count: int, /) -> _Ints:
        """For the same samples, a number that names their round and window; 0 without blocks."""

# Images.

class Interpolation(enum.Enum):
    nearest = 0
    bilinear = 1
    bicubic = 2
    lanczos = 3

class PassOrder(enum.Enum):
    horizontal_first = 0
    by_aspect = 1
    by_shrinkage = 2

class PadMode(enum.Enum):
    constant = 0
    edge = 1
    reflect = 2
    symmetric = 3

class Dtype(enum.Enum):
    uint8 = 0
    float32 = 1
    float16 = 2
    bfloat16 = 3

class Size:
    height: int
    width: int
    def __init__(self, height: int, width: int, /) -> None: ...

class Padding:
    def __init__(self, left: int, top: int, right: int, bottom: int, /) -> None: ...

class Format:
    def __init__(
        self, dtype: Dtype, channels_last: bool, scale: Sequence[float], bias: Sequence[float], /
    ) -> None: ...

class DecodeOptions:
    def __init__(
        self,
        channels: int,
        exif_orientation: bool,
        background: Sequence[int] | None,
        reducing_gap: float,
        max_pixels: int,
        /,
    ) -> None: ...

class Step:
    @property
    def draws(self) -> bool: ...

class Magnitudes:
    def __init__(
        self,
        shear: float,
        shift_pixels: float,
        shift_share: float,
        degrees: float,
        enhance: float,
        bits: int,
        threshold: float,
        /,
    ) -> None: ...

_Range: TypeAlias = Sequence[float]
_Colour: TypeAlias = Sequence[int]

def auto_augment(
    count: int, bins: Sequence[Magnitudes], bilinear: bool, fill: _Colour, /
) -> Step: ...
def center_crop(size: Size, /) -> Step: ...
def color_jitter(ranges: Sequence[_Range | None], /) -> Step: ...
def either(probability: float, first: Sequence[Step], second: Sequence[Step], /) -> Step: ...
def gaussian_blur(kernel: Size, sigma: _Range, /) -> Step: ...
def grayscale(channels: int, /) -> Step: ...
def padding(padding: Padding, fill: _Colour, mode: PadMode, /) -> Step: ...
def random_crop(
    size: Size, padding: Padding, pad_if_needed: bool, fill: _Colour, mode: PadMode, /
) -> Step: ...
def random_erasing(scale: _Range, ratio: _Range, values: Sequence[float] | None, /) -> Step: ...
def random_horizontal_flip(probability: float, /) -> Step: ...
def random_resized_crop(
    size: Size, scale: _Range, ratio: _Range, interpolation: Interpolation, order: PassOrder, /
) -> Step: ...
def random_vertical_flip(probability: float, /) -> Step: ...
def resize(size: Size, interpolation: Interpolation, order: PassOrder, /) -> Step: ...
def resize_short_side(
    side: int, max_size: int | None, interpolation: Interpolation, order: PassOrder, /
) -> Step: ...
def resize_to_cover(frame: Size, interpolation: Interpolation, order: PassOrder, /) -> Step: ...
def rgb() -> Step: ...
def solarize(threshold: float, /) -> Step: ...
def short_side_size(size: Size, side: int, max_size: int | None, /) -> Size: ...
def draw_erased(
    size: Size, scale: _Range, ratio: _Range, seed: int, /
) -> tuple[int, int, int, int]: ...
def draw_resized_crop(
    size: Size, scale: _Range, ratio: _Range, seed: int, /
) -> tuple[int, int, int, int]: ...

class View:
    def __init__(self, steps: Sequence[Step], format: Format, /) -> None: ...

class Shape:
    size: Size | None
    channels: int

class Pipeline:
    def __init__(
        self, options: DecodeOptions, shared: Sequence[Step], views: Sequence[View], stream: int, /
    ) -> None: ...
    @property
    def shapes(self) -> list[Shape]: ...
    def check_size(self, height: int, width: int, /) -> None: ...
    def run_on_pixels(
        self, pixels: _Bytes, orientation: int, seed: int, slots: tuple[_Bytes, ...], /
    ) -> tuple[Any, list[tuple[int, ...]]]:
        """By view: the values with their height and width, or True if in slots; the geometry."""

# The engine.

class Job:
    def work(self) -> None: ...
    def cancel(self) -> None: ...
    def has_ended(self, timeout_ms: int, /) -> bool: ...
    def wait(self, timeout_ms: int, /) -> bool:
        """Whether the job is done. Raises if it failed or was cancelled."""

class ScanJob(Job):
    def __init__(self, paths: Sequence[bytes], /) -> None: ...
    def bytes_done(self) -> int: ...
    def segment(self) -> bytes: ...

class SeekJob(Job):
    def __init__(self, index: Index, shard: int, /) -> None: ...
    def bytes_done(self) -> int: ...
    def section(self) -> bytes: ...

class ReadSpec:
    def __init__(
        self, index: Index, columns: Sequence[tuple[Sequence[bytes], Pipeline | None]], /
    ) -> None: ...

class Fetch(Job):
    def __init__(self, spec: ReadSpec, samples: _Ints, indices: _Ints, pool: BufferPool, /) -> None:
        """With no indices, each member is a piece of its own."""
    def size(self) -> int: ...
    def reads(self) -> int: ...
    def remote_pieces(self) -> list[tuple[int, int, int, int]]:
        """Piece, shard, begin and end, by first use."""
    def needs(self, shard: int, begin: int, end: int, /) -> bool: ...
    def fill(self, piece: int, buffer: Any, /) -> None: ...
    def fail(self, piece: int, cause: bytes, code: int, /) -> None: ...
    def copy_out(self, sources: Sequence[Fetch], /) -> tuple[bytes, list[tuple[int, bytes, int]]]:
        """The arguments for `fill_all` and `fail` that make another fetch like this one."""
    def fill_all(self, content: bytes, /) -> None: ...
    def wait_for_all(self, timeout_ms: int, /) -> bool: ...

class BatchJob(Job):
    def __init__(
        self,
        spec: ReadSpec,
        samples: _Ints,
        seeds: _Seeds,
        rows: _Ints,
        slots: tuple[Any, ...],
        fetches: Sequence[Fetch],
        /,
    ) -> None: ...
    def timings(self) -> tuple[float, float, int]:
        """Its threads' seconds, those of them spent reading, and the slow reads."""
    def sample_with_bad_seek_table(self) -> int:
        """-1 if there is none."""
    def take_outcomes(self, column: int, /) -> list[Any]:
        """Bytes; an error's text; None if missing; an image's values, or True if in its slot."""
    def sources(self, column: int, /) -> list[int]: ...
    def geometry(self, column: int, /) -> list[list[tuple[int, ...]]]: ...

class ThreadPool:
    def __init__(self, threads: int, /) -> None: ...
    def submit(self, job: Job, /) -> None: ...
    def close(self) -> None: ...

class Lease: ...

class BufferPool:
    def __init__(self, most_kept: int, /) -> None: ...
    def take(self, size: int, /) -> Lease: ...
