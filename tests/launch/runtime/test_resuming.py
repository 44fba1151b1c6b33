"""Sweeps, checkpoints, and the lock, within one process."""

import errno
import fcntl
import os
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from launch.runs import OUT, X, Y, column, logistic_regression, results, standardised, write_libsvm

from jaxmc.launch.experiments import fit
from jaxmc.launch.inputs import sharding
from jaxmc.launch.reports import outputs
from jaxmc.launch.runtime import cluster, store
from jaxmc.loo import _refit, _settling

pytestmark = pytest.mark.usefixtures("no_plots")

LOO = "--config.experiment=leave_one_out"
SWEEP = "--config.sweep.model.C=0.1,1,10"


def line(name, kind=float):
    return column(name, kind, "sweep.csv").tolist()


@pytest.fixture
def fitted(monkeypatch):
    """The values of C that are fitted. Each key of `.faults` raises its value instead."""

    class Fitted(list):
        def solve(self, job, solve=fit.solve):
            if job.config.model.C in self.faults:
                raise self.faults[job.config.model.C]
            self.append(job.config.model.C)
            return solve(job)

    found = Fitted()
    found.faults = {}
    monkeypatch.setattr(fit, "solve", found.solve)
    return found


@pytest.fixture
def interrupt(launch, monkeypatch):
    """Runs a command up to the writing of its results."""

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    def interrupt(*flags, **options):
        with monkeypatch.context() as patch:
            patch.setattr(outputs, "title", raise_interrupt)
            return launch(*flags, status=130, **options)

    return interrupt


def test_each_point_of_a_sweep_is_the_fit_of_its_config(launch):
    launch(SWEEP)
    assert line("model.C") == [0.1, 1, 10]
    for point, value in enumerate(line("model.C")):
        peer = logistic_regression(standardised(), Y, C=value)
        assert line("train_error")[point] == pytest.approx(1 - peer.score(standardised(), Y))
        params = np.load(OUT / f"points/{point}/model.npz")["params"]
        np.testing.assert_allclose(params, peer.coef_.T, atol=2e-2)
    launch(start="--config out/points/2/config.toml --workdir alone")
    assert results(Path("alone"))["primal_value"] == line("primal_value")[2]


def test_a_failing_point_is_recorded_and_alone_is_tried_again(launch, fitted):
    fitted.faults[1] = MemoryError("no room")
    assert "point 1 failed: MemoryError: no room" in launch(SWEEP, status=3).err
    assert line("failure", str) == ["", "MemoryError: no room", ""]
    fitted.faults.clear()
    launch(start="--config out/config.toml --workdir out")
    assert fitted == [0.1, 10, 1]
    assert line("converged", str) == ["true"] * 3


def test_an_interrupted_sweep_continues_also_past_a_damaged_point(launch, fitted):
    fitted.faults[10] = KeyboardInterrupt()
    launch(SWEEP, status=130)
    fitted.faults.clear()
    (OUT / "points/0/results.json").write_text('{"gap": ')
    launch(SWEEP)
    assert fitted == [0.1, 1, 0.1, 10]
    assert results()["points"]["resumed"] == 1


def test_a_point_that_cannot_start_is_recorded_unless_none_can(launch):
    launch(f"{LOO} --config.sweep.model.norm_order=1,2", status=3)
    assert "needs norm_order > 1" in line("failure", str)[0]
    assert line("loo_rows.converged", str) == ["", "150"]
    flags = f"{LOO} {SWEEP} --config.model.norm_order=1 --workdir other"
    assert "needs norm_order > 1" in launch(flags, status=2).err
    assert not Path("other").exists()


@pytest.mark.parametrize("experiment", [LOO, SWEEP])
def test_an_unfinished_workdir_is_refused_to_other_runs(launch, interrupt, experiment):
    flags = f"{experiment} --config.data.train=train.svm"
    write_libsvm("train.svm", X, Y)
    interrupt(flags)
    assert "another config" in launch(f"{flags} --config.model.scale=2", status=2).err
    write_libsvm("train.svm", X + 1e-9, Y)
    assert "other data" in launch(flags, status=2).err
    launch(f"{flags} --overwrite")
    assert results().get("work", results().get("points"))["resumed"] == 0


