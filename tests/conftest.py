"""Nearly all of the suite's time is compilation, so it all takes the library's quick options.

With `--optimized`, none does. Exact float32 products depend on what the compiler makes of them, so
scripts/test runs the tests marked `rounding` both ways.
"""

import collections
import gc
import os
from pathlib import Path

import jax
import pytest

from jaxmc._numerics import compile as compiling
from jaxmc._numerics import devices
from jaxmc.loo import _settling

jax.config.update("jax_enable_x64", True)
# Tracing makes many objects, and JAX's caches make each collection slow.
gc.set_threshold(200_000)
# Source lines in compiled code serve only profilers.
jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile with optimisation")


def quick_flags():
    options = compiling.QUICK_OPTIONS.items()
    return " ".join(f"--{name}={str(value).lower()}" for name, value in options)


@pytest.fixture(scope="session")
def quick_xla_flags():
    """For the programs that tests start."""
    return quick_flags()


def pytest_configure(config):
    if config.getoption("--optimized"):
        compiling.MODE = os.environ["JAXMC_COMPILE"] = "optimized"
        return
    compiling.MODE = "quick"
    # Quick code holds few memory mappings, so programs can be kept for the next file of tests.
    compiling._MAX_OPERATIONS *= 4
    flags = os.environ.get("XLA_FLAGS", "")
    # For the tests' own `jax.jit`. XLA reads them once, and other processes do not inherit them.
    os.environ["XLA_FLAGS"] = f"{flags} {quick_flags()}"
    jax.numpy.zeros(1).block_until_ready()
    os.environ["XLA_FLAGS"] = flags


def pytest_itemcollected(item):
    """`optimized` counts as a parameter, so that a case can leave the second pass alone."""
    for mark in item.iter_markers("exhaustive_for"):
        case = item.callspec.params | {"optimized": item.config.getoption("--optimized")}
        if all(
            case[name] in (values if isinstance(values, list) else [values])
            for name, values in mark.kwargs.items()
        ):
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory, worker_id):
    """The workers of one run share theirs. JAX_COMPILATION_CACHE_DIR keeps them for the next."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder if worker_id == "master" else folder.parent
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")  # For the launchers that tests start.
    kept = os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    jax.config.update("jax_compilation_cache_dir", kept or str(folder / "compilations"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(scope="module", autouse=True)
def room_for_compilations():
    """The library bounds its own programs, but not the tests'. Linux allows 65,530 mappings."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def compilations():
    """Gains an entry for each program that is compiled, or read from the cache."""
    events = []

    def listen(event, *_, **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def fresh_process(monkeypatch):
    """The library compiles as it does by default on a CPU, and has no programs yet."""
    monkeypatch.setattr(devices, "accelerated", lambda: False)
    monkeypatch.setattr(compiling, "MODE", "auto")
    monkeypatch.setattr(compiling, "_programs", collections.OrderedDict())


@pytest.fixture
def x64_off():
    """Leave-one-out and selection then do a float32 problem's arithmetic in float32."""
    with jax.enable_x64(False):
        yield


@pytest.fixture
def skip_stages(monkeypatch):
    """Takes the stages of these names out of leave-one-out."""

    def skip(*names):
        assert set(names) <= {stage.name for stage in _settling.STAGES}
        kept = tuple(stage for stage in _settling.STAGES if stage.name not in names)
        monkeypatch.setattr(_settling, "STAGES", kept)

    return skip
