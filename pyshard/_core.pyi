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
JSON_LIBRARY: str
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
    @staticmethod
    def end_sizes(sections: int, /) -> tuple[int, int]: ...
    def tail(self) -> bytes: ...

class SeekFile:
    def __init__(self, path: bytes, /) -> None: ...
    def keys(self) -> list[int]: ...
    def section(self, number: int, /) -> bytes: ...
    def section_size(self, number: int, /) -> int: ...
    def is_intact(self, number: int, /) -> bool: ...

class TarParser:
    """Splits a tar into its files while it arrives. Both methods raise DataError for damage."""

    def feed(self, chunk: bytes, files: list[tuple[str, bytes]], /) -> bool:
        """Append each file that ends in `chunk` to `files`. Return True at the end marker."""
    def finish(self) -> None: ...

class Index:
    def __init__(
        self, shards: Iterable[tuple[Segment, int, bytes, bytes]], seek_files: Sequence[SeekFile], /
    ) -> None: ...
    def sizes(self) -> NDArray[np.uint64]:
        """Of each shard's plain tar."""
    def stamp(self, shard: int, /) -> tuple[int, int]:
        """Its size and its time of modification."""
    def seek_keys(self, published: bool, /) -> list[int]: ...
    def attach(self, seek_files: Sequence[SeekFile], /) -> None: ...
    def has_seek_section(self, shard: int, /) -> bool: ...
    def jpeg_bytes(self, shard: int, /) -> int: ...
    def starts(self) -> _Ints: ...
    def encode(self, published_names: Sequence[bytes] | None, /) -> bytes: ...
    def times_seen(self) -> dict[int, int]: ...
    def expect_times(self, times: dict[int, int], /) -> None: ...
    def complaints(self) -> list[tuple[int, str, str]]:
        """Shard, damage and warning."""
    def fingerprint(self) -> int: ...
    def field_counts(self) -> dict[str, int]: ...
    def is_sequential(self, shard: int, /) -> bool:
        """False if the shard's samples are interleaved, or if a member is a link to another."""
    def keys(self, samples: _Ints, /) -> list[str]: ...
    def hash_keys(self, samples: _Ints, /) -> _Seeds: ...
    def samples_lacking(self, required: Sequence[Sequence[bytes]], /) -> _Ints: ...

# Strings are packed as their bounds, one more than there are of them, and their bytes.

def pack_strings(strings: list[str | bytes], errors: str, /) -> tuple[_Ints, NDArray[np.uint8]]: ...
def pack_keys(index: Index, samples: _Ints, /) -> tuple[_Ints, NDArray[np.uint8]]: ...
def unpack_strings(bounds: _Ints, text: NDArray[np.uint8], errors: str, /) -> list[str]: ...

class KeySet:
    """Distinct keys, numbered as they first arrive."""

    def __init__(self, by_number: bool = False) -> None:
        """With `by_number`, the leading zeros of a key that is all digits do not count."""
    def __len__(self) -> int: ...
    def make_room(self, keys: int, /) -> None: ...
    def key(self, number: int, /) -> str: ...
    def add(self, bounds: _Ints, text: NDArray[np.uint8], /) -> _Ints:
        """The number of each."""
    def find(self, bounds: _Ints, text: NDArray[np.uint8], /) -> _Ints:
        """The number of each, or -1."""

# The order.

def draw_seed(seed: int, epoch: int, position: int, /) -> int: ...
def draw_seeds(seed: int | _Seeds, epoch: int, positions: _Seeds, /) -> _Seeds: ...
def pack(lengths: _Ints, budget: int, seed: int | None, /) -> tuple[_Ints, _Ints]: ...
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
        sample_weights: tuple[_Ints, ...] = (),  # By source, running sums; empty if all are equal.
        repeats: int = 1,
        version_1_weights: bool = False,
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

class Arithmetic(enum.Enum):
    pillow = 0
    torch_v1 = 1
    torch_v2 = 2

class ErasedWith(enum.Enum):
    zeros = 0
    random_colour = 1
    noise = 2

class Interpolation(enum.Enum):
    nearest = 0
    nearest_exact = 1
    box = 2
    bilinear = 3
    hamming = 4
    bicubic = 5
    lanczos = 6

class Mixing(enum.Enum):
    torchvision = 0
    timm = 1
    timm_blended = 2

