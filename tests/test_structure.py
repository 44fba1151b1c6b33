"""The package is what docs/architecture.md and docs/mathematics.md say it is."""

import ast
import collections
import functools
import importlib.metadata
import inspect
import re
import sys
import tomllib
from pathlib import Path

import pytest

import jaxmc

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text("utf-8") for page in ROOT.glob("docs/*.md")}
PACKAGES = [
    "",
    ".bounds",
    ".conformal",
    ".loo",
    ".losses",
    ".metrics",
    ".regularizers",
    ".selection",
    ".sklearn",
    ".solvers",
]
SOURCES = {file: ast.parse(file.read_text("utf-8")) for file in (ROOT / "jaxmc").rglob("*.py")}


def column(page, heading, index):
    """The code spans of each cell in one column of the tables under a heading."""
    section = PAGES[page].split(f"\n## {heading}\n")[1].split("\n#")[0]
    cells = [line.split("|")[1 + index] for line in section.splitlines() if line.startswith("| ")]
    return [spans for cell in cells if (spans := re.findall(r"`([^`]+)`", cell))]


def test_the_papers_table_names_real_functions_and_every_theorem():
    cells = column("mathematics.md", "From the papers to the code", 2)
    named = {functools.reduce(getattr, n.split("."), jaxmc) for cell in cells for n in cell}
    assert all(map(callable, named))
    others = {"Bound", "applicable", "applicable_risk"}
    assert {getattr(jaxmc.bounds, name) for name in set(jaxmc.bounds.__all__) - others} <= named


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_shows_only_what_it_exports(package):
    module = importlib.import_module(f"jaxmc{package}")
    shown = {
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and not (inspect.ismodule(value) and value.__name__ == f"{module.__name__}.{name}")
    }
    assert shown <= set(module.__all__) <= set(vars(module))


@pytest.mark.parametrize("package", [*PACKAGES, ".kernels"])
def test_every_exported_name_is_documented(package):
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", "\n".join(PAGES.values()), re.DOTALL))
    exported = importlib.import_module(f"jaxmc{package}").__all__
    assert not set(exported) - set(re.findall(r"\w+", code))


def imported_modules(file):
    for node in ast.walk(SOURCES[file]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_layers():
    layers = column("architecture.md", "Layers", 0)
    depth = {re.sub(r"/|\.py", "", name): k for k, layer in enumerate(layers) for name in layer}
    package = ROOT / "jaxmc"
    files = {file: Path(file.relative_to(package).parts[0]).stem for file in SOURCES}
    assert set(files.values()) == set(depth)
    upward = [
        (str(file), module)
        for file, part in files.items()
        for module in imported_modules(file)
        if module.partition(".")[0] == "jaxmc"
        # What is not a module of the package comes from its `__init__`.
        and depth.get([*module.split("."), ""][1], depth["__init__"]) < depth[part]
    ]
    assert not upward


def test_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    required = project["dependencies"] + extras["excel"] + extras["parquet"]
    declared = {re.match(r"[\w-]+", line)[0] for line in required}
    providers = importlib.metadata.packages_distributions()
    imported = {module.split(".")[0] for file in SOURCES for module in imported_modules(file)}
    for name in imported - sys.stdlib_module_names - {"jaxmc"}:
        assert declared & {each.replace("_", "-") for each in providers.get(name, [name])}, name


def test_no_folder_holds_more_than_16_files():
    tops = ("configs", "examples", "jaxmc", "launch", "scripts", "tests")
    files = [path for top in tops for path in (ROOT / top).rglob("[!.]*") if path.is_file()]
    counts = collections.Counter(file.parent for file in files if file.suffix != ".pyc")
    assert {folder: count for folder, count in counts.items() if count > 16} == {}


def foreign_privates(tree):
    """The underscore names that a file uses or imports without defining them."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                defined.add(name)
            case ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.ImportFrom(module=module, names=names):
                folder = ROOT.joinpath(*module.split("."))
                modules = {path.stem for path in folder.glob("*")}
                used |= {alias.name for alias in names} - modules
    # The standard library documents these.
    allowed = {"_asdict", "_exit", "_fields", "_getframe", "_make", "_replace"}
    return {name for name in used - defined - allowed if re.match("_[^_]", name)}


def patches(tree):
    """The lines that assign to an attribute or an entry of something imported."""
    imported = {
        (node.asname or node.name).split(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.alias)
    }
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(value=owner, ctx=ast.Store())
                | ast.Subscript(value=owner, ctx=ast.Store())
                | ast.Call(func=ast.Name(id="setattr"), args=[owner, *_])
            ):
                path = ast.unparse(owner)
                # The standard library offers these two for assignment.
                if path.split(".")[0] in imported and path not in ("os.environ", "warnings"):
                    yield node.lineno


@pytest.mark.parametrize(
    ("faults", "example"),
    [
        (foreign_privates, "problem._regularizer"),
        (foreign_privates, "from jaxmc.loo._driver import _sweep"),
        (patches, "from jaxmc import models\nmodels.predict = None"),
        (patches, "import jaxmc\nsetattr(jaxmc.models, 'predict', None)"),
        (patches, "from jaxmc.losses import BY_NAME\nBY_NAME['mine'] = None"),
    ],
)
def test_no_file_reaches_into_another(faults, example):
    assert list(faults(ast.parse(example)))
    by_file = {file: list(faults(tree)) for file, tree in SOURCES.items()}
    assert {file: listed for file, listed in by_file.items() if listed} == {}


def test_the_quick_list_names_real_tests_in_every_folder():
    listed = [line.partition("::") for line in (ROOT / "tests/quick.txt").read_text().split()]
    for path, _, name in listed:
        assert (ROOT / path).exists()
        assert not name or f"def {name}(" in (ROOT / path).read_text("utf-8")
    folders = {file.relative_to(ROOT).parts[:2] for file in ROOT.glob("tests/*/**/test_*.py")}
    assert folders <= {Path(path).parts[:2] for path, _, _ in listed}


def test_the_architecture_names_real_files():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", PAGES["architecture.md"])
    tops = [ROOT / top for top in ("configs", "jaxmc", "tests")]
    real = [f"/{p.relative_to(ROOT)}{'/' * p.is_dir()}" for t in tops for p in (t, *t.rglob("*"))]
    assert [path for path in paths if not any(each.endswith(f"/{path}") for each in real)] == []
