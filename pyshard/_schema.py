"""The fields of a dataset, and the shape of its samples."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from pyshard import _fields, _image
from pyshard._errors import ShardError, warn
from pyshard._fields import ABSENT, NO_DEFAULT, Field, Geometry, Key, MemberField
from pyshard._image import Image

Fields: TypeAlias = Mapping[str, Field | str] | Sequence[Field | str]

KEY = "__key__"
FIELDS_LIMIT = 1000
_TURNS = re.compile("Vertical|Augment")
_KEEPS_PLACES = re.compile(
    "tensor|toimage|topil|dtype|normali[sz]e|colou?r|gr[ae]y|rgb|blur|noise|solari|posteri|equali"
    "|contrast|sharp|invert|photometric|erasing|jpeg|channel|identity",
    re.IGNORECASE,
)
_TYPES: dict[str, Any] = {
    **dict.fromkeys(_image.EXTENSIONS, Image),
    **dict.fromkeys(("txt", "text", "transcript"), _fields.Text),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), _fields.Label),
    **dict.fromkeys(("json", "jsn"), _fields.Json),
    "npy": _fields.Array,
}


class Schema:
    def __init__(self, fields: Fields) -> None:
        if isinstance(fields, (str, bytes)) or not isinstance(fields, (Mapping, Sequence)):
            raise TypeError(f'fields must be a dict or a tuple, as ("jpg", "cls"), not {fields!r}')
        if not fields:
            raise ValueError("fields is empty; leave it out to get every member")
        self.is_dict = isinstance(fields, Mapping)
        entries = fields.items() if isinstance(fields, Mapping) else enumerate(fields)
        self.fields: dict[Any, Field] = {name: _field(name, entry) for name, entry in entries}
        for name, field in self.fields.items():
            if isinstance(field, Geometry):
                self._check_geometry(name, field)

    def _check_geometry(self, name: Any, field: Geometry) -> None:
        image = self.fields.get(field._image_field)
        if not isinstance(image, Image):
            images = [name for name, other in self.fields.items() if isinstance(other, Image)]
            raise ValueError(f"field {name!r}: {field!r} must name an image field: {images}")
        steps = [step for part in (image._program, *image._program.views) for step in part.python]
        for step in steps:
            steps += getattr(step, "transforms", [])
            if re.search("crop|flip", _fields.name_of(step), re.IGNORECASE):
                raise ValueError(
                    f"field {name!r}: Geometry cannot see {_fields.name_of(step)}, which runs in "
                    f"Python in {image!r}; move it before the first step that does"
                )
        if unseen := _unseen_steps(image):
            warn(
                f"field {name!r}: the seven integers of Geometry do not tell what "
                f"{', '.join(unseen)} may do to the places of pixels in {image!r}. They only hold "
                "the last native crop and the horizontal flip"
            )

    @classmethod
    def of_members(cls, members: Collection[str]) -> "Schema":
        """Every member by its extension, in the samples that have it."""
        if len(members) > FIELDS_LIMIT:
            raise ShardError(
                f"the shards have {len(members)} distinct fields, as {list(members)[:3]}, over the "
                f"limit of {FIELDS_LIMIT}. A key ends at the first dot of a member's name"
            )
        fields: dict[str, Field] = {KEY: Key()}
        for name in members:
            field = fields[name] = type_of(name)([name], default=ABSENT)
            field._sources = (name,)
        return cls(fields)

    def kinds(self) -> tuple[bool, list[tuple[Any, type]]]:
        """What two schemas must share for their samples to mix in a batch."""
        return self.is_dict, [(name, type(field)) for name, field in self.fields.items()]

    def required(self) -> dict[Any, MemberField]:
        return {
            name: field
            for name, field in self.fields.items()
            if isinstance(field, MemberField) and field._default is NO_DEFAULT
        }

    def pack(self, values: Iterable[Any]) -> Any:
        """A sample or a batch, from one value for each field."""
        if not self.is_dict:
            return tuple(values)
        named = zip(self.fields, values, strict=True)
        return {name: value for name, value in named if value is not ABSENT}

    def __repr__(self) -> str:
        return repr(self.pack(self.fields.values()))


def _unseen_steps(image: Image) -> list[str]:
    """The names of the steps that may move pixels in a way that Geometry does not show."""
    unseen = []
    for part in (image._program, *image._program.views):
        for is_native, steps in ((True, list(part.native)), (False, list(part.python))):
            for step in steps:
                name, inner = _fields.name_of(step), getattr(step, "transforms", None)
                if isinstance(inner, Iterable):
                    steps += () if is_native and name == "Views" else inner
                elif _TURNS.search(name) if is_native else not _KEEPS_PLACES.search(name):
                    unseen.append(name)
    return list(dict.fromkeys(unseen))


def _field(name: Any, entry: Field | str) -> Field:
    if isinstance(entry, Field):
        return entry
    if not isinstance(entry, str):
        raise TypeError(
            f'field {name!r} must be an extension, as "txt", or a field object, as pyshard.Text(), '
            f"not {entry!r}"
        )
    if entry == KEY:
        return Key()
    types = {type_of(source) for source in _fields.parse_source(entry)}
    if len(types) > 1:
        raise ValueError(
            f"field {name!r}: the extensions in {entry!r} are of different types; "
            f"name the one you want, as in pyshard.Bytes({entry!r})"
        )
    field: Field = types.pop()(entry)
    return field


def type_of(member: str) -> Any:
    plain = member.removesuffix(".gz")
    unknown = _fields.Bytes if plain == member else _fields.UnpackedBytes
    return _TYPES.get(plain.rpartition(".")[2], unknown)