class Operation(enum.Enum):
    identity = 0
    shear_x = 1
    shear_y = 2
    shift_x = 3
    shift_y = 4
    rotate = 5
    brightness = 6
    saturation = 7
    contrast = 8
    sharpness = 9
    posterize = 10
    solarize = 11
    lift_shadows = 12
    autocontrast = 13
    equalize = 14
    blur = 15

class Placement(enum.Enum):
    centre = 0
    centre_down = 1
    random = 2

class ResizeRule(enum.Enum):
    horizontal_first = 0
    by_aspect = 1
    by_shrinkage = 2
    torch_bytes = 3
    torch_floats = 4
    float_tensor = 5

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
        self,
        dtype: Dtype,
        channels_last: bool,
        scale: Sequence[float],
        bias: Sequence[float],
        /,
    ) -> None: ...

class DecodeOptions:
    upright: bool | None
    all_frames: bool
    keeps_bytes: bool
    def __init__(
        self,
        channels: int,
        exif_orientation: bool,
        background: Sequence[int] | None,
        reducing_gap: float,
        max_pixels: int,
        /,
    ) -> None: ...

class Motion(enum.Flag):
    """The ways in which a step may move pixels. csrc/image/steps/steps.h explains them."""

    none = 0
    resize = 1
    crop = 2
    pad = 4
    mirror = 8
    warp = 16
    random = 32
    unknown = 64

class Step:
    @property
    def motion(self) -> Motion: ...
    def size_after(self, size: Size, /) -> Size | None: ...
    @property
    def draws(self) -> bool: ...

_Range: TypeAlias = Sequence[float]
_Point: TypeAlias = Sequence[float]
_Colour: TypeAlias = Sequence[int]
_Steps: TypeAlias = Sequence[Step]

class Amount:
    def __init__(self, *members: Any) -> None:
        """Those of transforms._operations.Amount."""

class Jitter:
    def __init__(self, probability: float, range: _Range, of_area: bool, /) -> None: ...

class Resizing:
    def __init__(self, interpolation: Interpolation, rule: ResizeRule, /) -> None: ...

class Style:
    def __init__(
        self, arithmetic: Arithmetic, interpolation: Interpolation, fill: _Colour | None, /
    ) -> None: ...

def aug_mix(chain: Step, width: int, alpha: float, mixing: Mixing, /) -> Step: ...
def choose(
    options: Sequence[_Steps], weights: _Range, count: Sequence[int], may_repeat: bool, /
) -> Step: ...
def color_jitter(ranges: Sequence[_Range | None], arithmetic: Arithmetic, /) -> Step: ...
def crop(top: int, left: int, height: int, width: int, /) -> Step: ...
def crop_or_pad(size: Size, placement: Placement, fill: _Range, mode: PadMode, /) -> Step: ...
def either(probability: float, first: _Steps, second: _Steps, /) -> Step: ...
def erase_several(
    scale: _Range, ratio: _Range, count: Sequence[int], by: ErasedWith, /
) -> Step: ...
def fixed_operation(operation: Operation, amount: float, style: Style, /) -> Step: ...
def gaussian_blur(kernel: Size, sigma: _Range, /) -> Step: ...
def grayscale(channels: int, arithmetic: Arithmetic, /) -> Step: ...
def operation(operation: Operation, amount: Amount, style: Style, /) -> Step: ...
def orient(exif_orientation: int, /) -> Step: ...
def padding(padding: Padding, fill: _Range, mode: PadMode, /) -> Step: ...
def random_affine(
    degrees: _Range,
    translate: _Point,
    scale: _Range,
    shear: Sequence[_Range],
    centre: _Point | None,
    style: Style,
    /,
) -> Step: ...
def random_area_crop(scale: _Range, ratio: _Range, /) -> Step: ...
def random_crop(
    size: Size, padding: Padding, pad_if_needed: bool, fill: _Range, mode: PadMode, /
) -> Step: ...
def random_erasing(
    scale: _Range, ratio: _Range, values: _Range | None, in_pixels: bool, /
) -> Step: ...
def random_horizontal_flip(probability: float, /) -> Step: ...
def random_perspective(distortion: float, style: Style, /) -> Step: ...
def random_resized_crop(size: Size, scale: _Range, ratio: _Range, how: Resizing, /) -> Step: ...
def random_rotation(
    degrees: _Range, expand: bool, centre: _Point | None, style: Style, /
) -> Step: ...
def random_shortest_size(sides: Sequence[int], max_size: int | None, how: Resizing, /) -> Step: ...
def random_vertical_flip(probability: float, /) -> Step: ...
def resize(size: Size, how: Resizing, /) -> Step: ...
def resize_keep_ratio(
    frame: Size, longest: float, scale: Jitter, aspect: Jitter, how: Resizing, /
) -> Step: ...
def resize_short_side(side: int | None, max_size: int | None, how: Resizing, /) -> Step: ...
def resize_to_patches(patch: Size, count: int, how: Resizing, /) -> Step: ...
def resize_to_patch_range(patch: int, least: int, most: int, how: Resizing, /) -> Step: ...
def resize_to_bucket(shapes: Sequence[Size], place: Placement, how: Resizing, /) -> Step: ...
def random_channel_order() -> Step: ...
def random_zoom_out(sides: _Range, fill: _Range, /) -> Step: ...
def rgb() -> Step: ...
def scale_jitter(frame: Size, scale: _Range, how: Resizing, /) -> Step: ...
def trim(border: int, /) -> Step: ...
def nearest_shape(size: Size, shapes: Sequence[Size], /) -> Size: ...
def covering_size(size: Size, shape: Size, /) -> Size: ...
def short_side_size(size: Size, side: int | None, max_size: int | None, /) -> Size: ...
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