def test_a_sweep_is_refused_once_its_points_read_other_files(launch):
    write_libsvm("a.svm", X, Y)
    write_libsvm("b.svm", -X, Y)

    def cases(*files):
        each = (f'{{name="{C}",model.C={C},data.train="{f}.svm"}}' for C, f in enumerate(files, 1))
        return f"--config.sweep.seed=[{','.join(each)}]"

    launch(cases("a", "b", "a"))
    assert "other data" in launch(cases("a", "b", "b"), status=2).err
    assert "3 resumed" in launch(start="--config out/config.toml --workdir out").out
    launch(f"{SWEEP} --config.data.test=iris --overwrite")
    assert "other data" in launch(f"{SWEEP} --config.data.validation=iris", status=2).err


def test_a_file_that_changes_during_a_sweep_is_not_mixed_in(launch, monkeypatch):
    def change_then_solve(job, solve=fit.solve):
        write_libsvm("train.svm", X, Y[::-1])
        return solve(job)

    flags = f"{SWEEP} --config.data.train=train.svm"
    write_libsvm("train.svm", X, Y)
    with monkeypatch.context() as patch:
        patch.setattr(fit, "solve", change_then_solve)
        launch(flags, status=3)
    assert ["has changed" in cause for cause in line("failure", str)] == [False, True, True]
    write_libsvm("train.svm", X, Y)
    launch(flags)
    assert results()["points"]["resumed"] == 1


def test_an_interrupt_does_not_wait_for_the_point_in_flight(launch, monkeypatch):
    started, released, ended = threading.Event(), threading.Event(), threading.Event()

    def slow_solve(job, solve=fit.solve):
        if job.config.model.C == 0.1:
            return solve(job)
        started.set()
        released.wait(60)
        ended.set()
        raise ValueError("nobody waits for this point")

    def press_control_c(*_):
        started.wait(60)
        raise KeyboardInterrupt

    monkeypatch.setattr(fit, "solve", slow_solve)
    monkeypatch.setattr(store.Store, "write", press_control_c)
    launch(SWEEP, status=130)
    assert not ended.is_set()
    released.set()


def test_a_refit_that_shows_no_convexity_is_bad_data(launch, monkeypatch):
    monkeypatch.setattr(_settling, "settle", lambda *_: _refit.require_convexity(False))
    assert "error: iris: the problem is not convex" in launch(LOO, status=2).err
    assert not (OUT / "results.json").exists()


def test_a_closed_pipe_does_not_cost_the_results(launch, monkeypatch):
    def write(_):
        raise BrokenPipeError

    with monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "write", write)
        launch()
    assert results()["converged"]


def test_a_model_in_a_folder_named_like_a_bundled_set_is_not_overwritten(launch):
    launch("--workdir iris")
    flags = "--config.experiment=predict --config.predict.model=iris --config.data.test=iris"
    assert "would be lost" in launch(f"{flags} --workdir iris --overwrite", status=2).err


def test_the_same_command_finds_its_unfinished_folder(launch, interrupt):
    interrupt(LOO, start="--config iris.toml")
    launch(LOO, start="--config iris.toml")
    (folder,) = Path("runs").iterdir()
    assert results(folder)["work"] == {"resumed": 150}
    assert not (folder / "checkpoints").exists()


def test_a_damaged_checkpoint_is_computed_again(launch, interrupt):
    interrupt(LOO)
    file = max(OUT.glob("checkpoints/*-rows-*"), key=lambda file: file.stat().st_size)
    lost = len(np.load(file)["rows"])
    file.write_bytes(file.read_bytes()[:-100])
    launch(LOO)
    assert results()["work"]["resumed"] == 150 - lost
    assert results()["loo_rows"]["converged"] == 150


