"""The `Array` field, which reads .npy, .npz and .safetensors files as tensors."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch

from pyshard import _core
from pyshard._base.checks import Transform
from pyshard._base.errors import DataError
from pyshard._base.released import public
from pyshard._fields import decoding
from pyshard._fields.field import NO_DEFAULT, BindContext, FieldReader, Stack
from pyshard._fields.value import ValueField, ValueReader

T = TypeVar("T")

_MAX_HEADER_BYTES = 256
_NPY = b"\x93NUMPY"


@public
class Array(ValueField, extensions=("npy",)):
    """Reads a sample's .npy file as a tensor, or one array of its .npz or .safetensors file.

    `name` chooses the array if the file has several. Arrays of Python objects are refused, because
    loading them would run pickle.
    """

    _name: str | None = None

    def __init__(
        self,
        source: str | Sequence[str] = "npy",
        *,
        name: str | None = None,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, transform, default)
        if name is not None:
            if not isinstance(name, str):
                raise TypeError(f"name must be a string, not {name!r}")
            self._name = name

    def _arguments(self) -> list[str]:
        return super()._arguments() + [f"name={self._name!r}"] * (self._name is not None)

    def _decode(self, data: bytes) -> torch.Tensor:
        # A .safetensors file starts with a length, which may spell another format's signature. No
        # valid length spells all six bytes of .npy's, and no zip file has a brace at this offset.
        if data[8:9] == b"{" and not data.startswith(_NPY):
            return self._from_safetensors(data)
        if data.startswith(b"PK"):
            return self._from_npz(data)
        if self._name is not None and data.startswith(_NPY):
            raise DataError(
                "an .npy file holds one array, with no name; leave name= out of Array()"
            )
        return decoding.array(data)

    def _from_npz(self, data: bytes) -> torch.Tensor:
        with decoding.open_zip(data, ".npz") as archive:
            files = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            if any(name.endswith("data.pkl") for name in files):
                raise DataError("the file is a pickle from torch.save; store arrays as safetensors")
            decoding.check_zip_entries([info := self._chosen(files)])
            with archive.open(info) as file:
                content = file.read(info.file_size)  # Without a size, it would unpack everything.
        return decoding.array(content)

    def _from_safetensors(self, data: bytes) -> torch.Tensor:
        import safetensors.torch

        try:
            tensors = safetensors.torch.load(data)
        except (safetensors.SafetensorError, KeyError) as error:
            raise DataError(f"the file is not a valid .safetensors file ({error})") from error
        return self._chosen(tensors)

    def _chosen(self, arrays: Mapping[str, T]) -> T:
        if self._name is None and len(arrays) == 1:
            return next(iter(arrays.values()))
        if self._name is None or self._name not in arrays:
            raise DataError(
                f"the file holds the arrays {sorted(arrays)[:20]}; choose one with Array(name=...)"
            )
        return arrays[self._name]

    def bind(self, context: BindContext) -> FieldReader:
        return _ArrayReader(self)

    def _default_value(self) -> torch.Tensor:
        value = super()._default_value()
        tensor = torch.as_tensor(value)
        if tensor.dtype == torch.get_default_dtype() and not hasattr(value, "dtype"):
            return torch.as_tensor(value, dtype=torch.float32)
        return tensor


class _ArrayReader(ValueReader):
    def _whole_batch(self, results: _core.FieldResults) -> Stack | None:
        """Stack a batch's .npy files quickly if all have the same header, or else return None."""
        data, equal_bytes = results.first_of_equal_size(_MAX_HEADER_BYTES) or (b"", 0)
        if not data.startswith(_NPY):
            return None
        try:
            first = self.field._decode(data)
        except DataError:
            return None
        header = data[: 10 + int.from_bytes(data[8:10], "little")]
        is_plain = header[6] == 1 and b"'fortran_order': False" in header and b">" not in header
        if is_plain and len(header) <= equal_bytes and 0 < first.nbytes == len(data) - len(header):
            return Stack(tuple(first.shape), first.dtype, results.take_ends)
        return None