class Geometry:
    """What a transform did to the places of an image's pixels."""

    @property
    def size(self) -> Size: ...
    @property
    def orientation(self) -> int: ...
    decoder_orientation: int
    def without_rotation(self) -> Geometry:
        """The same moves, as if the image had been stored as it is after the EXIF rotation."""
    def integers(self) -> tuple[int, ...]: ...
    def matrix(self) -> list[float]: ...
    def applied_orientation(self) -> int: ...
    def drawn_size(self, upright: bool, /) -> Size: ...
    def place_boxes(
        self, boxes: NDArray[np.float64], upright: bool, /
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]: ...

class MaskPipeline:
    def __init__(
        self,
        fill: bytes,
        levels: bytes,
        size: Size | None,
        max_pixels: int,
        upright: bool | None,
        /,
    ) -> None: ...
    def check_size(self, height: int, width: int, /) -> None: ...
    def run_on_values(
        self, values: _Bytes, leader: Geometry | None, slots: tuple[_Bytes, ...], /
    ) -> Decoded:
        """Run on `values`, an array of height x width x the bytes of one value."""

class Pipeline:
    def __init__(
        self, options: DecodeOptions, shared: Sequence[Step], views: Sequence[View], stream: int, /
    ) -> None: ...
    @property
    def shapes(self) -> list[Shape]: ...
    def starting_from(self, size: Size, /) -> Pipeline: ...
    def preceded_by(self, steps: _Steps, options: DecodeOptions, size: Size, /) -> Pipeline: ...
    def giving(self, size: Size, /) -> Pipeline: ...
    def shapes_for(self, sizes: _Ints, /) -> _Ints:
        """height << 32 | width; 0 where the steps refuse a size; -1 where it depends on a draw."""
    def shapes_from(self, size: Size, /) -> list[Shape]: ...
    def check_size(self, height: int, width: int, /) -> None: ...
    def jpeg_for_pillow(self, file: bytes, /) -> tuple[bytes, Size, int, int] | None:
        """Return the stream to decode, its size, its components and its EXIF orientation."""
    def run_on_pixels(
        self,
        pixels: _Bytes,
        orientation: int,
        seed: int,
        slots: tuple[_Bytes, ...],
        /,
        leader: Geometry | None = None,
    ) -> tuple[Decoded, list[Geometry]]: ...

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

class FieldOperation:
    """What a field does to its member in the native job. It may leave a member to Python."""

    @property
    def views(self) -> int:
        """The number of images that it gives for each member. It is 0 for a probe."""

class SampleCache:
    """Memory that this user's processes share under `name`, which holds bytes for each sample."""

    def __init__(self, name: int, size: int, entries: int, /) -> None: ...
    @property
    def capacity(self) -> int: ...

