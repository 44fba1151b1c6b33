import types

import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxmc.launch.reports import plots

# The second row was screened, so its estimates are only the centre of a ball.
LOO = types.SimpleNamespace(
    refitted=np.array([True, False]),
    margin=np.array([-1.0, 3.0]),
    score_error=np.array([0.25, 2.0]),
    distance=np.array([0.5, 0.25]),
    distance_error=np.array([0.125, 0.5]),
)


@pytest.mark.parametrize(
    ("draw", "points", "bars"),
    [
        (plots.distances, {(7, 0.5)}, {(7, 0.375), (7, 0.625), (9, 0), (9, 0.75)}),
        (plots.held_out_margins, {(7, -1)}, {(7, -1.25), (7, -0.75), (9, 1), (9, 5)}),
    ],
)
def test_a_screened_row_is_drawn_as_its_range_only(draw, points, bars):
    axes = Figure().add_subplot()
    draw(axes, LOO, np.array([7.0, 9.0]))

    def drawn(marker):
        lines = [line for line in axes.lines if line.get_marker() == marker]
        return {(x, y) for line in lines for x, y in line.get_xydata() if np.isfinite(y)}

    assert (drawn("."), drawn("_")) == (points, bars)
