"""How features, a loss and a regulariser make an objective, and how its optimum is certified."""

from jaxmc.problems._base import Problem, Reading
from jaxmc.problems._certificate import Certificate
from jaxmc.problems.chain._problem import ChainProblem
from jaxmc.problems.flat._problem import FlatProblem

__all__ = ["Certificate", "ChainProblem", "FlatProblem", "Problem", "Reading"]
