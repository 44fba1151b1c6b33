"""How features, a loss and a regulariser make an objective, and how its optimum is certified."""

from jaxmc.problems._arguments import chosen_regularizer, lam_of
from jaxmc.problems._base import Problem, Reading
from jaxmc.problems._certificate import Certificate
from jaxmc.problems._labels import as_classes, find_labels
from jaxmc.problems._make_problem import make_problem
from jaxmc.problems._objectives import dual_objective, duality_gap, primal_objective, project_dual
from jaxmc.problems.chain import Chain
from jaxmc.problems.chain._problem import ChainProblem
from jaxmc.problems.flat._beta_form import optimal_beta, partial_dual_objective, representer
from jaxmc.problems.flat._problem import FlatProblem
from jaxmc.problems.intercept._problem import FreeProblem

__all__ = [
    "Certificate",
    "Chain",
    "ChainProblem",
    "FlatProblem",
    "FreeProblem",
    "Problem",
    "Reading",
    "as_classes",
    "chosen_regularizer",
    "dual_objective",
    "duality_gap",
    "find_labels",
    "lam_of",
    "make_problem",
    "optimal_beta",
    "partial_dual_objective",
    "primal_objective",
    "project_dual",
    "representer",
]
