"""From a config and scaled examples to a problem and its solver, which must pair."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jaxmc
from jaxmc import kernels, solvers
from jaxmc.data.dataset import parse_label
from jaxmc.features._make_gram import GramError
from jaxmc.launch.config import schema
from jaxmc.launch.config.optimizers import make_optimizer
from jaxmc.launch.config.tables import SOLVERS, Config, ModelConfig
from jaxmc.launch.inputs.examples import Examples
from jaxmc.loo._refit import require_uniqueness
from jaxmc.models import Label
from jaxmc.selection._weights import with_class_weight
from jaxmc.solvers import _loop
from jaxmc.solvers._sharded import require_shardable

# The library's messages name its objects, where a config has these words.
_CONFIG_WORDS = {
    **{f"{solver.__name__}()": f'"{name}"' for name, solver in SOLVERS.items()},
    "jaxmc.solvers.Primal(optimizer)": '"primal"',
    "Primal(optimizer)": '"primal"',
    **{solver.__name__: f'"{name}"' for name, solver in SOLVERS.items()},
    **{loss.__name__: f'"{name}"' for name, loss in jaxmc.losses.BY_NAME.items()},
    "ElasticNet": 'the regularizer "elastic_net"',
    "Composite": 'the loss "composite"',
}
_NEEDS_PENALTY = ("complexity", "consistency", "expected_risk", "hinge_limit")


def make_solver(config: Config) -> solvers.Solver | None:
    """The solver of `[solver]`; None leaves the choice to the library."""
    table = config.solver
    if table.optimizer is not None:
        return solvers.Primal(make_optimizer(table.optimizer, table.parameters, config.seed))
    return None if table.method == "auto" else SOLVERS[table.method]()


def make_kernel(model: ModelConfig) -> kernels.Kernel | None:
    """The kernel without its intercept. Its gamma may still be "scale"."""
    if model.kernel == "none":
        return None
    return kernels.BY_NAME[model.kernel](**model.kernel_parameters())


def class_factors(model: ModelConfig, classes: tuple[Label, ...]) -> Any:
    """`model.class_weight`, with a table of the user's labels turned into one of class indices."""
    if not isinstance(model.class_weight, dict):
        return model.class_weight
    factors = {}
    for name, factor in model.class_weight.items():
        if (label := name if name in classes else parse_label(name)) not in classes:
            nearest = schema.nearest(name, map(str, classes))
            raise ValueError(
                f"model.class_weight has {name!r}, which is no label of data.train; the nearest "
                f"is {nearest!r}."
            )
        factors[classes.index(label)] = factor
    return factors


def shared_arguments(config: Config, train: Examples) -> dict[str, Any]:
    """What both `make_problem` and `select` take from a config and the training set."""
    model, size = config.model, len(train.classes)
    arguments = {"loss": model.make_loss(), **train.arguments()}
    if (cost := model.class_cost) is not None:
        if {len(cost), *map(len, cost)} != {size}:
            raise ValueError(
                f"model.class_cost must have {size} rows of {size}, one for each class."
            )
        arguments["class_cost"] = cost
    if "gram_budget" in model.parameters:
        arguments["gram_budget"] = model.parameters["gram_budget"]
    return arguments


def make_problem(config: Config, train: Examples, kernel: kernels.Kernel | None) -> jaxmc.Problem:
    """The problem of `[model]`. For a selection it stands for the grid, and has its least order."""
    model, arguments = config.model, shared_arguments(config, train)
    if config.experiment == "select":
        arguments |= {"C": 1.0} | model.penalty(min(config.select.norm_order or [model.norm_order]))
    else:
        arguments |= {"C": model.C, "lam": model.lam} | model.penalty(model.norm_order)
    if config.data.intercept == "free" and train.classes:
        arguments["intercept"] = "free"
    factors, x = class_factors(model, train.classes), train.arrange(train.x)
    try:
        weights = with_class_weight(factors, train.y, train.weights, len(train.classes))
        return jaxmc.make_problem(x, train.y, weights=weights, kernel=kernel, **arguments)
    except ValueError as error:
        if model.kernel == "precomputed" and isinstance(error, GramError):
            advice = "Check the serial numbers, and write the values with all their digits."
            raise ValueError(f"{config.data.train}: the {error}. {advice}") from None
        with about("[model]"):
            raise


def require_pairing(
    config: Config, problem: jaxmc.Problem, solver: solvers.Solver | None, sharded: bool
) -> None:
    """Refuses an experiment or a solver that cannot take the problem."""
    has_orders = config.experiment == "select" and config.select.norm_order
    if problem.free and (config.has_queries or config.experiment in _NEEDS_PENALTY):
        raise ValueError(
            f'experiment = "{config.experiment}" takes no free intercept: its bounds need every '
            "parameter to be penalised. Set data.intercept to true or false."
        )
    if config.leaves_out or config.has_queries or config.selects_by_rows:
        key = "model.norm_order" if problem.block_normed else "model.l1_ratio"
        if problem.free and problem.penalized.known_modulus != 0:
            key = "data.intercept"
        with about("select.norm_order" if has_orders else key):
            require_uniqueness(problem)
    if solver is not None:
        with about("solver.method"):
            _loop.resolve(problem, solver, None)
    if sharded:
        with about("solver.shard"):
            require_shardable(problem, solver)


@contextlib.contextmanager
def about(key: str, kind: type[ValueError] = ValueError) -> Iterator[None]:
    """Turns a refusal of the library's into one about `key`, in the words of a config."""
    try:
        yield
    except ValueError as error:
        message = str(error)
        for name, word in _CONFIG_WORDS.items():
            message = message.replace(name, word)
        raise kind(f"{key}: {message}") from None
