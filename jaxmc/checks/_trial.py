"""How a property is tried on many inputs, and how its first counter-example is reported."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc._part import Part


class CheckError(ValueError):
    """A part lacks a property that jaxmc relies on."""


class Trial(NamedTuple):
    """One property of one method, on many inputs."""

    method: str
    claim: str
    """What follows the method's name in the message, such as "must not be negative"."""
    holds: Any
    """A boolean for each input. Write it so that a NaN gives false."""
    shown: Mapping[str, Any]
    """What to print of a counter-example. Each array's leading axes are those of `holds`."""


def fail(part: Part, method: str, claim: str) -> CheckError:
    """The error to raise."""
    return CheckError(f"{type(part).__name__}.{method} {claim}")


def require(part: Part, *trials: Trial) -> None:
    """Raises `CheckError` at the first input where one of these fails."""
    for trial in trials:
        if (wrong := np.argwhere(~np.atleast_1d(trial.holds))).size:
            where = tuple(wrong[0])[: np.ndim(trial.holds)]
            lines = (f"\n  {name} = {_text(each[where])}" for name, each in trial.shown.items())
            raise fail(part, trial.method, f"{trial.claim}. A counter-example:{''.join(lines)}")


def _text(values: Any) -> str:
    digits = {"float_kind": str}
    return np.array2string(np.asarray(values), 10**4, separator=", ", formatter=digits)  # type: ignore[arg-type]


def require_whole(part: Part, interface: type) -> None:
    """Refuses a part that overrides a final method, or holds what `jax.jit` cannot take."""
    for name, member in vars(interface).items():
        is_final = getattr(getattr(member, "fget", member), "__final__", False)
        if is_final and getattr(type(part), name) is not member:
            raise fail(part, name, f"is the same for every {interface.__name__}: do not write it")
    for path, leaf in jax.tree.leaves_with_path(part):
        if not isinstance(leaf, int | float | np.number | np.ndarray | jax.Array):
            raise fail(
                part,
                jax.tree_util.keystr(path)[1:],
                f"must be a number or an array, or be annotated bool, int or str, but is {leaf!r}",
            )


def traced(part: Part, method: str, like: Any, call: Callable[[], Any]) -> Any:
    """The result of `call`, which is being traced, and must have the shapes and types of `like`."""
    try:
        result = call()
    except CheckError:
        raise
    except Exception as error:
        claim = f"must be traceable, and take any leading axes, but raised {error!r}"
        raise fail(part, method, claim) from error
    if like is not None and (got := _types(result)) != (wanted := _types(like)):
        raise fail(part, method, f"must return {wanted}, but returned {got}")
    return result


def _types(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: f"{getattr(x, 'dtype', type(x).__name__)}{list(np.shape(x))}", tree
    )
