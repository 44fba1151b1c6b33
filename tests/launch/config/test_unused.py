"""No key is ignored in silence, and none that is used is called unused."""

import re
from pathlib import Path

import numpy as np
import pytest
from launch.runs import SPECIES, X, Y, iris_table, write_table

from jaxmc.data.dataset import Dataset
from jaxmc.launch.config import plan, unused

BASE = 'experiment = "fit"\ndata.train = "iris"\nmodel.C = 1\n'
LOO, SELECT = "experiment=leave_one_out", "experiment=select"
SYNTHETIC, NO_RISK = "data.train=synthetic", "bounds.risk=false"
NOISY = "solver.method=primal solver.optimizer=noisy_sgd solver.learning_rate=1"


@pytest.fixture
def named(tmp_path):
    def named(flags, content=BASE, kind="rows", form="CSV"):
        (tmp_path / "c.toml").write_text(content)
        loaded = plan.load(str(tmp_path / "c.toml"), dict(x.split("=", 1) for x in flags.split()))
        lines = unused.warnings(loaded, {"train": Dataset(X, None, kind=kind, form=form)})
        subjects = (re.match("(.*) (is|are) not used", line)[1] for line in lines)
        return {key for subject in subjects for key in re.split(", | and ", subject)}

    return named


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("seed=3 bounds.delta=.1 data.test=iris data.validation=iris solver.tol=1", ""),
        ("loo.rows=3 select.C=1,2 predict.model=m", "loo.rows select.C predict.model"),
        ("expected_risk.draws=3 synthetic.noise=1", "expected_risk.draws synthetic.noise"),
        (f"{LOO} loo.rows=3 loo.need=predictions seed=1", ""),
        (f"{LOO} loo.rows=3,4 seed=1 bounds.draws=9", "seed bounds.draws"),
        (f"{LOO} bounds.risk=true bounds.draws=9 seed=1", ""),
        (f"{LOO} data.fold=site data.test_folds=1", "data.fold"),
        ("experiment=audit loo.need=predictions data.fold=site", "loo.need data.fold"),
        ("data.fold=site", "data.fold"),
        ("data.fold=site data.test_folds=1", ""),
        (f"{SELECT} data.fold=site select.folds=data select.refine=false", "model.C"),
        (f"{SELECT} data.fold=site select.folds=3 seed=1", "model.C data.fold"),
        (f"{SELECT} data.fold=site select.refine=false", "model.C data.fold select.refine"),
        (f"{SELECT} select.norm_order=2,1.5 model.norm_order=1.5", "model.C model.norm_order"),
        ("model.loss=max_ent model.class_cost=[[0,2],[1,0]]", "model.class_cost"),
        ("model.loss=max_ent model.class_cost=[[0,2],[1,0]] model.margin=1", ""),
        (f"{SYNTHETIC} synthetic.wide_noise=1 synthetic.noise=1", "synthetic.wide_noise"),
        (f"{SYNTHETIC} synthetic.probabilities=.5,.5 synthetic.noise=1", "synthetic.noise"),
        (f"{SYNTHETIC} {NO_RISK} seed=1", ""),
        (f"{SYNTHETIC} {NO_RISK} seed=1 synthetic.seed=2", "seed"),
        (f"{NO_RISK} seed=1 data.test_rows=9", ""),
        (f"{NO_RISK} seed=1 {NOISY}", ""),
        ("experiment=consistency data.test=iris bounds.risk=true", "data.test bounds.risk"),
        ("experiment=complexity solver.tol=1 bounds.draws=9 seed=1", "solver.tol model.C"),
        (
            "experiment=predict predict.model=m data.test=a data.id=n data.scale=max_abs",
            "data.train model.C data.scale",
        ),
        (f"{LOO} sweep.seed=1,2", "seed"),
        ("sweep.experiment=fit,leave_one_out loo.rows=3", ""),
        ("sweep.model.loss=max_ent,max_hinge model.scale=2", ""),
    ],
)
def test_exactly_the_unused_keys_are_named(named, flags, expected):
    assert named(flags) == set(expected.split())


def test_keys_that_lists_do_not_use(named):
    flags = "bounds.risk=true data.intercept=true"
    assert named(flags, kind="lists") == {"bounds.risk", "data.intercept"}


def test_keys_that_a_format_does_not_use(named):
    flags = "experiment=predict predict.model=m data.test=a data.label=y data.index_base=0"
    assert named(flags, "", form="LIBSVM") == {"data.label"}
    assert named(flags, "", form="npz") == {"data.index_base"}
    assert named("data.sheet=2") == {"data.sheet"}
    assert not named("data.sheet=2 sweep.data.train=a.csv,b.xlsx")


def test_what_a_flag_makes_meaningless_is_named_unless_it_is_a_default(named):
    content = BASE + 'model.loss = "max_ent"\nmodel.scale = 2\nmodel.margin = 0\n'
    assert named("model.loss=max_hinge model.lam=1", content) == {"model.scale"}
    assert named("sweep.model.loss=max_hinge,sum_hinge", content) == {"model.scale"}
    content += 'sweep.seed = [0, 1]\nsweep.model.C = [1, 2]\nfigure = {x = "model.C", y = ["gap"]}'
    assert named("model.C=3", content) == {"figure.x", "figure.y"}


@pytest.mark.parametrize("name", ["fit", "leave_one_out", "audit", "hinge_limit", "expected_risk"])
def test_a_resolved_config_gets_no_warning(named, name):
    assert not named("", plan.load("audit_digits", {"experiment": name}).toml)


@pytest.mark.parametrize("data", ["a.csv --config.data.fold=site", "a.npz"])
def test_leave_one_out_says_that_groups_stay_in(launch, no_plots, data):
    sites = np.arange(150) % 5
    write_table("a.csv", iris_table(site=sites, species=SPECIES[Y]))
    np.savez(Path("a.npz"), X=X, y=Y, fold=sites)
    printed = launch(f"--config.{LOO} --config.data.train={data}").err
    assert re.search(r"warning: data.fold .* one by one, .* stays in.*select.folds = ", printed)