@pytest.mark.parametrize("flag", ["", "--overwrite"])
@pytest.mark.parametrize(
    "content", [b"", b'{"config": "a8', b"\0\xff", b'{"config": "a", "data": "b", "files": [1]}']
)
def test_a_damaged_fingerprint_loses_nothing_and_resumes_nothing(launch, interrupt, content, flag):
    interrupt(LOO)
    (OUT / "rows.csv").write_text("an earlier run's")
    (OUT / "fingerprint.json").write_bytes(content)
    before = {file.relative_to(OUT): file.read_bytes() for file in OUT.rglob("*.*")}
    printed = launch(f"{LOO} {flag} --config.model.C=3")
    (aside,) = OUT.glob("set-aside-*")
    assert str(aside) in printed.err
    assert {file.relative_to(aside): file.read_bytes() for file in aside.rglob("*.*")} == before
    assert (results()["work"]["resumed"], results()["loo_rows"]["converged"]) == (0, 150)
    assert "damaged" not in launch(f"{LOO} --config.model.C=3").err


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("name", ["results.json", "model.npz", "rows.csv", "config.toml"])
def test_a_point_with_a_file_that_is_cut_off_is_run_again(launch, name, share):
    launch(SWEEP)
    file = OUT / "points/1" / name
    cut = file.read_bytes()[: int(share * file.stat().st_size)].rstrip()
    file.write_bytes(cut)
    assert f"{file} is damaged" in launch(SWEEP).err
    assert results()["points"]["resumed"] == 2
    assert file.stat().st_size > 1.5 * len(cut)


def test_a_file_system_without_locks_gets_a_note(launch, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert "cannot be locked" in launch().err


def test_a_full_disk_leaves_what_was_saved_readable(launch, monkeypatch):
    def fsync(descriptor, room=iter(range(3))):  # noqa: B008
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "No space left" in launch(LOO, status=1).err
    (rows,) = OUT.glob("checkpoints/*-rows-*")
    saved = len(np.load(rows)["rows"])
    launch(LOO)
    assert results()["work"]["resumed"] == saved > 0


def test_a_second_live_run_is_refused_by_a_plain_flock(launch, monkeypatch):
    OUT.mkdir()
    with (OUT / ".lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "another run is using" in launch("--overwrite", status=2).err

    def try_the_lock(self, files, write=store.Store.write):
        with (OUT / ".lock").open() as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        write(self, files)

    monkeypatch.setattr(store.Store, "write", try_the_lock)
    launch()
    assert not (OUT / ".lock").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--coordinator 127.0.0.1:1", "go together"),
        ("--coordinator 127.0.0.1 --num_processes 2 --process_id 0", "HOST:PORT"),
        ("--coordinator 127.0.0.1:1 --num_processes 2 --process_id 2", "from 0 to 1"),
        (f"{SWEEP} --config.model.lam=1", "one flag sweeps model.C, and another fixes it"),
        ("--config.sweep.name=a,b", "sweep.name must be a list of cases"),
        (f"{LOO} --config.solver.shard=true", 'solver.shard is for experiment = "fit"'),
        (f"{SWEEP} --config.solver.shard=true", "a point has one device"),
        ("--config.model.kernel=rbf --config.solver.shard=true", "a kernel cannot be sharded"),
        ("--config.solver.method=coordinate_ascent --config.solver.shard=true", "full-batch"),
    ],
)
def test_bad_flags_get_one_line(launch, flags, message):
    (printed,) = launch(flags, status=2).err.splitlines()
    assert message in printed


@pytest.mark.parametrize(
    ("memory", "flags", "sharded"),
    [
        (10**5, "", True),
        (10**6, "", False),
        (10**5, LOO, False),
        (10**5, "--config.solver.shard=false", False),
    ],
)
def test_a_fit_too_large_for_one_device_is_sharded(launch, monkeypatch, memory, flags, sharded):
    monkeypatch.setattr(sharding, "device_bytes", lambda _: memory)
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    launch(flags)
    assert ("num_shards" in results()) == sharded


@pytest.mark.parametrize(
    ("part", "message"), [("digests", "process 1 has another"), ("sharded", "set solver.shard")]
)
def test_processes_that_disagree_do_not_start(launch, monkeypatch, part, message):
    monkeypatch.setattr(cluster, "exchange", lambda own: [own, own | {part: b"True"}])
    assert message in launch(status=2).err
    assert not OUT.exists()
