"""The check of a loss: what it must offer, and when it is run."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc._inputs import is_integer, is_traced
from jaxmc.checks import _loss_inputs, _loss_trials
from jaxmc.checks._loss_inputs import Inputs
from jaxmc.checks._trial import Trial, fail, require_whole, run, traced
from jaxmc.losses._base import DUAL_METHODS, Curvature, Loss


def reads_costs(loss: Loss) -> bool:
    """Whether costs do more to it than to shift the violations."""
    own = type(loss)
    return own.with_cost is not Loss.with_cost or own.required_margin is not Loss.required_margin


def check_loss(loss: Loss, num_classes: int, dtype: np.dtype, cost: Any) -> Array | None:
    """As `run`. `cost` is None, or has a row for each example."""
    require_whole(loss, Loss)
    inputs = _loss_inputs.draw(num_classes, dtype, not loss.centered)
    if cost is None or not reads_costs(loss):
        return run(_trials, loss, inputs, None)
    if is_traced(cost) and not is_traced([loss]):
        # This much can still raise.
        run(_trials, loss, inputs, None)
    return run(_trials, loss, inputs, _loss_inputs.sample_costs(cost, len(inputs.steps)))


@jax.jit
def _trials(loss: Loss, inputs: Inputs, cost: Array | None) -> list[Trial]:
    violations = inputs.violations
    row_loss = traced(loss, "with_cost", None, lambda: loss.with_cost(cost))
    _require_methods(loss, row_loss, violations.shape[-1])
    _require_shapes(row_loss, violations, leading=cost is not None)
    roundings = loss.input_roundings(violations.shape[-1])
    return _cost_trials(loss, violations, cost) + _loss_trials.trials(row_loss, inputs, roundings)


def _require_methods(loss: Loss, row_loss: Any, num_classes: int) -> None:
    def traits(loss: Loss) -> tuple[bool, ...]:
        optional = map(loss.provides, ("curvature", "maximizer_error"))
        return loss.smooth, loss.centered, loss.has_dual, *optional

    for name in ("smooth", "centered"):
        if not isinstance(getattr(loss, name), bool):
            raise fail(loss, name, "must be True or False")
    if not isinstance(row_loss, Loss) or traits(row_loss) != traits(loss):
        raise fail(loss, "with_cost", "must return a loss with the same methods and flags")
    require_whole(row_loss, Loss)
    if not loss.has_dual and not (loss.smooth and loss.provides("maximizer_error")):
        missing = " and ".join(name for name in DUAL_METHODS if not loss.provides(name))
        if loss.smooth:
            raise fail(loss, "maximizer_error", f"is missing: a certificate needs it, or {missing}")
        raise fail(
            loss, missing, "must be written: a loss that is not smooth is certified by its dual"
        )
    least = num_classes + 4 if loss.centered else 0
    if not is_integer(roundings := loss.input_roundings(num_classes)) or roundings < least:
        raise fail(
            loss, "input_roundings", f"must be an int of at least {least}, not {roundings!r}"
        )


def _require_shapes(loss: Loss, violations: Array, leading: bool) -> None:
    """On the inputs' shape with a further axis, and unless it holds their costs, on one row."""
    for shape in [(2, *violations.shape)] + [violations.shape[1:]] * (not leading):
        table, rows, one = (
            jax.ShapeDtypeStruct(s, violations.dtype) for s in (shape, shape[:-1], ())
        )
        calls: list[tuple[str, Any, tuple[Any, ...]]] = [
            ("value", rows, (table,)),
            ("maximizer", table, (table,)),
            ("value_error", rows, (table, rows)),
        ]
        if loss.has_dual:
            calls[2:2] = [
                ("potential", rows, (table,)),
                ("project", table, (table,)),
                ("prox", table, (table, rows)),
                ("prox", table, (table, one)),
                ("clip", table, (table,)),
                ("potential_size", rows, (table,)),
            ]
        if loss.smooth and loss.provides("maximizer_error"):
            calls.append(("maximizer_error", rows, (table, table, rows)))
        for name, like, arguments in calls:
            traced(loss, name, like, lambda: jax.eval_shape(getattr(loss, name), *arguments))  # noqa: B023
    if loss.provides("curvature"):
        zeros, step = jnp.zeros_like(violations), jnp.ones((), violations.dtype)
        curvature = traced(loss, "curvature", None, lambda: loss.curvature(zeros, zeros, step))
        if not isinstance(curvature, Curvature):
            raise fail(loss, "curvature", "must return a jaxmc.losses.Curvature")
        traced(loss, "curvature", (zeros, zeros), lambda: curvature[:2])


def _cost_trials(loss: Loss, violations: Array, cost: Array | None) -> list[Trial]:
    """A problem leaves out costs of 1, and zeroes those of classes that are no candidates."""
    if not reads_costs(loss):
        return []
    ones, rivals = jnp.ones_like(violations), violations > -jnp.inf

    def margins(cost: Array) -> Array:
        def call() -> Array:
            return jnp.broadcast_to(loss.required_margin(cost, ones.shape[-1]), ones.shape)

        return traced(loss, "required_margin", ones, call)

    whole = margins(ones[0, 0] if cost is None else cost)
    masked = margins(jnp.where(rivals, ones if cost is None else cost, 0))
    plain, unit = loss.with_cost(None).value(violations), loss.with_cost(ones).value(violations)
    tol = jnp.finfo(ones.dtype).eps ** 0.5 * (1 + abs(plain))
    return [
        Trial(
            "required_margin",
            "must give each class a finite margin that depends on no other class's cost",
            (~rivals | (jnp.isfinite(whole) & (whole == masked))).all(-1),
            {"margins": whole, "margins with some costs zeroed": masked},
        ),
        Trial(
            "with_cost",
            "must give the same loss for costs of 1 as for None",
            ~(abs(plain - unit) > tol),
            {"v": violations, "value for None": plain, "value for ones": unit},
        ),
    ]
