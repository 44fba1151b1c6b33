"""The Python examples of each page run, in order, as one program."""

import re
from pathlib import Path

import pytest

from jaxmc.launch import run

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: blocks
    for page in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "\n".join(EXAMPLES[page])
    if "out/model.npz" in program:
        overrides = {"experiment": "fit", "data.train": "iris", "model.loss": "max_ent"}
        assert run.launch("loo_digits", overrides, Path("out"), overwrite=False) == 0
    names = {}
    exec(program, names)
    assert "jaxmc" in names
