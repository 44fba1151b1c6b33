"""Importing this module gives the library's generic functions their forms for label sequences."""

from jaxmc._dispatch import extend
from jaxmc.models import _chain, _model
from jaxmc.models._chain import ChainModel
from jaxmc.problems import ChainProblem
from jaxmc.problems import _make_problem as ordinary
from jaxmc.problems.chain import _make_problem
from jaxmc.problems.chain._chain import Chain

_PREDICTION = {
    _model.scores: _chain.scores,
    _model.predict: _chain.predict,
    _model.probabilities: _chain.probabilities,
}

extend(Chain, {ordinary.make_problem: _make_problem.make_problem, **_PREDICTION})
extend(ChainModel, _PREDICTION)
extend(ChainProblem, {_model.make_model: _chain.make_model})
