"""The scripts of launch/. Those for Slurm and TPUs are only ever given a dry run."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
AWKWARD = ["--workdir", "a b", "it's", '"$HOME" `id` \\n *', "", "--", "é;&", "two\nlines\n"]
# Stands in for every program that the scripts start.
RECORDER = """#!/bin/sh
printf '%s\\0' "${JAXMC_EXTRA:-}" "$@" >"$LOG"
exit 143
"""


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path.resolve() / "it's here"
    shutil.copytree(ROOT / "launch", root / "launch")
    for name in ("scripts/launch", "scripts/install", "bin/sbatch", "bin/gcloud"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(RECORDER)
        (root / name).chmod(0o755)
    (root / "my data.csv").touch()
    return root


def call(checkout, script, *arguments):
    return subprocess.run(
        [checkout / "launch" / script, *arguments],
        cwd=checkout,
        env={"PATH": f"{checkout / 'bin'}:{os.environ['PATH']}", "LOG": str(checkout / "log")},
        capture_output=True,
        encoding="utf-8",
        check=False,
    )


def words(text, **variables):
    """What a shell makes of a command's text."""
    printed = subprocess.check_output(["/bin/sh", "-c", f"printf '%s\\0' {text}"], env=variables)
    return printed.decode().split("\0")[:-1]


def dry_run(checkout, script, count, *options):
    """The words of each of the `count` commands printed. Only the last may span lines."""
    result = call(checkout, script, "--dry-run", *options, "--", *AWKWARD)
    assert result.returncode == 0, result.stderr
    assert not (checkout / "log").exists()
    return [words(line) for line in result.stdout.split("\n", count - 1)]


def test_one_machine(checkout):
    launch = ["env", "JAXMC_EXTRA=tpu", f"{checkout}/scripts/launch", *AWKWARD]
    assert dry_run(checkout, "local", 1, "--tpu") == [launch]
    assert call(checkout, "local", "--cuda", "--", *AWKWARD).returncode == 143
    assert (checkout / "log").read_text("utf-8").split("\0") == ["cuda", *AWKWARD, ""]


def test_slurm(checkout):
    options = ["--nodes=2", "--comment", "it's long"]
    install, (*sbatch, wrap) = dry_run(checkout, "slurm", 2, "--gpus-per-node=h100:4", *options)
    assert install == ["env", "JAXMC_EXTRA=cuda", f"{checkout}/scripts/install"]
    assert (sbatch[0], sbatch[-3:]) == ("sbatch", options)
    assert {"--gres=gpu:h100:4", "--ntasks-per-node=4", "--requeue"} < set(sbatch)

    job, srun = wrap.removeprefix("--wrap="), ["exec", "srun", "--kill-on-bad-exit=1"]
    task = ["env", "JAXMC_EXTRA=cuda", f"{checkout}/scripts/launch", "--distributed", *AWKWARD]
    assert words(job) == [*srun, *task]
    assert words(job, SLURM_CPUS_PER_TASK="8") == [*srun, "--cpus-per-task=8", *task]


def test_tpu(checkout):
    commands = dry_run(checkout, "tpu", 5, "--name=pod", "--zone=a zone", "--copy=my data.csv")
    for command in commands:
        assert command[:4] == ["gcloud", "compute", "tpus", "tpu-vm"]
        assert command[-2:] == ["--zone=a zone", "--worker=all"]
    make, code, data, install, launch = (command[4:-2] for command in commands)
    assert make[:2] == install[:2] == launch[:2] == ["ssh", "pod"]
    assert (code[:2], code[-1]) == (["scp", "--recurse"], "pod:jaxmc-run/checkout/")
    assert all((ROOT / Path(path).relative_to(checkout)).exists() for path in code[2:-1])
    assert data == ["scp", "--recurse", f"{checkout}/my data.csv", "pod:jaxmc-run/"]
    assert install[2] == "--command=env JAXMC_EXTRA=tpu jaxmc-run/checkout/scripts/install"
    job = words(launch[2].removeprefix("--command=cd jaxmc-run && exec env "))
    assert job == ["JAXMC_EXTRA=tpu", "checkout/scripts/launch", "--distributed", *AWKWARD]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("local --config c", "unknown option --config"),
        ("local --", "arguments after --"),
        ("slurm --config c", "arguments after --"),
        ("slurm -- --config c", "--workdir"),
        ("slurm --gpus-per-node=0 -- --workdir w", "positive number"),
        ("slurm --gpus-per-task=1 -- --workdir w", "pairing of tasks and GPUs"),
        ("tpu -- --workdir w", "--name"),
        ("tpu --name=pod --worker=0 -- --workdir w", "all hosts"),
        ("tpu --name=pod --copy=absent -- --workdir w", "no absent to copy"),
    ],
)
def test_bad_arguments(checkout, command, message):
    script, *arguments = shlex.split(command)
    result = call(checkout, script, "--dry-run", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr.splitlines()[0]


def test_shellcheck():
    if not shutil.which("shellcheck"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs shellcheck")
    scripts = [*ROOT.glob("launch/*"), *ROOT.glob("scripts/*"), ROOT / ".ci" / "run"]
    command = ["shellcheck", "--external-sources", *scripts]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
