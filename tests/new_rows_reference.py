"""A training problem, new rows, and their scores without each training row, by brute force."""

import dataclasses
import functools
import math
from fractions import Fraction

import numpy as np
import scipy.sparse
from reference import Case, cvxpy_solver, make_case, make_sparse_case, newton

import jaxmc

NEW = 12
# The references' own error.
SLACK = 2e-6


@dataclasses.dataclass(frozen=True, eq=False)
class Study:
    """`both` has the new rows after the training rows, with no weight."""

    both: Case

    def part(self, rows):
        names = ("x", "y", "weights", "mask", "cost")
        fields = {name: getattr(self.both, name) for name in names}
        return self.both.but(**{k: None if v is None else v[rows] for k, v in fields.items()})

    @property
    def train(self):
        return self.part(slice(-NEW))

    @property
    def new(self):
        return self.part(slice(-NEW, None))

    @property
    def x_new(self):
        return scipy.sparse.csr_array(self.new.x) if self.both.sparse else self.new.x

    @functools.cached_property
    def scores(self):
        """(n + 1, n + m, c): without each training row, and last with all of them."""
        case = self.both
        weights = [case.without(k).weights for k in range(len(case.y) - NEW + 1)]
        if case.loss.name == "max_ent" and case.norm_order == 2 and case.l1_ratio is None:
            start = newton(case)
            return np.array([case.phi @ newton(case.but(weights=w), start) for w in weights])
        return np.array([case.phi @ params for params in map(cvxpy_solver(case), weights)])

    @functools.cached_property
    def changes(self):
        losses = np.array([self.both.losses(scores)[-NEW:] for scores in self.scores])
        return (losses[:-1] - losses[-1]).T

    def sets(self, alpha, slack=0.0):
        """The exact jackknife+ sets, if each vote needs a lead of `slack`."""
        case, loss = self.both, self.both.loss
        scores = np.where(case.candidates, self.scores[:-1], -np.inf)
        has_probabilities = loss.name == "max_ent" and (loss.margin == 0 or case.cost is None)
        strange = strangeness(scores, loss if has_probabilities else None)
        rows = np.flatnonzero(case.weights)
        own = strange[rows, rows, case.y[rows]]
        votes = (own[:, None, None] + slack < strange[rows, -NEW:]).sum(0)
        quorum = math.ceil((1 - Fraction(str(alpha))) * (len(rows) + 1))
        return (votes < quorum) & case.candidates[-NEW:]


@functools.cache
def make_study(loss, C=1.0, seed=0, *, sparse=False, weighted=True, **fields):
    """30 training rows, of which three are equal. The first new row is one of them too."""
    if sparse:
        first, second = (make_sparse_case(loss, C, s, **fields) for s in (seed, seed + 1))
    else:
        first = second = make_case(loss, C, seed, shape=(30 + NEW, 4, 4), **fields)
        first.x[3:5] = first.x[2]
    joined = {
        name: np.concatenate([getattr(first, name)[:30], getattr(second, name)[-NEW:]])
        for name in ("x", "y", "weights", "mask", "cost")
        if getattr(first, name) is not None
    }
    joined["weights"][2] = 1
    for values in joined.values():
        values[30] = values[2]
    joined["weights"][30:] = 0
    if not weighted:
        joined["weights"] = 1.0 * (joined["weights"] > 0)
    return Study(first.but(**joined))


def strangeness(scores, loss):
    """The log odds against each class under a maxent loss, or with none its best rival's lead."""
    others = ~np.eye(scores.shape[-1], dtype=bool)
    if loss is None:
        return np.where(others, scores[..., None, :], -np.inf).max(-1) - scores
    shares = np.exp(loss.scale * (scores - scores.max(-1, keepdims=True)))
    shares *= shares @ others + np.exp(-loss.scale * loss.margin) * shares
    with np.errstate(divide="ignore"):
        return np.log(shares @ others) - np.log(shares)


def as_lists(study):
    """The same problem and new rows, as candidate lists with a block of features for each class."""

    def lists(case):
        features = np.einsum("id,jl->ijld", case.x, np.eye(case.num_classes))
        return jaxmc.Candidates(features.reshape(*case.mask.shape, -1), case.mask)

    case = study.train
    options = {"loss": case.loss, "C": case.C, "weights": case.weights, "cost": case.cost}
    return jaxmc.make_problem(lists(case), case.y, **options), lists(study.new)
