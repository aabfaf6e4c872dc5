"""Runs the examples, and the code in the README and in docs/.

The `python` and `pycon` blocks of a page run in order, in one namespace. In a `console` block, each
`$ fuser-...` line runs, and must print the lines under it, where `...` stands for anything. An
`mlir` block must parse. A block marked `sketch` is left alone, and one marked `gpu` needs one.
"""

import doctest
import os
import re
import runpy
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from support import has_gpu

from fuser.dialects.module import parse

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)(.*)\n((?s:.*?))^```$", re.MULTILINE)
TOOLS = "".join(
    f'fuser-{tool}() {{ "{sys.executable}" -m fuser.tools.{tool} "$@"; }}; '
    for tool in ("opt", "run")
)


def page_name(page):
    return str(page.relative_to(ROOT))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working directory that looks like the checkout, and that code may write to."""
    for name in ("examples", "test", "benchmarks"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


@pytest.fixture(autouse=True, scope="module")
def _backend_by_name():
    """In a checkout that is not installed, no entry point tells PyTorch of the backend."""
    if not metadata.entry_points(group="torch_dynamo_backends", name="fuser"):
        import torch._dynamo

        from fuser.torch_backend import backend

        if "fuser" not in torch._dynamo.list_backends():
            torch._dynamo.register_backend(backend, "fuser")


def run_commands(text):
    for command, expected in re.findall(r"^\$ (fuser-.*)\n((?:[^$].*\n|\n)*)", text, re.MULTILINE):
        script = f"set -o pipefail; {TOOLS}{command}"
        done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
        printed = done.stdout + done.stderr
        assert (done.returncode != 0) == ("error:" in expected), (command, printed)
        pieces = [re.escape(" ".join(piece.split())) for piece in expected.split("...")]
        assert re.search(".*?".join(pieces), " ".join(printed.split())), (command, printed)


@pytest.mark.parametrize("page", PAGES, ids=page_name)
@pytest.mark.usefixtures("folder")
def test_the_code_of_a_page_runs(page):
    text, scope = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, marks, code = block.groups()
        line = text.count("\n", 0, block.start(3))
        if "sketch" in marks or ("gpu" in marks and not has_gpu()):
            continue
        if language == "python":
            exec(compile("\n" * line + code, page, "exec"), scope)
        elif language == "pycon":
            test = doctest.DocTestParser().get_doctest(code, scope, page.name, str(page), line)
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert not doctest.DocTestRunner(optionflags=flags).run(test, clear_globs=False).failed
            scope |= test.globs
        elif language == "console":
            run_commands(code)
        elif language == "mlir":
            parse(code, str(page), line + 1)


def prose_of(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """The names by which GitHub links to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_the_links_of_a_page_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)", re.sub("`[^`\n]*`", "", prose_of(page))):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=page_name)
@pytest.mark.usefixtures("folder")
def test_an_example_runs(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out
