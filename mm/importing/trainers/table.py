"""A section of another trainer's config, which remembers the keys that a reader has looked at."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, overload

from pydantic import ConfigDict, TypeAdapter, ValidationError

from mm.common.errors import UserError

Value = TypeVar("Value")

_EMPTY: tuple[object, ...] = (None, "", [], {})
_OFF = ("false", "none", "0", "0.0")
MAX_NUMBER = 1e12


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True))


def _is_too_large(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_too_large, value))
    return isinstance(value, int | float) and abs(value) > MAX_NUMBER


class Table:
    """No message shows a value that was not asked for, since it may be a token."""

    def __init__(
        self, values: Mapping[str, Any], file: Path, name: str = "", fallback: "Table | None" = None
    ) -> None:
        """A key that is not among the `values` is looked for in `fallback`."""
        self.values = values
        self.file = file
        self.name = name
        self.fallback = fallback
        self._used: set[str] = set()
        self._children: dict[str, Table] = {}

    def __contains__(self, key: str) -> bool:
        return self._holder(key) is not None

    def _holder(self, key: str) -> "Table | None":
        if self.values.get(key) not in _EMPTY:
            return self
        return self.fallback._holder(key) if self.fallback else None

    def key(self, key: str) -> str:
        """Its dotted name, in the table that holds it."""
        name = (self._holder(key) or self).name
        return f"{name}.{key}" if name else key

    def error(self, key: str, cause: str) -> UserError:
        return UserError(f"{(self._holder(key) or self).file}: {self.key(key)} {cause}.")

    def ignore(self, *keys: str) -> None:
        """These make no difference to what is learned, so they are not listed."""
        self._used.update(keys)
        if self.fallback:
            self.fallback.ignore(*keys)

    def ignore_all(self) -> None:
        self.ignore(*self.values)

    def ignore_default(self, key: str, default: str | float) -> None:
        """With any other value, the key is still listed."""
        kind: Any = type(default)
        with suppress(ValidationError):
            if _adapter(kind).validate_python(self.values.get(key)) == default:
                self.ignore(key)

    @overload
    def get(self, key: str, kind: type[Value]) -> Value | None: ...
    @overload
    def get(self, key: str, kind: type[Value], default: Value) -> Value: ...
    @overload
    def get(self, key: str, kind: Any, default: Any = None) -> Any: ...
    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """The value as `kind`, such as `float` or `list[int]`. Text such as "1e-4" is converted."""
        self.ignore(key)
        if not (holder := self._holder(key)):
            return default
        try:
            value = _adapter(kind).validate_python(holder.values[key])
        except ValidationError as failure:
            cause = failure.errors()[0]["msg"].removeprefix("Input ")
            raise self.error(
                key, cause if cause.startswith("should") else f"is wrong: {cause}"
            ) from None
        if _is_too_large(value):
            raise self.error(key, f"is above the limit of {MAX_NUMBER:g}")
        return value

    def table(self, key: str, fallback: "Table | None" = None) -> "Table":
        """A section, which is empty if it is left out."""
        return self._child(key, self.get(key, dict[str, Any], {}), fallback)

    def tables(self, key: str, fallback: "Table | None" = None) -> list["Table"]:
        """A list of sections. One section alone counts as such a list."""
        if isinstance(self.values.get(key), dict):
            return [self.table(key, fallback)]
        items = self.get(key, list[dict[str, Any]], [])
        return [self._child(f"{key}.{index}", item, fallback) for index, item in enumerate(items)]

    def _child(self, key: str, values: Mapping[str, Any], fallback: "Table | None") -> "Table":
        name = f"{self.name}.{key}" if self.name else key
        return self._children.setdefault(key, Table(values, self.file, name, fallback))

    def unused(self) -> Iterator[str]:
        """The dotted names of the keys that nothing read, but for those that are empty or off."""
        for key, value in self.values.items():
            if not (key in self._used or value in _EMPTY or str(value).lower() in _OFF):
                yield self.key(key)
        for child in self._children.values():
            yield from child.unused()
