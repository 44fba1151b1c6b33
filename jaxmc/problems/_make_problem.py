"""The one entry for every kind of problem."""

from collections.abc import Callable
from typing import Any, Literal

from jax import Array
from jax.typing import ArrayLike

from jaxmc.kernels import Kernel
from jaxmc.losses import Loss
from jaxmc.problems._arguments import chosen_regularizer
from jaxmc.problems.chain import Chain
from jaxmc.problems.chain import _make_problem as sequences
from jaxmc.problems.flat import _make_problem as rows
from jaxmc.problems.flat._problem import FlatProblem
from jaxmc.regularizers import Regularizer


def make_problem(
    x: Any,
    y: Any,
    *,
    loss: Loss,
    lam: ArrayLike | None = None,
    C: ArrayLike | None = None,
    norm_order: ArrayLike = 2.0,
    regularizer: Regularizer | None = None,
    kernel: Kernel | Callable[[Array, Array], ArrayLike] | None = None,
    intercept: Literal[False, "free"] = False,
    weights: Any = None,
    mask: Any = None,
    cost: Any = None,
    class_cost: Any = None,
    num_classes: int | None = None,
    gram_budget: float = 2e9,
) -> FlatProblem:
    """The problem of minimising (1/n) Σ_i weights_i·loss(W·φ(x_i), y_i) + lam·R(W).

    Args:
        x: (n, d) features. A SciPy sparse matrix stays sparse, unless a third of its entries are
            not zero or there is a kernel. float32 data is solved in float32, and other data in
            float64 if JAX has it enabled. Or `Candidates`, or a `Chain`.
        y: (n,) integer labels from 0, or text, whose sorted values become the classes; for
            `Candidates`, each list's chosen position; for a `Chain`, (n, T) padded label sequences.
        loss: an object such as `MaxHinge()` or `MaxEnt(scale, margin)`.
        lam: the strength of regularisation. Give it or `C`.
        C: 1/(lam·n), as in LIBLINEAR.
        norm_order: p, from 1 to 2, for R = ½‖W‖²_{2,p}: the norm that is taken of the lengths of
            the class blocks.
        regularizer: another R in place of that, such as `jaxmc.regularizers.ElasticNet(0.5)`.
        kernel: one of `jaxmc.kernels`, or a positive semidefinite function of two rows. With
            `Precomputed()`, `x` is the (n, n) Gram matrix. By default φ(x) = x.
        intercept: "free" adds an intercept that is not penalised, as the last row of the
            parameters. By default there is none. For a penalised one, give `x` a constant column.
        weights: (n,) non-negative weights of the rows.
        mask: the candidates GEN(x), broadcast to (n, c). Each row's label must be one.
        cost: non-negative costs Δ, broadcast to (n, c); by default 1.
        class_cost: (c, c) costs, where row y is for examples with label y. Give it or `cost`.
        num_classes: c. By default the width of the mask or costs, or else the largest label + 1.
        gram_budget: the bytes that a kernel's Gram matrix may take. A larger one is not stored,
            but computed in blocks on every pass.

    Warns:
        UserWarning: if a class has no rows and `num_classes` was not given, or if pandas objects
            list the rows in different orders.

    Raises:
        ValueError: for a bad argument, naming it and its first bad row. The values of traced
            arguments are not checked.
    """
    if isinstance(y, Chain):
        raise ValueError("a Chain holds the tokens, so it must be x, the first argument")
    if not (intercept is False or (isinstance(intercept, str) and intercept == "free")):
        raise ValueError(
            f'intercept must be False or "free", but got {intercept!r}. For a penalised intercept, '
            "give x a constant column, or use jaxmc.kernels.WithIntercept"
        )
    kind: Any = sequences if isinstance(x, Chain) else rows
    return kind.make_problem(
        x,
        y,
        loss,
        chosen_regularizer(norm_order, regularizer),
        lam=lam,
        C=C,
        kernel=kernel,
        intercept=intercept or None,
        weights=weights,
        mask=mask,
        cost=cost,
        class_cost=class_cost,
        num_classes=num_classes,
        gram_budget=gram_budget,
    )
