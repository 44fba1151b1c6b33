"""What prediction needs."""

from jaxmc.models._chain import ChainModel
from jaxmc.models._flat import is_cost_sensitive
from jaxmc.models._model import Label, Model
from jaxmc.models._predict import make_model, predict, predict_labels, probabilities, scores
from jaxmc.models._scaling import Scaling
from jaxmc.models._support import Support, kernel_scores

__all__ = [
    "ChainModel",
    "Label",
    "Model",
    "Scaling",
    "Support",
    "is_cost_sensitive",
    "kernel_scores",
    "make_model",
    "predict",
    "predict_labels",
    "probabilities",
    "scores",
]
