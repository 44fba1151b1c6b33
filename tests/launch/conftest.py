from pathlib import Path

import pytest
from absl.testing import flagsaver

from jaxmc.launch import __main__ as cli
from jaxmc.launch.reports import plots

IRIS = """
experiment = "fit"
data = { train = "iris", scale = "standard" }
model = { loss = "max_ent", C = 1 }
bounds = { risk = false }
"""


@pytest.fixture
def launch(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, checks its exit status and returns its output."""
    monkeypatch.chdir(tmp_path)
    Path("iris.toml").write_text(IRIS)

    def launch(flags="", status=0, start="--config iris.toml --workdir out"):
        with flagsaver.flagsaver():
            try:
                result = cli.main(cli.parse_flags(["launch", *start.split(), *flags.split()]))
            except SystemExit as stop:
                result = stop.code
            except KeyboardInterrupt:
                result = 130
        printed = capsys.readouterr()
        assert result == status, printed.err
        return printed

    return launch


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing is most of the time of a run that is already compiled."""
    monkeypatch.setattr(plots, "render", lambda draw, title, file: None)
