"""Finds and reports the samples that lack a file that one of the dataset's fields reads."""

import copy
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pyshard._base.checks import Ints
from pyshard._base.errors import ShardError, warn
from pyshard._base.formats import first_dot_rule, to_bytes
from pyshard._fields.field import ABSENT, NO_DEFAULT, Field, FieldReader, MemberField, field_label
from pyshard._fields.parallel import joining_advice
from pyshard._fields.value import Bytes, decoding_field_class
from pyshard._index.shard_index import ShardIndex

REMEDY = 'pass on_missing="drop" to ShardDataset() itself, or give the field a default='
_PREFIXES_TRIED = 32  # Each takes a pass over the index.


class MissingMembers:
    """Checks that the samples in some shards have the tar members (files) that the fields read."""

    def __init__(
        self, index: ShardIndex, fields: Mapping[Any, Field], readers: Mapping[Any, FieldReader]
    ) -> None:
        self._index, self._counts = index, index.native.field_counts()
        self._label = functools.partial(field_label, fields=fields)
        self._fields = {n: copy.copy(f) for n, f in fields.items() if isinstance(f, MemberField)}
        for name, field in self._fields.items():
            field._sources = readers[name].work.sources  # A reader has expanded any patterns.
        self._required = {n: f for n, f in self._fields.items() if f._default is NO_DEFAULT}

    def samples(self) -> Ints:
        """Return the samples that lack the file of a required field, which is one with no default.

        This raises if no sample at all has that file. It warns about a field with a default whose
        extension looks wrong.
        """
        required = self._required
        for name, field in required.items():
            if self._is_never_found(field):
                raise self.error(0, name)
        for name, field in self._fields.items():
            if field._default is ABSENT or name in required:
                continue
            if self._is_never_found(field):
                warn(
                    f"no sample has a file for {self._label(name)}, so all "
                    f"{self._index.size:,} get its default. Check the field's extension. The "
                    f"extensions found are {sorted(self._counts)[:20]}"
                )
            elif (other := self._other_extensions(field)) is not None:
                count, advice = other
                warn(f"{count} samples get the default of {self._label(name)}; {advice}")
        return self._lacking([field._sources for field in required.values()])

    def error(self, sample: int, name: Any = None) -> ShardError:
        """Return the error for a sample that lacks a field's file.

        If all samples lack it, pass the field's `name`.
        """
        required = self._required
        advice = (
            "use one of those as the field's extension. If its files are in other tars, read them "
            "with pyshard.Joined(those_tars, field)"
        )
        if name is None:
            name = next(
                n for n, field in required.items() if sample in self._lacking([field._sources])
            )
            other = self._other_extensions(required[name], np.array([sample]))
            advice = self._joining_advice() or (REMEDY if other is None else other[1])
            if self._dotted_name(np.array([sample])):
                advice = "its files have a dot in their name"
        endings = tuple(f".{source}" for source in required[name]._named)
        if dotted := next((f for f in sorted(self._counts) if f.endswith(endings)), None):
            advice += f". Note that {first_dot_rule(dotted)}"
        elif set(self._counts) == {"tar"}:
            advice = "this tar holds other tars, so extract those and open them as the shards"
        counts = sorted(self._counts.items(), key=lambda item: -item[1])
        found = ", ".join(f"{member!r} ({count})" for member, count in counts[:20])
        return self._index.error(
            sample,
            f"the sample has no file for {self._label(name)}. The extensions found "
            f"in the {self._index.size} samples are {found}; {advice}",
        )

    def check_dropped(self, samples: Ints) -> None:
        """Raise if samples would be dropped only for having, say, ".jpeg" instead of ".jpg".

        It also raises if all would be dropped because their files are in parallel tars or folders,
        or some because their names have dots. It warns if only dropped samples have a field.
        """
        if self._joining_advice():
            raise self.error(int(samples[0]))
        if dotted := self._dotted_name(samples):
            sample, member = dotted
            first = next(iter(self._required.values()))
            cause = (
                "files with a dot in their name would be left out, although no field is missing, "
                f"because {first_dot_rule(member)}"
            )
            if all(isinstance(field, Bytes) for field in self._required.values()):
                warn(str(self._index.error(sample, cause)))
            else:
                raise self._index.error(sample, f"{cause}. {_how_to_drop(first)}")
        self._warn_of_unused_fields()
        for name, field in self._required.items():
            if (other := self._other_extensions(field, samples)) is None:
                continue
            count, advice = other
            cause = f"because they have no file for {self._label(name)}; {advice}"
            if isinstance(field, Bytes):  # Code that reads raw bytes may depend on their format.
                warn(f"{count:,} samples are left out, {cause}")
            else:
                raise ShardError(
                    f"{count:,} samples would be left out, {cause}. {_how_to_drop(field)}"
                )

    def _dotted_name(self, among: Ints) -> tuple[int, str] | None:
        """Find a sample that has every required file, but under a name such as v1.2.jpg.

        Returns the sample and one such extension, here "2.jpg". A word that several samples have
        in that place, as in "left.jpg", is taken to be a part of the extension.
        """
        used = {source for field in self._fields.values() for source in field._sources}
        wanted = [set(field._sources) for field in self._required.values()]
        by_prefix = defaultdict[str, list[list[str]]](lambda: [[] for _ in wanted])
        for member in sorted(self._counts.keys() - used):
            for dot in (n for n, character in enumerate(member) if character == "."):
                prefix, extension = member[:dot], member[dot + 1 :]
                if self._counts[member] > 1 and prefix.replace(".", "_").isidentifier():
                    continue
                for number, sources in enumerate(wanted):
                    if extension in sources:
                        by_prefix[prefix][number].append(member)
        complete = [members for members in by_prefix.values() if all(members)]
        if complete and len(wanted) == 1:  # Next to a.json, a.0.jpg is a part of the sample a.
            plain = [member for member in self._counts if "." not in member]
            among = np.intersect1d(among, self._lacking([plain])) if plain else among
        for members in complete[:_PREFIXES_TRIED]:
            if len(found := np.setdiff1d(among, self._lacking(members))):
                return int(found[0]), members[0][0]
        return None

    def _warn_of_unused_fields(self) -> None:
        """Warn about a field with a default whose files are all in samples that are dropped."""
        required = [field._sources for field in self._required.values()]
        for name, field in self._fields.items():
            if name in self._required or field._default is ABSENT or self._is_never_found(field):
                continue
            incomplete = len(self._lacking([*required, field._sources]))
            if len(self._lacking(required)) < incomplete == self._index.size:
                advice = self._joining_advice(name) or "check that a sample's files have one name"
                warn(
                    f"only samples that are left out have a file for {self._label(name)}, so all "
                    f"the others get its default; {advice}"
                )

    def _joining_advice(self, *optional: Any) -> str | None:
        """Return advice if no sample is complete, because its files are in different places."""
        extensions = {
            name: [source for source in field._sources if source in self._counts]
            for name, field in self._fields.items()
            if name in self._required or name in optional
        }
        if len(self._lacking(list(extensions.values()))) < self._index.size:
            return None
        return joining_advice(self._index, extensions)

    def _is_never_found(self, field: MemberField) -> bool:
        return self._index.size > 0 and not any(source in self._counts for source in field._sources)

    def _other_extensions(
        self, field: MemberField, among: Ints | None = None
    ) -> tuple[int, str] | None:
        """Count the samples that store a field under another extension, such as "jpeg" for "jpg".

        Returns the count and advice on how to read them, or None if there are no such samples.
        """
        used = {source for each in self._fields.values() for source in each._sources}
        stems = {_stem(source) for source in field._named}
        kinds = {decoding_field_class(source) for source in field._named} - {None}
        others = [
            member
            for member in self._counts
            if member not in used
            and _stem(member) in stems
            and decoding_field_class(member) in kinds
        ]
        if not others:
            return None
        lacking, without_others = self._lacking([field._sources]), self._lacking([others])
        if len(np.union1d(lacking, without_others)) < self._index.size:
            return None  # A sample has both, so they differ in meaning, like a photo and its mask.
        affected = np.setdiff1d(lacking, without_others, assume_unique=True)
        if not (count := len(affected) if among is None else int(np.isin(among, affected).sum())):
            return None
        sources = ";".join([*field._named, *others])
        advice = f"to also read {', '.join(map(repr, others))} files, use the field {sources!r}"
        if field._takes_any and stems == {""}:
            advice += f", or pyshard.{type(field).__name__}(), which reads any {field._takes_any}"
        return count, advice

    def _lacking(self, fields: Sequence[Sequence[str]]) -> Ints:
        """Return the samples that lack a file for any field, given each field's extensions."""
        if not fields:
            return np.empty(0, np.int64)
        sources = [list(map(to_bytes, names)) for names in fields]
        return self._index.native.samples_lacking(sources)


def _how_to_drop(field: MemberField) -> str:
    return (
        "To leave them out, open the shards with the field "
        f"pyshard.Bytes({';'.join(field._named)!r}), and then call with_fields()"
    )


def _stem(member: str) -> str:
    """Return "left" for the extension "left.jpg", which "left.png" may stand in for."""
    return member.removesuffix(".gz").rpartition(".")[0]
