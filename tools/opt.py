"""`fuser-opt`: reads IR, runs passes on it, and prints IR, CUDA or PTX."""

from __future__ import annotations

import argparse
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.errors import ArgumentError, FuserError
from fuser.dialects.legacy import FORMER_PASSES
from fuser.dialects.module import parse, to_text
from fuser.dialects.target import TARGETS, set_target, target_of
from fuser.pipelines.pipeline import Pipeline
from fuser.pipelines.registry import PASSES, PIPELINES
from fuser.tools import plugins
from fuser.tools.command import diagnostic, read_source, run_tool, to_kernels

SEPARATOR = "// -----"


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "fuser-opt",
        usage="%(prog)s [FILE] [--PASS ...] [-p PASSES] [-t FORMAT] [options]",
        description="Reads IR, runs passes on it, and prints the result.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("file", nargs="?", default="-", help="IR of any level; standard input if left out")
    add("-p", "--passes", action="append", default=[], help="passes and pipelines: a,b{x=1}")
    add("-t", "--target", choices=("mlir", "cuda", "ptx"), default="mlir", help="what to print")
    add("-o", "--output", default="-", metavar="FILE", help="write there, not to standard output")
    add(
        "--arch", choices=TARGETS, help="the architecture to compile for; else the file's, or sm_90"
    )
    add("--print-between-passes", action="store_true", help="print the IR after each pass")
    add("--print-op-generic", action="store_true", help="print IR in MLIR's generic form")
    add("--load", action="append", metavar="FILE", help="add the ops and passes of a Python file")
    add("--split-input-file", action="store_true", help=f"treat parts between `{SEPARATOR}` apart")
    add("--verify-diagnostics", action="store_true", help="print errors as output, and go on")
    for title, names in (("pipelines", PIPELINES), ("passes", PASSES)):
        group = parser.add_argument_group(f"{title}, run in the order given")
        for name in names:
            group.add_argument(f"--{name}", dest="passes", action="append_const", const=name)
    for name in FORMER_PASSES:
        add(f"--{name}", dest="passes", action="append_const", const=name, help=argparse.SUPPRESS)
    return parser


def _parts(text: str) -> Iterator[tuple[str, int]]:
    """Each part of a file, with the number of its first line."""
    line = 1
    for part in re.split(f"^{SEPARATOR}$", text, flags=re.MULTILINE):
        yield part, line
        line += part.count("\n")


def _translate(module: ModuleOp, target: str, generic: bool) -> str:
    if target == "mlir":
        return to_text(module, generic)
    from fuser.backend_cuda import print_module, to_ptx  # Loads NVRTC, which most runs do without.

    cuda = print_module(module)
    return cuda if target == "cuda" else to_ptx(cuda, target_of(module).arch)


def _process(options: argparse.Namespace, module: ModuleOp, text: str, out: TextIO) -> None:
    def show(step: ModulePass, module: ModuleOp) -> None:
        out.write(f"// IR after {step.name}:\n{to_text(module, options.print_op_generic)}\n")

    if options.arch:
        set_target(module, TARGETS[options.arch])
    if options.passes:
        pipeline = Pipeline.parse(",".join(filter(None, options.passes)))
    else:
        pipeline = Pipeline.of_reproducer(text) if options.target == "mlir" else to_kernels(module)
    pipeline.run(module, verify_each=True, after=show if options.print_between_passes else None)
    out.write(_translate(module, options.target, options.print_op_generic))


def _optimize(options: argparse.Namespace) -> None:
    """An output file is written last, so it may be the input."""
    for path in options.load or ():
        plugins.load(path)
    text, name = read_source(options.file)
    saved = io.StringIO()
    out = sys.stdout if options.output == "-" else saved
    for number, (part, line) in enumerate(
        _parts(text) if options.split_input_file else [(text, 1)]
    ):
        out.write(f"{SEPARATOR}\n" if number else "")
        try:
            _process(options, parse(part, name, line), part, out)
        except FuserError as error:
            if isinstance(error, ArgumentError) or not options.verify_diagnostics:
                raise
            out.write(diagnostic(error, f"{name}:{line}") + "\n")
    if out is saved:
        Path(options.output).write_text(saved.getvalue(), encoding="utf-8")


def main() -> int:
    return run_tool(argument_parser(), _optimize)


if __name__ == "__main__":
    sys.exit(main())
