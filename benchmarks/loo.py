"""Leave-one-out of all rows, against scikit-learn's loop of refits. Prints a Markdown table.

    python benchmarks/loo.py [--data-dir DIR] [--case NAME ...]

docs/benchmarks.md has the method.
"""

import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import chosen_cases, load, make_parser

ROOT = Path(__file__).resolve().parents[1]
SCORE_TOL = 1e-2


class Case(NamedTuple):
    data: str
    loss: str
    need: str
    whole_process: bool = False


CASES = {
    "digits-max-hinge": Case("digits", "max_hinge", "scores"),
    "digits-sum-hinge": Case("digits", "sum_hinge", "scores"),
    "digits-max-ent": Case("digits", "max_ent", "scores"),
    "letter-max-ent": Case("letter", "max_ent", "scores"),
    "letter-max-ent-predictions": Case("letter", "max_ent", "predictions"),
    "letter-max-hinge-predictions": Case("letter", "max_hinge", "predictions"),
    "readme-command": Case("digits", "max_hinge", "scores", whole_process=True),
}


class Run(NamedTuple):
    """Timings, and what the last run found."""

    seconds: list[float]
    peak_bytes: int
    converged: float
    scores: np.ndarray
    score_error: np.ndarray
    distance: np.ndarray
    training_scores: np.ndarray
    device: str


def load_case(case: Case, folder: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """The README's config divides each column by its largest value."""
    x, y, *_ = load(case.data, folder)
    return x / np.where(x.any(0), x.max(0), 1) if case.whole_process else x, y


def peak_bytes(who: int) -> int:
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def time_command(repeats: int) -> tuple[list[float], int, float]:
    """The README's command as a whole process: seconds, peak memory and the share converged."""
    seconds = []
    for _ in range(repeats + 1):
        with tempfile.TemporaryDirectory() as folder:
            command = [ROOT / "scripts/launch", "--config", ROOT / "configs/loo_digits.toml"]
            start = time.perf_counter()
            subprocess.run([*command, "--workdir", folder], check=True, capture_output=True)
            seconds.append(time.perf_counter() - start)
            rows = json.loads(Path(folder, "results.json").read_text())["loo_rows"]
    return seconds, peak_bytes(resource.RUSAGE_CHILDREN), rows["converged"] / rows["total"]


def run_jaxmc(case: Case, x: np.ndarray, y: np.ndarray, repeats: int) -> Run:
    """Each timing runs from the NumPy arrays to the result, with the full fit."""
    command = time_command(repeats) if case.whole_process else None
    import jax

    import jaxmc

    jax.config.update("jax_enable_x64", True)
    losses = {loss.name: loss for loss in (jaxmc.MaxHinge(), jaxmc.SumHinge(), jaxmc.MaxEnt())}
    seconds = []
    for _ in range(1 if command else repeats + 1):
        start = time.perf_counter()
        problem = jaxmc.make_problem(x, y, loss=losses[case.loss], C=1.0)
        loo = jaxmc.leave_one_out(problem, need=case.need, score_tol=SCORE_TOL)
        seconds.append(time.perf_counter() - start)
    return Run(
        *(command or (seconds, peak_bytes(resource.RUSAGE_SELF), loo.converged.mean())),
        loo.scores,
        loo.score_error,
        loo.distance,
        x @ np.asarray(loo.solution.params),
        f"{jax.devices()[0].device_kind}, JAX {jax.__version__}",
    )


def in_fresh_process(case: Case, x: np.ndarray, y: np.ndarray, repeats: int) -> Run:
    """So that the first call compiles everything, and the peak memory is this case's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(run_jaxmc, case, x, y, repeats).result()


def run_peer(case: Case, x: np.ndarray, y: np.ndarray, ours: Run, sample: int) -> tuple[float, str]:
    """The seconds of the peer's loop and its setting. Also checks our accuracy."""
    from peers import Peer

    rng = np.random.default_rng(0)
    changed = np.flatnonzero(ours.scores.argmax(1) != ours.training_scores.argmax(1))
    hard = np.argsort(ours.distance)[::-1] if case.need == "scores" else rng.permutation(changed)
    rows = np.concatenate([rng.choice(len(y), 10, replace=False), hard[:10]])
    peer = Peer(x, y, smooth=case.loss == "max_ent")
    exact = peer.refit(peer.tight, rows)[0]
    # The reference is itself only right to about 1e-4.
    if np.any(np.ptp(ours.scores[rows] - exact, axis=1) > ours.score_error[rows] + 1e-3):
        raise SystemExit("jaxmc's scores are outside their certified bounds")

    def accurate(scores: np.ndarray) -> bool:
        close = np.ptp(scores - exact, axis=1) <= SCORE_TOL
        same = scores.argmax(1) == exact.argmax(1)
        return bool(np.all(close if case.need == "scores" else close | same))

    seconds, setting = peer.fastest(rows, accurate, rng.choice(len(y), sample, replace=False))
    return len(y) * seconds, str(setting)


def main() -> None:
    parser = make_parser(__doc__, CASES)
    parser.add_argument("--sample", type=int, default=60, help="timed refits of the peer")
    options = parser.parse_args()
    names = chosen_cases(parser, options, {name: case.data for name, case in CASES.items()})
    if options.sample < 1:
        parser.error("--sample must be at least 1")

    print("| case | first call | later calls | peer's loop | ratio | met need | peak | peer |")
    print("|---|---|---|---|---|---|---|---|")
    for name in names:
        case = CASES[name]
        x, y = load_case(case, options.data_dir)
        ours = compared = in_fresh_process(case, x, y, options.repeats)
        if case.loss == "sum_hinge":  # No peer has this loss.
            case = case._replace(loss="max_hinge")
            compared = in_fresh_process(case, x, y, 0)
        peer, setting = run_peer(case, x, y, compared, options.sample)
        later = np.median(ours.seconds[1:])
        ratio = f"{peer / later:.0f}x" if ours.converged >= 0.999 else "does not count"
        print(
            f"| {name} | {ours.seconds[0]:.1f} s | {later:.2f} s | {peer:,.1f} s | {ratio} "
            f"| {ours.converged:.2%} | {ours.peak_bytes / 1e9:.2f} GB | {setting} |",
            flush=True,
        )
    print(f"\n{ours.device}, {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
