"""Replaces `decode` and `xdecode`, so that nothing is unpickled and images can stay encoded."""

import copy
import functools
import io
from collections.abc import Iterable, Iterator
from typing import Any

import PIL.Image
import torch
from webdataset import autodecode, filters

from pyshard._base.errors import warn
from pyshard._fields import decoding
from pyshard.compat._stages import Stage, Step
from pyshard.compat.tariterators import Sample
from pyshard.transforms._files import open_lazily
from pyshard.transforms._lazy import record_of
from pyshard.transforms._source import Usage

_PICKLE_EXTENSIONS = "pkl", "pickle", "pyd"


def _decode_without_pickle(key: str, data: bytes) -> Any:
    """Decode a member by its extension as webdataset does, but never run pickle's code."""
    extension = key.rpartition(".")[2]
    _check_limits(extension, data)
    if extension == "pth":
        return torch.load(io.BytesIO(data), weights_only=True, map_location="cpu")
    if extension in _PICKLE_EXTENSIONS and _is_default_decoder(autodecode.decoders.get(extension)):
        return _keep_pickled(extension, data)
    return autodecode.basichandlers(key, data)


def _check_limits(extension: str, data: bytes) -> None:
    """Raise if decoding the member would exceed one of the limits that pyshard's fields have."""
    if extension in ("npz", "pth") and data[:2] == b"PK":
        with decoding.open_zip(data, f".{extension}") as archive:
            decoding.check_zip_entries(archive.infolist())
    elif extension in ("json", "jsn"):
        decoding.check_json_size(data)


def _gunzip(key: str, data: bytes) -> Any:
    return autodecode.Continue(key[:-3], decoding.gunzip(data)) if key.endswith(".gz") else None


def _is_default_decoder(decoder: Any) -> bool:
    return getattr(decoder, "__module__", None) == "webdataset.autodecode"


def _keep_pickled(extension: str, data: bytes | io.BytesIO) -> bytes:
    warn(
        f".{extension} files in the shards stay bytes, because pyshard never unpickles data. If "
        f'you trust the shards, write decode(wds.handle_extension("{extension}", pickle.loads))'
    )
    return data if isinstance(data, bytes) else data.read()


def xdecode_step(stage: Stage) -> Step:
    """Return webdataset's `xdecode` without its default decoder for pickles."""
    defaults = [
        (pattern, functools.partial(_keep_pickled, "pyd") if f is filters.decode_pickle else f)
        for pattern, f in stage.kw.get("defaults", filters.default_decoders)
    ]
    return stage.in_python()._replace(run=stage.with_arguments(*stage.args, defaults=defaults))


class Decode:
    """Replaces webdataset's `decode` stage, and never unpickles data.

    After `make_lazy`, its PIL images are decoded only when their pixels are first used.
    """

    def __init__(self, stage: Stage) -> None:
        self._handler, self._is_map = stage.handler, "f" in stage.kw
        if self._is_map:
            self._decoder = copy.copy(stage.kw["f"])
        else:
            handlers = [autodecode.imagehandler(x) if isinstance(x, str) else x for x in stage.args]
            options = {name: value for name, value in stage.kw.items() if name != "handler"}
            self._decoder = autodecode.Decoder(handlers, **options)
        ours = {
            id(autodecode.basichandlers): _decode_without_pickle,
            id(autodecode.gzfilter): _gunzip,
        }
        self._decoder.handlers = [ours.get(id(each), each) for each in self._decoder.handlers]
        handlers = self._decoder.handlers if type(self._decoder) is autodecode.Decoder else []
        self._image_handler: Any = next(
            (h for h in handlers if type(h) is autodecode.ImageHandler), None
        )
        self._usage = Usage()
        self._sample: Sample = {}  # The sample that is being decoded.
        # The container ("pil", "numpy" or "torch"), the type of the values, and the PIL mode.
        self.spec: tuple[str, str | None, str] | None = None
        if self._image_handler is not None:
            container, values, mode = autodecode.imagespecs[self._image_handler.imagespec]
            self.spec = container, values, mode.upper()

    def make_lazy(self) -> None:
        position = self._decoder.handlers.index(self._image_handler)
        self._decoder.handlers[position] = self._lazy_image

    def __call__(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for self._sample in samples:
            try:
                decoded = self._decoder(self._sample)
            except Exception as error:
                if self._handler(error):
                    continue
                return
            if self._is_map and isinstance(decoded, dict):
                decoded["__key__"] = self._sample.get("__key__")
            if decoded is not None:
                yield decoded

    def _lazy_image(self, key: str, data: bytes) -> Any:
        if key.rpartition(".")[2].lower() not in self._image_handler.extensions:
            return None
        assert self.spec is not None
        # The image may outlive its sample, and must not keep the sample's other members alive.
        names = {name: self._sample.get(name) for name in ("__key__", "__url__")}
        decode = functools.partial(_decode_with_pillow, names, key, data, self.spec[2])
        is_bytes = type(data) is bytes
        image = open_lazily(data, self.spec[2], self._usage, decode) if is_bytes else None
        if (record := record_of(image)) is None:
            return self._image_handler(key, data)
        record.source.belongs_to_sample = True
        return image


def _decode_with_pillow(names: Sample, key: str, data: bytes, mode: str) -> PIL.Image.Image:
    """Decode an image whose decoding was deferred, and fail as webdataset's `decode` would."""
    try:
        return PIL.Image.open(io.BytesIO(data)).convert(mode)
    except Exception as cause:
        if not hasattr(autodecode, "DecodingError"):
            raise
        url, name, sample = names["__url__"], names["__key__"], {**names, key[1:]: data}
        raise autodecode.DecodingError(url=url, key=name, k=key[1:], sample=sample) from cause
