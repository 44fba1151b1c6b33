"""Preconditioned L-BFGS on P/lam, for maximum entropy. `optax.lbfgs` takes no preconditioner."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc.hessians._chain import Axes
from jaxmc.hessians._lbfgs import Memory
from jaxmc.problems import Certificate, ChainProblem
from jaxmc.problems.chain._gradient import Evaluation, evaluate
from jaxmc.problems.chain._recursions import split
from jaxmc.solvers._base import select
from jaxmc.solvers._chain._solver import ChainSolver


class _State(NamedTuple):
    params: Array
    point: Evaluation
    move: Array
    """The step to try next."""
    memory: Memory
    axes: Axes


@dataclasses.dataclass(frozen=True)
class QuasiNewton(ChainSolver):
    """A step is one evaluation, whether its line search accepts it or not."""

    check_every: ClassVar[int] = 100
    default_max_steps: ClassVar[int] = 20_000

    def init(self, problem: ChainProblem, params: Array, dual: Array) -> _State:
        # The first step has length 0 and is always accepted, so the evaluation is compiled once.
        zeros, infinity = jnp.zeros_like(params), jnp.full((), jnp.inf, params.dtype)
        point = Evaluation(infinity, zeros[0, 0], zeros, zeros[0], split(zeros)[1])
        return _State(params, point, zeros, Memory.empty(params), Axes.of(problem))

    def step(self, problem: ChainProblem, state: _State) -> _State:
        old, trial = state.point, state.params + state.move
        fresh = jnp.isinf(old.value)
        new = evaluate(problem, trial, jnp.where(fresh, jnp.inf, jnp.linalg.norm(old.gradient)))
        start, end = (old.gradient * state.move).sum(), (new.gradient * state.move).sum()
        # Near the optimum, values drown in rounding long before slopes do.
        level = (new.value <= old.value + new.noise) & (end <= -0.8 * start)
        lower = new.value < old.value + 1e-4 * start - new.noise
        accepted = fresh | (jnp.isfinite(new.value) & ((end <= 0) | level | lower))

        memory = state.memory.record(trial - state.params, new.gradient - old.gradient, accepted)
        params, point = select(accepted, (trial, new), (state.params, old))
        onward = -memory.solve(point.gradient, lambda vector: state.axes.solve(point, vector))
        secant = jnp.clip(jnp.nan_to_num(start / (start - end)), 0.1, 0.5)
        move = jnp.where(accepted, onward, secant * state.move)
        # Rounding can spoil the memory. Then it is dropped, at the price of one idle step.
        usable = jnp.isfinite(slope := (move * point.gradient).sum()) & (slope <= 0)
        return _State(params, point, jnp.where(usable, move, 0), memory.kept(usable), state.axes)

    def estimate(self, problem: Any, state: _State) -> Certificate:
        value = problem.lam * state.point.value
        guess = Certificate.estimate(problem, state.params, value, jnp.zeros_like(value))
        return guess._replace(residual_norm=jnp.linalg.norm(state.point.gradient))

    def propose(self, problem: ChainProblem, state: _State) -> tuple[Array, Array]:
        return state.params, state.params
