import os
import signal
import subprocess
import sys

import pytest

# Stands in for JAX, whose callback of the garbage collector may be where Ctrl-C lands.
FAKE_JAX = """
import gc, signal
gc.callbacks.append(lambda *_: signal.raise_signal(signal.SIGINT))
gc.collect()
gc.callbacks.clear()
raise SystemExit("went on")
"""
LATER = """
import sys, time, types
sys.modules["jaxmc"] = types.SimpleNamespace(__path__=[sys.argv[1]], __spec__=None)
from jaxmc.launch.runtime import interrupts
interrupts.stop_at_once()
interrupts.stop_after_tidying()
try:
    import jax
except SystemExit:
    time.sleep(60)
"""


@pytest.fixture
def python(tmp_path, pytestconfig):
    (tmp_path / "jax.py").write_text(FAKE_JAX)

    def python(*arguments):
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            capture_output=True,
            text=True,
            check=False,
        )

    return python


@pytest.mark.filterwarnings("ignore:os.fork")
class TestControlC:
    def test_it_stops_the_imports(self, python):
        process = python("-m", "jaxmc.launch", "--config", "loo_digits")
        assert (process.returncode, process.stderr) == (130, "error: interrupted.\n")

    def test_it_stops_a_run_that_swallows_the_exception(self, python, pytestconfig):
        process = python("-c", LATER, pytestconfig.rootpath / "jaxmc")
        assert process.returncode == 130

    def test_other_programs_keep_their_own_handling(self, python):
        assert "went on" in python("-m", "jaxmc.kernels").stderr
