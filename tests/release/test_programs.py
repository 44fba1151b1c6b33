"""A program written against the release keeps working."""

import json
import pkgutil
import re
from pathlib import Path

import pytest
from release import observed

import jaxmc
from jaxmc.launch import run

FIXTURES, ROOT = Path(__file__).parent / "fixtures", Path(__file__).parents[2]
NAMES = json.loads((FIXTURES / "names.json").read_text())
EXAMPLES = json.loads((FIXTURES / "examples.json").read_text())


@pytest.mark.parametrize("module", sorted({name.split(":")[0] for name in NAMES}))
def test_every_name_takes_the_released_arguments(module):
    exported = pkgutil.resolve_name(module).__all__
    for name, released in NAMES.items():
        if not name.startswith(f"{module}:"):
            continue
        assert name.split(":")[1].split(".")[0] in exported
        thing = pkgutil.resolve_name(name)
        if released is None:
            continue
        today = observed.arguments(thing)
        # An argument may gain a default, and a keyword may gain a position.
        forms = [{each, each.split("=")[0], f"*{each}", f"*{each.split('=')[0]}"} for each in today]
        for position, argument in enumerate(released):
            places = forms if argument.startswith("*") else forms[position : position + 1]
            assert any(argument in place for place in places), f"{name} lacks {argument}"
        for argument, form in zip(today, forms, strict=True):
            assert "=" in argument or form & set(released), f"{name} requires {argument}"


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_released_examples_run(page, tmp_path, monkeypatch):
    program = EXAMPLES[page]
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        blocks = re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL)
        if program in "\n".join(blocks):
            pytest.skip(f"the test of {path.name} runs the same program")
    monkeypatch.chdir(tmp_path)
    if "out/model.npz" in program:
        overrides = {"experiment": "fit", "data.train": "iris", "model.loss": "max_ent"}
        assert run.launch("loo_digits", overrides, Path("out"), overwrite=False) == 0
    names = {}
    exec(program, names)
    assert "jaxmc" in names


def test_a_moved_module_is_still_an_attribute_of_the_package():
    assert jaxmc.chains.Chain is jaxmc.Chain
    assert jaxmc.model.predict is jaxmc.predict
    assert jaxmc.problem.Problem is jaxmc.Problem
