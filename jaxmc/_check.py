"""The public test of a loss, a regulariser, a kernel or a solver."""

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxmc import _inputs
from jaxmc._part import Part, validated
from jaxmc.checks._kernel import check_kernel
from jaxmc.checks._loss import check_loss, reads_costs
from jaxmc.checks._regularizer import check_regularizer
from jaxmc.kernels import Kernel
from jaxmc.losses import Loss
from jaxmc.regularizers import Regularizer
from jaxmc.solvers import Solver
from jaxmc.solvers._check import check_solver


def check(
    part: Part, *, num_classes: int = 5, dtype: DTypeLike = float, x: ArrayLike | None = None
) -> None:
    """Tests a part of your own for the properties that jaxmc relies on.

    Args:
        part: a loss, a regulariser, a kernel or a solver.
        num_classes: the number of classes to try it with.
        dtype: the precision; by default float64 if JAX has it enabled.
        x: for a kernel, the rows to try it on; by default four features from 0 to 2. A
            regulariser is tried with as many features.

    Raises:
        ValueError: naming the method, the property that it lacks, and a counter-example.
    """
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if not _inputs.is_integer(num_classes) or num_classes < 2:
        raise ValueError(f"num_classes must be an integer of at least 2, but got {num_classes!r}")
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, but got {dtype}")
    if _inputs.is_traced([part, x]):
        raise ValueError("check needs concrete numbers: call it outside jit, vmap and grad")
    rng = np.random.default_rng(0)
    if isinstance(part, Loss):
        loss = validated(part, dtype)
        check_loss(loss, num_classes, dtype, None)
        if reads_costs(loss):
            cost = rng.choice([0, 0.1, 0.5, 1, 3], (64, num_classes)).astype(dtype)
            check_loss(loss, num_classes, dtype, cost)
    elif isinstance(part, Regularizer):
        width = 4 if x is None else np.shape(x)[-1]
        check_regularizer(validated(part, dtype), (width, num_classes), dtype)
    elif isinstance(part, Kernel):
        rows = rng.uniform(0, 2, (64, 4)) if x is None else x
        with jax.ensure_compile_time_eval():
            rows = np.asarray(_inputs.as_matrix(rows, "x"), dtype)
        check_kernel(validated(part, dtype), rows)
    elif isinstance(part, Solver):
        check_solver(part, num_classes, dtype)
    else:
        raise ValueError(f"check takes a Loss, Regularizer, Kernel or Solver, but got {part!r}")
