"""The public test of a loss, a regulariser, a kernel or a solver."""

import jax
from jax.typing import DTypeLike

from jaxmc._part import Part
from jaxmc.checks._trial import require_whole
from jaxmc.kernels import Kernel
from jaxmc.losses import Loss
from jaxmc.solvers import Solver


def check(part: Part, *, num_classes: int = 5, dtype: DTypeLike = float) -> None:
    """Tests a part of your own for the properties that jaxmc relies on.

    Args:
        part: a loss, a regulariser, a kernel or a solver.
        num_classes: the number of classes to try it with.
        dtype: the precision; by default float64 if JAX has it enabled.

    Raises:
        ValueError: naming the method, the property that it lacks, and a counter-example.
    """
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if isinstance(part, Loss):
        require_whole(part.validated(dtype), Loss)
    elif isinstance(part, Kernel):
        require_whole(part.validated(dtype), Kernel)
    elif isinstance(part, Solver):
        require_whole(part, Solver)
    else:
        raise ValueError(f"check takes a Loss, Regularizer, Kernel or Solver, but got {part!r}")
