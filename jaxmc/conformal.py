"""Prediction sets with a guarantee of coverage, and no calibration split."""

from jaxmc._new_rows._jackknife import PredictionSets, jackknife_plus

__all__ = ["PredictionSets", "jackknife_plus"]
