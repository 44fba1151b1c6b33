import numpy as np
import pytest

import jaxmc


@pytest.fixture
def held_out():
    """Makes a problem, and a leave-one-out result for it with any scores and bounds."""

    def make(scores, y, score_error=0.0, loss=None, **options):
        rows, classes = scores.shape
        loss = loss or jaxmc.MaxEnt()
        if np.asarray(y).dtype.kind == "i":
            options["num_classes"] = classes
        problem = jaxmc.make_problem(np.ones((rows, 1)), y, loss=loss, C=1.0, **options)
        unread = ["margin", "loss", "loss_error", "distance", "distance_error"]
        unread += ["converged", "refitted", "error", "error_interval"]
        return problem, jaxmc.LeaveOneOut(
            rows=np.arange(rows),
            scores=scores,
            score_error=np.broadcast_to(score_error, rows),
            prediction=scores.argmax(1),
            certified=np.zeros(rows, bool),
            solution=jaxmc.Solution(
                **dict.fromkeys(jaxmc.Solution.__dataclass_fields__) | {"dual": scores}
            ),
            **dict.fromkeys(unread),
        )

    return make
