"""Stages that turn one item into one item, and what each tells of the members it uses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pyshard._base.errors import ShardError, describe
from pyshard.compat import _handlers
from pyshard.compat._handlers import Handler
from pyshard.compat._refusals import FILTER, UNEQUAL

Names = set[str] | None  # None where they cannot be told.
Choice = str | Sequence[str]  # As "jpg;png": the first that is present.


class Stage(ABC):
    required: Sequence[Sequence[str]] = ()  # A sample must have one name of each.

    def __init__(self, handler: Handler) -> None:
        self.handler = _handlers.check(handler)

    @abstractmethod
    def __call__(self, sample: Any) -> Any: ...

    def needs(self, later: Names) -> Names:
        """The names that matter in its input, if `later` matter in its output."""
        return None

    def origins(self, names: set[str]) -> Names:
        """The names in its input that can supply one of `names` in its output."""
        return None

    def over(self, items: Iterable[Any]) -> Iterator[Any]:
        """For batches, and in a WebLoader, where there is nothing to replace an item with."""
        for item in items:
            try:
                result = self(item)
            except Exception as error:
                _handlers.consult(self.handler, error)
                raise ShardError(
                    f"an item cannot be skipped after {describe(error)}, because {UNEQUAL}. Move "
                    "this call to the WebDataset, before batched(), where samples are replaced"
                ) from error
            yield not_none(result)


def not_none(result: Any) -> Any:
    if result is None:
        raise ValueError(f"map() returned None to drop a sample, but then {UNEQUAL}; {FILTER}")
    return result


class Map(Stage):
    def __init__(self, function: Callable[[Any], Any], handler: Handler) -> None:
        super().__init__(handler)
        _check_functions("map", [function])
        self._function = function

    def __call__(self, sample: Any) -> Any:
        result = self._function(sample)
        if isinstance(result, dict) and isinstance(sample, dict):
            result["__key__"] = sample.get("__key__")
        return result


class MapDict(Stage):
    def __init__(self, functions: Mapping[str, Callable[[Any], Any]], handler: Handler) -> None:
        super().__init__(handler)
        _check_functions("map_dict", functions.values())
        self._functions = functions
        self.required = [[name] for name in functions]

    def __call__(self, sample: Any) -> Any:
        return sample | {name: f(_first(sample, [name])) for name, f in self._functions.items()}

    def needs(self, later: Names) -> Names:
        return None if later is None else later.union(self._functions)

    def origins(self, names: set[str]) -> Names:
        return names


class MapTuple(Stage):
    def __init__(self, functions: Sequence[Callable[[Any], Any] | None], handler: Handler) -> None:
        super().__init__(handler)
        _check_functions("map_tuple", (f for f in functions if f is not None))
        self._functions = functions

    def __call__(self, sample: Any) -> Any:
        if not isinstance(sample, (tuple, list)):
            raise TypeError(f"map_tuple got a {type(sample).__name__}; call to_tuple() before it")
        pairs = zip(self._functions, sample, strict=False)
        mapped = [value if f is None else f(value) for f, value in pairs]
        return (*mapped, *sample[len(mapped) :])


class Rename(Stage):
    def __init__(self, choices: Mapping[str, Choice], keep: bool, handler: Handler) -> None:
        super().__init__(handler)
        self._sources = {name: _alternatives(choice) for name, choice in choices.items()}
        self._keep = keep
        self.required = list(self._sources.values())
        self._taken = set[str]().union(*self.required)

    def __call__(self, sample: Any) -> Any:
        kept = {n: v for n, v in sample.items() if self._keep and n not in self._taken}
        return kept | {name: _first(sample, names) for name, names in self._sources.items()}

    def needs(self, later: Names) -> Names:
        if not self._keep:
            return self._taken
        return None if later is None else later | self._taken

    def origins(self, names: set[str]) -> Names:
        kept = names - self._taken - self._sources.keys() if self._keep else set()
        return kept.union(*(self._sources.get(name, ()) for name in names))


class ToTuple(Stage):
    def __init__(
        self,
        choices: Sequence[Choice],
        missing_is_error: bool,
        none_is_error: bool | None,
        handler: Handler,
    ) -> None:
        super().__init__(handler)
        if len(choices) == 1 and isinstance(choices[0], str):
            choices = choices[0].split()
        self._sources = list(map(_alternatives, choices))
        self._missing_is_error = missing_is_error
        self._none_is_error = missing_is_error if none_is_error is None else none_is_error
        if missing_is_error or self._none_is_error:
            self.required = self._sources

    def __call__(self, sample: Any) -> Any:
        values = tuple(_first(sample, names, self._missing_is_error) for names in self._sources)
        if self._none_is_error and any(value is None for value in values):
            raise ValueError(f"one of {self._sources} is None; pass to_tuple(none_is_error=False)")
        return values

    def needs(self, later: Names) -> Names:
        return set[str]().union(*self._sources)


def _alternatives(choice: Choice) -> list[str]:
    names = choice.split(";") if isinstance(choice, str) else choice
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise TypeError(f'a field is named as "jpg" or "jpg;png", not as {choice!r}')
    return list(names)


def _first(sample: Any, names: Sequence[str], required: bool = True) -> Any:
    if not isinstance(sample, Mapping):
        raise TypeError(f"a {type(sample).__name__} has no named fields; call to_tuple() later")
    for name in names:
        if name in sample:
            return sample[name]
    if required:
        raise ValueError(f"the sample has no {';'.join(names)!r}, only {list(sample)}")
    return None


def _check_functions(call: str, functions: Iterable[object]) -> None:
    for function in functions:
        if not callable(function):
            raise TypeError(f"{call} takes callables, not {function!r}")
