"""Importing this module gives the library's generic functions their forms for label sequences."""

from jaxmc._dispatch import extend, refusal
from jaxmc.bounds import _chain_facts
from jaxmc.bounds import _facts as facts
from jaxmc.bounds import _sample as sample
from jaxmc.bounds._conditions import NotApplicableError
from jaxmc.loo import _driver, _refit, _sequences
from jaxmc.models import _chain, _model
from jaxmc.models._chain import ChainModel
from jaxmc.problems import ChainProblem
from jaxmc.problems import _make_problem as ordinary
from jaxmc.problems.chain import _make_problem
from jaxmc.problems.chain._chain import Chain

_NO_BLOCKS = "one weight vector scores all labellings of a sequence, so there are no class blocks"
_PREDICTION = {
    _model.scores: _chain.scores,
    _model.predict: _chain.predict,
    _model.probabilities: _chain.probabilities,
}

extend(Chain, {ordinary.make_problem: _make_problem.make_problem, **_PREDICTION})
extend(ChainModel, _PREDICTION)
extend(
    ChainProblem,
    {
        _model.make_model: _chain.make_model,
        _refit.removed_solution: _sequences.removed_solution,
        _driver.finish: _sequences.finish,
        facts.read_facts: _chain_facts.read_facts,
        facts.held_out_means: _chain_facts.held_out_means,
        facts.least_margin: _chain_facts.least_margin,
        sample.read: refusal(
            f"the Gaussian-complexity bounds do not cover label sequences: {_NO_BLOCKS}. Use "
            "Zhang's leave-one-out bounds",
            NotApplicableError,
        ),
    },
)
