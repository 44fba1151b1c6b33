"""Validating TOML values against type annotations, with errors that name the key."""

import contextlib
import difflib
import json
import math
import tomllib
import types
import typing
from collections.abc import Iterable
from typing import Annotated, Any, Literal

# An Annotated type carries a description and a test.
Positive = Annotated[float, "a positive number", lambda value: value > 0]
NonNegative = Annotated[float, "a number from 0", lambda value: value >= 0]
Count = Annotated[int, "a whole number from 1 to 2^31 - 1", lambda value: 0 < value < 2**31]
Index = Annotated[int, "a whole number from 0 to 2^31 - 1", lambda value: 0 <= value < 2**31]
File = Annotated[str, "a path", bool]

_NOUNS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}


class FlagValue(str):
    """Text from the command line, whose type follows from the key that it sets."""

    def readings(self) -> list[Any]:
        """What the text can mean, the most specific first."""
        readings: list[Any] = []
        with contextlib.suppress(tomllib.TOMLDecodeError):
            toml = self.lower() if self in ("True", "False") else self
            readings.append(tomllib.loads(f"value = {toml}")["value"])
        with contextlib.suppress(ValueError):
            readings.append(float(self))  # TOML has no ".5".
        return [*readings, str(self)]

    def as_list(self) -> list[Any]:
        """The items of a list whose brackets or quotes the user or the shell left out."""
        items = self.removeprefix("[").removesuffix("]").split(",")
        return [FlagValue(item.strip()).readings()[0] for item in items if item.strip()]


class _MismatchError(Exception):
    pass


def convert(key: str, value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, or a ValueError that names `key`.

    >>> convert("model.C", 1, Positive), convert("loo.rows", FlagValue("[3, 1]"), list[Index])
    (1.0, [3, 1])
    """
    readings = [value]
    if isinstance(value, FlagValue):
        *readings, text = value.readings()
        if "," in value:
            readings += [value.as_list(), text]
        else:  # Where the key also takes a count, one number is never a list of one.
            readings += [text] if Count in typing.get_args(hint) else [text, value.as_list()]
    for reading in readings:
        with contextlib.suppress(_MismatchError, OverflowError):
            return _convert(reading, hint)
    raise ValueError(f"{key} must be {describe(hint)}, not {value!r}.")


def nearest(word: str, choices: Iterable[str]) -> str:
    """The dotted key most like `word`; a match of the last part finds a key in the wrong table."""

    def likeness(choice: str) -> float:
        pairs = [(word, choice), (word.rpartition(".")[2], choice.rpartition(".")[2])]
        whole, last = (
            difflib.SequenceMatcher(None, a.lower(), b.lower()).ratio() for a, b in pairs
        )
        return whole + 2 * last

    return max(choices, key=likeness)


def _convert(value: Any, hint: Any) -> Any:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        for option in args:
            with contextlib.suppress(_MismatchError):
                return _convert(value, option)
    elif origin is Annotated:
        if args[2](converted := _convert(value, args[0])):
            return converted
    elif origin is Literal:
        if value in args:
            return value
    elif origin is list:
        if isinstance(value, list) and value:
            return [_convert(item, args[0]) for item in value]
    elif origin is dict:
        if isinstance(value, dict) and value:
            return {key: _convert(item, args[1]) for key, item in value.items()}
    elif hint in (int, float):
        if type(value) in (int, float) and math.isfinite(value) and hint(value) == value:
            return hint(value)
    elif type(value) is hint:
        return value
    raise _MismatchError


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
