"""The types of a config's values. pydantic checks them, and an error here names the key."""

import contextlib
import difflib
import functools
import json
import tomllib
import types
import typing
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import pydantic
from annotated_types import Ge, Gt, Interval, MinLen

# The text in an Annotated type is for messages.
Positive = Annotated[float, "a positive number", Gt(0)]
NonNegative = Annotated[float, "a number from 0", Ge(0)]
Count = Annotated[int, "a whole number from 1 to 2^31 - 1", Interval(gt=0, lt=2**31)]
Index = Annotated[int, "a whole number from 0 to 2^31 - 1", Interval(ge=0, lt=2**31)]
File = Annotated[str, "a path", MinLen(1)]

_NOUNS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
_RULES = pydantic.ConfigDict(strict=True, allow_inf_nan=False)


class FlagValue(str):
    """Text from the command line, whose type follows from the key that it sets."""

    def parsed(self) -> Any:
        """The TOML value that the text spells, or else the text."""
        with contextlib.suppress(tomllib.TOMLDecodeError):
            toml = self.lower() if self in ("True", "False") else self
            return tomllib.loads(f"value = {toml}")["value"]
        with contextlib.suppress(ValueError):
            return float(self)  # TOML has no ".5".
        return str(self)

    def as_list(self) -> list[Any]:
        """The items of a list whose brackets or quotes the user or the shell left out."""
        items = self.removeprefix("[").removesuffix("]").split(",")
        return [FlagValue(item.strip()).parsed() for item in items if item.strip()]

    def readings(self, hint: Any) -> list[Any]:
        """What the text can mean for a key of this type, the likeliest first."""
        text, parsed = str(self), self.parsed()
        if "," in text:
            return [self.as_list(), text] if parsed == text else [parsed, self.as_list(), text]
        # Where the key also takes a count, one number is never a list of one.
        return [parsed, text] if Count in typing.get_args(hint) else [parsed, text, self.as_list()]


def convert(key: str, value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, or a ValueError that names `key`.

    >>> convert("model.C", 1, Positive), convert("loo.rows", FlagValue("[3, 1]"), list[Index])
    (1.0, [3, 1])
    """
    for reading in value.readings(hint) if isinstance(value, FlagValue) else [value]:
        with contextlib.suppress(ValueError):
            return _adapter(hint).validate_python(_plain(reading))
    raise ValueError(f"{key} must be {describe(hint)}, not {value!r}.")


@functools.cache
def _adapter(hint: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(hint, config=_RULES)


def _plain(value: Any) -> Any:
    """The rules for all keys: 1e3 is a whole number, and no list or table is empty."""
    if value in ([], {}):
        raise ValueError("empty")
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def describe(hint: Any) -> str:
    """The values that `hint` allows, in words."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return ", or ".join(describe(option) for option in args if option is not type(None))
    if origin is Annotated:
        return args[1]
    if origin is Literal:
        return "one of " * (len(args) > 1) + ", ".join(map(json.dumps, args))
    if origin is list:
        return f"a non-empty list, each item {describe(args[0])}"
    if origin is dict:
        return f"a non-empty table, each value {describe(args[1])}"
    return _NOUNS[hint]


def nearest(word: str, choices: Iterable[str]) -> str:
    """The dotted key most like `word`; a match of the last part finds a key in the wrong table."""

    def likeness(choice: str) -> float:
        pairs = [(word, choice), (word.rpartition(".")[2], choice.rpartition(".")[2])]
        whole, last = (
            difflib.SequenceMatcher(None, a.lower(), b.lower()).ratio() for a, b in pairs
        )
        return whole + 2 * last

    return max(choices, key=likeness)
