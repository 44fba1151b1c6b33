"""The config's keys, their types and their defaults."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, Literal

import jax
import tomli_w

from jaxmc import losses
from jaxmc.data import scaling
from jaxmc.launch import optimizers, schema
from jaxmc.launch.schema import Count, Index, Positive, Text


class Table:
    """A TOML table. Its dataclass fields are keys; `parameters` holds those a choice brings."""

    @classmethod
    def hints(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """The type of each key that the table accepts, given the choices among its `values`."""
        return {key: hint for key, hint in cls.__annotations__.items() if key != "parameters"}


@dataclasses.dataclass(frozen=True)
class DataConfig(Table):
    train: Text
    test: Text | None = None
    scale: scaling.Method = "none"
    intercept: bool = True


@dataclasses.dataclass(frozen=True)
class ModelConfig(Table):
    loss: str = "max_hinge"
    C: Positive | None = None
    lam: Positive | None = None
    norm_order: float = 2.0
    class_cost: list[list[float]] | None = None
    parameters: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def hints(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        names: Any = Literal[tuple(losses._BY_NAME)]
        loss = losses._BY_NAME[schema.convert("model.loss", values.get("loss", cls.loss), names)]
        return super().hints(values) | dict.fromkeys(inspect.signature(loss).parameters, float)

    def __post_init__(self) -> None:
        if self.C is not None and self.lam is not None:
            raise ValueError("model.C and model.lam are both set; keep one, as C = 1/(lam·n).")
        if self.C is None and self.lam is None:
            raise ValueError("model.C or model.lam is required; C = 1 is a usual start.")
        if self.norm_order != 2:
            raise ValueError(f"model.norm_order is {self.norm_order:g}, and only 2 is supported.")
        # The resolved config records the loss's defaults too.
        self.parameters.update(vars(self.make_loss()))

    def make_loss(self) -> losses.Loss:
        return losses._BY_NAME[self.loss](**self.parameters)


@dataclasses.dataclass(frozen=True)
class SolverConfig(Table):
    method: Literal["auto", "newton", "dual_ascent", "primal"] = "auto"
    tol: Positive | None = None
    max_steps: Count | None = None
    optimizer: str | None = None
    parameters: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def hints(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        hints = super().hints(values)
        method = schema.convert("solver.method", values.get("method", cls.method), hints["method"])
        if method != "primal":
            del hints["optimizer"]
            return hints
        if "optimizer" not in values:
            raise ValueError('solver.method = "primal" needs solver.optimizer, such as "lbfgs".')
        optimizer = schema.convert("solver.optimizer", values["optimizer"], str)
        return hints | optimizers.parameter_hints(optimizer)


@dataclasses.dataclass(frozen=True)
class LooConfig(Table):
    need: Literal["scores", "predictions"] = "scores"
    score_tol: Positive | None = None
    rows: list[Index] | Count | None = None


def _default_dtype() -> Literal["float32", "float64"]:
    return "float32" if jax.default_backend() == "tpu" else "float64"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Table):
    experiment: Literal["fit", "leave_one_out"]
    seed: Index = 0
    dtype: Literal["float32", "float64"] = dataclasses.field(default_factory=_default_dtype)
    data: DataConfig
    model: ModelConfig
    solver: SolverConfig
    loo: LooConfig

    def to_toml(self) -> str:
        """A config file that gives this config again."""

        def as_table(items: list[tuple[str, Any]]) -> dict[str, Any]:
            table = {key: value for key, value in items if value is not None}
            parameters = table.pop("parameters", {})
            return table | dict(sorted(parameters.items()))

        return tomli_w.dumps(dataclasses.asdict(self, dict_factory=as_table))
