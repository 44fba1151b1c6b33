import io

import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxmc
from jaxmc.metrics import evaluate, plot_confusion, plot_reliability


def drawn(plot, evaluation):
    axes = plot(evaluation, Figure() if plot is plot_confusion else Figure().subplots())
    axes.figure.savefig(io.BytesIO(), format="png", dpi=30)
    return axes


def test_few_classes_show_their_counts_and_their_names_as_text(held_out):
    y = np.array([r"$\oops$", "b"])[[0, 0, 0, 1, 1]]
    scores = np.array([[3, 0], [3, 0], [0, 3], [0, 3], [0, 0.1]])
    axes = drawn(plot_confusion, evaluate(*held_out(scores, y, 0.2)))
    cells = {text.get_position(): text.get_text() for text in axes.texts}
    assert cells == {(0, 0): "2", (1, 0): "1", (0, 1): "0*", (1, 1): "2*"}
    assert [label.get_text() for label in axes.get_yticklabels()] == [r"$\oops$", "b"]


def test_many_classes_name_their_commonest_mistakes(held_out):
    y = np.arange(450) % 150
    predicted = np.where(y == 7, 90, np.where(np.arange(450) == 3, 1, y))
    names = np.char.mod(r"$\c%03d$", y)
    axes = drawn(plot_confusion, evaluate(*held_out(np.eye(150)[predicted], names)))
    assert axes.texts[-1].get_text().splitlines()[1:] == [
        r"a   $\c007$ → $\c090$: 3",
        r"b   $\c003$ → $\c001$: 1",
    ]
    assert [text.xy for text in axes.texts[:2]] == [(90, 7), (1, 3)]


def test_the_reliability_diagram(held_out):
    y = np.array(["$A", r"$\b$"])[[0, 1, 1, 1, 0]]
    scores = np.log([[1, 3]] * 4 + [[19, 1]])
    axes = drawn(plot_reliability, evaluate(*held_out(scores, y)))
    np.testing.assert_allclose(axes.lines[1].get_xydata(), [[0.05, 0], [0.75, 0.75]])
    assert axes.get_xlabel() == r"held-out probability of class $\b$"
    with pytest.raises(ValueError, match="no reliability diagram"):
        plot_reliability(evaluate(*held_out(scores, y, loss=jaxmc.MaxHinge())))
