"""optax optimisers by name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxmc.launch.config import schema


def _factory(name: str) -> Callable[..., optax.GradientTransformation]:
    # The complete optimisers, unlike clip or scale_by_adam, are those defined beside adam.
    factories = {
        key: value
        for key, value in vars(optax).items()
        if inspect.isfunction(value) and value.__module__ == optax.adam.__module__
    }
    if name not in factories:
        raise ValueError(
            f'solver.optimizer: optax has no optimiser "{name}"; the nearest is '
            f'"{schema.nearest(name, factories)}".'
        )
    return factories[name]


def parameter_hints(name: str) -> dict[str, Any]:
    """The type of each parameter of `optax.<name>` that a config can set."""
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


def make_optimizer(
    name: str, parameters: Mapping[str, Any], seed: int
) -> optax.GradientTransformation:
    """Builds `optax.<name>(**parameters)` and traces one step, which compiles nothing."""
    factory = _factory(name)
    signature = inspect.signature(factory).parameters
    for key, parameter in signature.items():
        # Without a learning rate, some optimisers return the step with the wrong sign.
        required = parameter.default is parameter.empty or (key, name) == (
            "learning_rate",
            "adadelta",
        )
        if required and key not in parameters:
            raise ValueError(f'solver.{key} is required by the optimiser "{name}".')

    def step(params: jax.Array) -> Any:
        extra = {"value": params.sum(), "grad": params, "value_fn": jnp.sum}
        update = optax.with_extra_args_support(optimizer).update
        return update(params, optimizer.init(params), params, **extra)

    try:
        optimizer = factory(**parameters, **({"key": seed} if "key" in signature else {}))
        jax.eval_shape(step, jax.ShapeDtypeStruct((3, 2), jnp.float32))
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ValueError(f"solver: optax.{name} rejects {dict(parameters)}: {error}") from None
    return optimizer
