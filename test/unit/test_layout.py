"""The shape of the source: which way imports point, and that generated pages are current."""

import ast
import graphlib
from pathlib import Path

import pytest
from xdsl.passes import ModulePass

from fuser.pipelines.registry import PASSES, pass_class
from fuser.tools.reference import pages

ROOT = Path(__file__).parents[2]
LAYERS = {
    "dialects": set(),
    "passes": {"dialects"},
    "backend_cuda": {"dialects"},
    "backend_sim": {"dialects"},
    "pipelines": {"dialects", "passes"},
    "runtime": {"dialects", "passes", "backend_cuda", "backend_sim", "pipelines"},
    "tools": {"dialects", "passes", "backend_cuda", "backend_sim", "pipelines", "runtime"},
}


def imports(file):
    """The part of fuser that each import in a file names, those inside functions too."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, _, rest = (prefix + alias.name).partition(".")
                if package == "fuser":
                    yield rest.partition(".")[0]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    allowed = {layer, *LAYERS[layer]}
    for file in (ROOT / "fuser" / layer).resolve().rglob("*.py"):
        assert set(imports(file)) <= allowed, file


def test_no_modules_import_each_other():
    """Imports inside functions and for type checkers aside. A package may list its own modules."""
    files = [
        f
        for part in (ROOT / "fuser").iterdir()
        for f in (part, *part.glob("**/*"))
        if f.suffix == ".py"
    ]
    names = {
        ".".join(f.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): f
        for f in files
    }
    needs = {}
    for name, file in names.items():
        tree = ast.parse(file.read_text(encoding="utf-8"))
        found = [
            (n.module, alias.name)
            for n in tree.body
            if isinstance(n, ast.ImportFrom)
            for alias in n.names
        ]
        needs[name] = {f"{m}.{x}" if f"{m}.{x}" in names else m for m, x in found} & names.keys()
    needs["fuser.dialects.index.expr"].remove("fuser.dialects.index.algebra")  # For its operators.
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) > 200


def test_no_front_end_imports_the_tools():
    folders = [path for path in (ROOT / "fuser").iterdir() if not path.is_symlink()]
    for file in [*ROOT.glob("fuser/*.py"), *(f for path in folders for f in path.rglob("*.py"))]:
        assert "tools" not in set(imports(file)), file


@pytest.mark.parametrize("name", PASSES)
def test_a_pass_is_documented_and_has_a_lit_test(name):
    assert issubclass(pass_class(name), ModulePass)
    level, _, module = PASSES[name].partition(".")
    assert ast.get_docstring(ast.parse((ROOT / "passes" / level / f"{module}.py").read_text()))
    assert any(name in file.read_text() for file in ROOT.glob(f"test/lit/passes/{level}/*.mlir"))


def test_the_reference_pages_are_current():
    stored = {page.name: page.read_text(encoding="utf-8") for page in ROOT.glob("docs/reference/*")}
    is_current = stored == pages()
    assert is_current, "run `make docs`"
