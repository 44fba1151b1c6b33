import jax
import pytest

jax.config.update("jax_enable_x64", True)


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory, worker_id):
    """Most of the suite's time is compilation, so the workers of one run share theirs."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder if worker_id == "master" else folder.parent
    jax.config.update("jax_compilation_cache_dir", str(folder / "compilations"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
