"""How a property is tried on many inputs, and how its first counter-example is reported."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._inputs import is_traced
from jaxmc._part import Part


class CheckError(ValueError):
    """A part lacks a property that jaxmc relies on."""


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["holds", "shown"],
    meta_fields=["method", "claim"],
)
@dataclasses.dataclass(frozen=True)
class Trial:
    """One property of one method, on many inputs."""

    method: str
    claim: str
    """What follows the method's name in the message, such as "must not be negative"."""
    holds: Any
    """A boolean for each input."""
    shown: Mapping[str, Any]
    """What to print of a counter-example. Each array's leading axes are those of `holds`."""


def fail(part: Part, method: str, claim: str) -> CheckError:
    """The error to raise."""
    return CheckError(f"{type(part).__name__}.{method} {claim}")


def run(trials: Any, part: Part, *inputs: Any) -> Array | None:
    """Runs a jitted function from a part and some inputs to a list of trials.

    Concrete values are tried at once, even under `jax.jit`, and once only: a failure raises
    `CheckError`. Traced ones cannot raise, so for them the result is whether all trials hold.
    """
    leaves, structure = jax.tree.flatten((part, *inputs))
    if is_traced(leaves):
        results = trials(*jax.lax.stop_gradient((part, *inputs)))
        return jnp.stack([trial.holds.all() for trial in results]).all()
    _run_once(trials, structure, _Values(leaves))
    return None


class _Values:
    """Arrays that are compared by their contents."""

    def __init__(self, leaves: list[Any]) -> None:
        self.leaves = leaves
        self._key = tuple((a.dtype, a.shape, a.tobytes()) for a in map(np.asarray, leaves))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Values) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)


@functools.lru_cache(64)
def _run_once(trials: Any, structure: Any, values: _Values) -> None:
    arguments = structure.unflatten(values.leaves)
    # A call of `trials` itself would become a part of any trace that is under way. It runs on
    # little data, so optimising its machine code would take longer than it saves.
    compiled = trials.lower(*arguments).compile({"xla_backend_optimization_level": 0})
    require(arguments[0], *compiled(*arguments))


def require(part: Part, *trials: Trial) -> None:
    """Raises `CheckError` at the first input where one of these fails."""
    for trial in trials:
        if (wrong := np.argwhere(~np.atleast_1d(trial.holds))).size:
            where = tuple(wrong[0])[: np.ndim(trial.holds)]
            lines = (
                f"\n  {name} = {_text(np.asarray(each)[where])}"
                for name, each in trial.shown.items()
            )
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
        claim = f"must be traceable, on arrays of the documented shapes, but raised {error!r}"
        raise fail(part, method, claim) from error
    if like is not None and (got := _types(result)) != (wanted := _types(like)):
        raise fail(part, method, f"must return {wanted}, but returned {got}")
    return result


def _types(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: f"{getattr(x, 'dtype', type(x).__name__)}{list(np.shape(x))}", tree
    )
