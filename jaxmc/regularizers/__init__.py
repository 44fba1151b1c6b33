"""The penalties R(W) that `jaxmc.make_problem` accepts."""

from jaxmc.regularizers._base import Regularizer
from jaxmc.regularizers._block_norm import BlockNorm
from jaxmc.regularizers._elastic_net import ElasticNet

__all__ = ["BlockNorm", "ElasticNet", "Regularizer"]
