"""Losses and kernels as the JSON of a model file: a name, and the constructor's parameters."""

import dataclasses
from typing import Any, NoReturn

import numpy as np

from jaxmc import kernels, losses


class UnknownPartError(Exception):
    """A file names a loss or a kernel that a later version may have."""


# No name of jaxmc's own starts like this.
_USER = "user:"


@dataclasses.dataclass(frozen=True)
class UnsavedLoss(losses.Loss):
    """Stands for a user's loss in a loaded model."""

    name: str  # type: ignore[misc]

    def value(self, violations: Any) -> NoReturn:
        raise ValueError(
            f"A model file does not hold the code of the loss {self.name.removeprefix(_USER)}: "
            "the model predicts, but its loss cannot be evaluated."
        )

    maximizer = value


def describe_loss(loss: losses.Loss) -> dict[str, Any]:
    """A `Composite` or a user's loss keeps only its name, since prediction needs no more."""
    if type(loss) in (losses.Composite, UnsavedLoss):
        return {"name": loss.name, "parameters": {}}
    if losses.BY_NAME.get(loss.name) is not type(loss):
        return {"name": f"{_USER}{loss.name}", "parameters": {}}
    return {"name": loss.name, "parameters": {k: float(v) for k, v in vars(loss).items()}}


def build_loss(record: dict[str, Any]) -> losses.Loss:
    """The reverse of `describe_loss`."""
    name = record["name"]
    if name == losses.Composite.name:
        return losses.Composite(_not_saved, _not_saved)
    if isinstance(name, str) and name.startswith(_USER):
        return UnsavedLoss(name)
    if name not in losses.BY_NAME:
        raise UnknownPartError(f"uses the loss {name!r}")
    return losses.BY_NAME[name](**record["parameters"])


def _not_saved(value: Any) -> NoReturn:
    raise ValueError(
        "A model file does not hold the psi and phi of a Composite: the model predicts, but its "
        "loss cannot be evaluated."
    )


def describe_kernel(kernel: kernels.Kernel) -> dict[str, Any]:
    """Refuses a user's kernel, which only a pickle could hold."""
    parameters: dict[str, Any]
    if type(kernel) is kernels.WithIntercept:
        parameters = {"kernel": describe_kernel(kernel.kernel)}
    elif kernels.BY_NAME.get(getattr(kernel, "name", "")) is type(kernel):
        kernel.validated(np.float64)
        parameters = {key: np.asarray(value).item() for key, value in vars(kernel).items()}
    else:
        raise ValueError(
            "A model with your own kernel cannot be saved, since a model file holds no "
            "code. Fit its Gram matrix with kernel=jaxmc.kernels.Precomputed(), and save that."
        )
    return {"name": kernel.name, "parameters": parameters}


def build_kernel(record: dict[str, Any]) -> kernels.Kernel:
    """The reverse of `describe_kernel`. No parameter takes its default."""
    name = record["name"]
    if name == kernels.WithIntercept.name:
        return kernels.WithIntercept(build_kernel(record["parameters"]["kernel"]))
    if name not in kernels.BY_NAME:
        raise UnknownPartError(f"uses the kernel {name!r}")
    parameters = record["parameters"]
    kernel = kernels.BY_NAME[name](**parameters)
    for key in vars(kernel):
        if type(parameters[key]) not in ((int,) if key == "degree" else (int, float)):
            raise ValueError(f"the kernel's {key} is {parameters[key]!r}.")
    kernel.validated(np.float64)
    return kernel
