"""From the estimator's parameters to jaxmc's objects."""

from typing import Any

from jaxmc import kernels, losses

_KERNELS = kernels.BY_NAME | {"poly": kernels.Polynomial}


def make_loss(loss: Any) -> losses.Loss:
    """A loss from its name, or the object itself."""
    if isinstance(loss, losses.Loss):
        return loss
    if not isinstance(loss, str) or loss not in losses.BY_NAME:
        raise ValueError(
            f"loss must be one of {list(losses.BY_NAME)}, or an object such as "
            f"jaxmc.MaxEnt(margin=1.0), but got {loss!r}"
        )
    return losses.BY_NAME[loss]()


def make_kernel(kernel: Any, gamma: Any, degree: Any, coef0: Any) -> Any:
    """A kernel from its name and parameters. Anything but a name is left as it is."""
    if not isinstance(kernel, str):
        return kernel
    if kernel not in _KERNELS:
        raise ValueError(
            f"kernel must be None, one of {list(_KERNELS)}, an object of jaxmc.kernels or a "
            f"function of two rows, but got {kernel!r}"
        )
    if isinstance(gamma, str) and gamma != "scale":
        raise ValueError(f'gamma must be "scale" or a positive number, but got {gamma!r}')
    chosen = _KERNELS[kernel]
    if chosen is kernels.Polynomial:
        return kernels.Polynomial(degree, gamma, coef0)
    return kernels.RBF(gamma) if chosen is kernels.RBF else chosen()
