"""optax optimisers by name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxmc.launch.config import schema
from jaxmc.solvers import _optax

_OFFERED = vars(optax.contrib) | vars(optax)


def _objection(name: str) -> str | None:
    """Why a config cannot use this name of optax's."""
    factory = _OFFERED[name]
    parameters = inspect.signature(factory).parameters if inspect.isfunction(factory) else {}
    required = [key for key, value in parameters.items() if value.default is value.empty]
    if any("GradientTransformation" in str(parameters[key].annotation) for key in required):
        return "it wraps another optimiser, which a config cannot give it"
    if name == "dpsgd":
        return "it takes a gradient for each row, and a step has only their sum"
    has_rate = any(key.endswith("learning_rate") for key in parameters)
    if not has_rate or name.startswith(("scale_by", "_")):
        return "it is a building block, and no optimiser by itself"
    return None


def _factory(name: str) -> Callable[..., optax.GradientTransformation]:
    if name not in _OFFERED:
        nearest = schema.nearest(name, (other for other in _OFFERED if not _objection(other)))
        raise ValueError(
            f'solver.optimizer: optax has no optimiser "{name}"; the nearest is "{nearest}".'
        )
    if objection := _objection(name):
        raise ValueError(f'solver.optimizer cannot be "{name}": {objection}. Try "lbfgs".')
    return _OFFERED[name]


def parameter_hints(name: str) -> dict[str, Any]:
    """The type of each parameter of the optimiser that a config can set."""
    hints: dict[str, Any] = {}
    for key, parameter in inspect.signature(_factory(name)).parameters.items():
        default = parameter.default
        if key.endswith("learning_rate"):
            hints[key] = schema.Positive
        elif key == "memory_size":
            hints[key] = schema.Count
        elif key in ("key", "seed") or "dtype" in key or "mask" in key:
            continue  # The run sets the first two; the others are for trees of parameters.
        elif default is None or default is parameter.empty:
            hints[key] = float
        elif type(default) in (bool, int, float, str):
            hints[key] = type(default)
    return hints


def is_random(name: str) -> bool:
    """Whether the optimiser takes the run's seed."""
    return "key" in inspect.signature(_factory(name)).parameters


def make_optimizer(
    name: str, parameters: Mapping[str, Any], seed: int
) -> optax.GradientTransformation:
    """Builds the optimiser, and refuses one that cannot take a step. Nothing is compiled."""
    factory = _factory(name)
    for key, parameter in inspect.signature(factory).parameters.items():
        # Without a learning rate, adadelta returns the step with the wrong sign.
        is_needed = (name, key) == ("adadelta", "learning_rate")
        if (parameter.default is parameter.empty or is_needed) and key not in parameters:
            raise ValueError(f'solver.{key} is required by the optimiser "{name}".')

    def first_step(params: jax.Array) -> Any:
        state = jax.tree.map(jnp.asarray, optimizer.init(params))
        return _optax.step(optimizer, jnp.sum, params, state)

    try:
        optimizer = factory(**parameters, **({"key": seed} if is_random(name) else {}))
        jax.eval_shape(first_step, jax.ShapeDtypeStruct((3, 2), jnp.float32))
    except (ArithmeticError, TypeError, ValueError) as error:
        cause = error.__cause__ or error
        raise ValueError(f"solver: optax.{name} rejects {dict(parameters)}: {cause}") from None
    return optimizer