def image_operation(
    pipeline: Pipeline,
    seek_tables: SampleCache | None,
    pixels: SampleCache | None,
    cached_steps: int,
    /,
) -> FieldOperation: ...
def mask_operation(mask: MaskPipeline, /) -> FieldOperation: ...
def size_probe(exif_orientation: bool, /) -> FieldOperation: ...
def jpegs_opened() -> int: ...
def native_size(image: bytes, options: DecodeOptions, /) -> Size | None:
    """Return an image's size after any EXIF rotation, or None if no native codec reads it."""

def json_probe(path: Sequence[tuple[bytes, int]], /) -> FieldOperation | None:
    """Each step of the path is a name, and an index or -1. A build without simdjson gives None."""

class FieldSpec:
    def __init__(
        self,
        sources: Sequence[bytes],
        operation: FieldOperation | None = None,
        leader: int | None = None,
        reads_all: bool = False,
    ) -> None: ...

class ReadSpec:
    def __init__(self, index: Index, fields: Sequence[FieldSpec], /) -> None: ...
    def uses_seek_tables(self) -> bool: ...

class Fetch(Job):
    def __init__(
        self, spec: ReadSpec, samples: _Ints, indices: _Ints, pool: BufferPool, sparing: bool, /
    ) -> None:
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
    def timings(self) -> tuple[float, float, int, int, int]:
        """Its threads' seconds, those spent reading, the slow reads, and the two caches' hits."""
    def sample_with_bad_seek_table(self) -> int:
        """-1 if there is none."""

class Failure:
    """A member that cannot be read or decoded."""

    cause: str

class Probed:
    """The value that a probe has picked out of a member."""

    value: Any
    is_absent: bool  # The member is valid, but has no such value.

class Decoded:
    """An image or a mask after its native steps."""

    # Each view's bytes, height and width. It is empty if they were written into the batch's slots.
    views: list[tuple[_Bytes, int, int]]
    encoded: bytes  # The member as it is stored, if the pipeline's options keep it.

class FieldResults:
    """One field's results in a job that has ended. Its lists have an item for each member."""

    def __init__(self, job: BatchJob, field: int, /) -> None: ...
    def take(self) -> list[bytes | Decoded | Probed | Failure | None]:
        """Return the results, once. Bytes are for Python to decode. None is a missing member."""
    def sources(self) -> list[int]:
        """Return which of the field's sources each member is."""
    def geometry(self) -> list[list[Geometry]]:
        """Return the geometry of each view, or an empty list for a member that was not decoded."""
    def member_counts(self) -> list[int]:
        """Return how many results each sample has. That is 1 unless the field reads all sources."""
    def are_in_slots(self) -> bool:
        """Return True if every member was decoded into the batch."""
    def probed_values(self) -> list[Any] | None:
        """Return the probed values, or None unless every member has one."""
    def first_of_equal_size(self, max_prefix: int, /) -> tuple[bytes, int] | None:
        """If all results are bytes of one size, return the first and their common prefix's size."""
    def take_ends(self, memory: _Bytes, rows: list[int], /) -> None:
        """Fill these rows of `memory` with the last bytes of each member."""

class ImageJob(Job):
    """Runs a pipeline on a file or on pixels. It keeps the `owners` of the slots' memory alive."""

    def __init__(
        self,
        pipeline: Pipeline,
        image: bytes | _Bytes,
        seed: int,
        slots: tuple[_Bytes, ...],
        owners: object,
        /,
    ) -> None: ...
    def take(self) -> Decoded:
        """Return the result, once the job has ended. It has no views if they are in the slots."""

class ThreadPool:
    def __init__(self, threads: int, /) -> None: ...
    def submit(self, job: Job, first: bool = False) -> None: ...
    def close(self) -> None: ...

class Lease: ...

class BufferPool:
    def __init__(self, most_kept: int, /) -> None: ...
    def take(self, size: int, /) -> Lease: ...

class Member:
    """The place of one file in a shard."""

    @property
    def shard(self) -> int: ...
    @property
    def source(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def is_local(self) -> bool: ...
    def read_shard(self, begin: int, end: int, /) -> bytes: ...
    def check_header(self, header: bytes, /) -> None: ...

def find_member(index: Index, sample: int, sources: Sequence[bytes], /) -> Member | None: ...
