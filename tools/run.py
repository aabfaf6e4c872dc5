"""`fuser-run`: compiles IR of any level, and runs it on random or given arrays."""

from __future__ import annotations

import argparse
import dataclasses
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from fuser.backend_cuda import driver
from fuser.backend_sim import Simulator
from fuser.dialects.dtypes import BY_NUMPY
from fuser.dialects.errors import ArgumentError, FuserError, IRError
from fuser.dialects.index import estimate
from fuser.dialects.module import parse
from fuser.dialects.op import set_name, walk
from fuser.dialects.target import TARGETS, target_of
from fuser.dialects.tensor import host
from fuser.dialects.types import FULL_ALIGNMENT, Array, array_of
from fuser.pipelines.pipeline import Pipeline
from fuser.runtime.compile import compile_module
from fuser.runtime.plan import solve
from fuser.runtime.reference import Reference
from fuser.runtime.view import View
from fuser.tools.command import read_source, run_tool, to_kernels

Values = NDArray[Any]


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "fuser-run",
        description="Compiles IR of any level, runs it, and prints the results.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("file", nargs="?", default="-", help="IR of any level; standard input if left out")
    add("inputs", nargs="*", metavar="NPY", help="the first arguments; the others are random")
    add("-p", "--passes", help="what to run, if not the passes that the IR still needs")
    add("-o", "--output", metavar="NPZ", help="save the results there")
    add("--check", action="store_true", help="compare with a float64 evaluation of tensor IR")
    add("--against", metavar="FILE", help="compare with that of the tensor IR in another file")
    add("--symbol", action="append", default=[], metavar="N=8", help="a size; else its hint")
    add("--seed", type=int, default=0, help="draws the inputs and the simulator's order")
    add("--device", help="cuda, cuda:N or sim; else the GPU if there is one")
    add("--arch", choices=TARGETS, help="the simulator's; else the file's, or sm_90")
    add("--multiprocessors", type=int, metavar="N", help="the simulator's; else the file's")
    add("--count", action="store_true", help="simulate, and print sectors and bank conflicts")
    return parser


def _read_program(path: str) -> ModuleOp:
    """A lone kernel gets an entry point, which passes its arguments on."""
    module = parse(*read_source(path))
    found = list(host.functions(module).values())
    if len(found) == 1 and not isinstance(found[0], host.FuncOp):
        (kernel,) = found
        body = Block(arg_types=kernel.body.arg_types)
        for argument, parameter in zip(body.args, kernel.body.args, strict=True):
            set_name(argument, parameter.name_hint)
        body.add_ops([host.CallOp(kernel.sym_name, body.args), host.ReturnOp(())])
        module.body.block.add_op(host.FuncOp(f"call_{kernel.sym_name}", body))
    return module


def _tensor_level(module: ModuleOp, path: str) -> ModuleOp:
    if any(f.dialect_name() != "tensor" for f in host.functions(module).values()):
        problem = "only tensor IR is a reference: name the file that has it with --against"
        raise IRError(problem, f"{path}:1")
    return module


def _load(path: str, array: Array) -> Values:
    """NumPy saves bfloat16 and float8 as raw bytes, which get their dtype back here."""
    try:
        with Path(path).open("rb") as file:
            values: Values = np.lib.format.read_array(file)
    except (ValueError, EOFError) as error:
        raise ArgumentError(f"{path} is no .npy file of numbers: {error}") from None
    if values.dtype.newbyteorder("=") in BY_NUMPY:
        values = values.astype(values.dtype.newbyteorder("="))
    elif values.dtype.kind == "V" and values.itemsize == array.dtype.size:
        values = values.view(array.dtype.numpy)
    if values.dtype != array.dtype.numpy or values.ndim != array.rank:
        found = f"{list(values.shape)} of {values.dtype}"
        raise ArgumentError(f"{path} holds {found}, and the program takes <{array}>")
    return values


def _save(path: str, named: Mapping[str, Values]) -> None:
    """Writes what `np.savez` would, which cannot take an array that is named `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, values in named.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, values)


def _symbols(
    module: ModuleOp, pairs: Sequence[str], arrays: Sequence[Array], given: Sequence[Values]
) -> dict[str, int]:
    """From the command line, else from the shapes of the given arrays, else their hints."""
    declared = {op.var.name: op.var for op in walk(module, host.SymbolOp)}
    chosen = {}
    for name, _, text in (pair.partition("=") for pair in pairs):
        if name not in declared or not text.isdecimal():
            raise ArgumentError(f"--symbol takes NAME=NUMBER, with a name from {list(declared)}")
        chosen[name] = int(text)
    dense = [Array.of(array.shape, array.dtype) for array in arrays[: len(given)]]
    views = [View.of_type(Array.of(x.shape, BY_NUMPY[x.dtype]), {}) for x in given]
    values = {name: estimate(v) for name, v in declared.items()} | solve(dense, views, chosen)
    for name, v in declared.items():
        if not v.lo <= values[name] <= v.hi:
            raise ArgumentError(f"the symbol {name} is {values[name]}, outside {[v.lo, v.hi]}")
    return values


def _arguments(
    arrays: Sequence[Array], given: Sequence[Values], symbols: Mapping[str, int], seed: int
) -> Iterator[Values]:
    """Arrays with just the layout and the alignment that their types state."""
    random = np.random.default_rng(seed)
    for position, array in enumerate(arrays):
        view = View.of_type(array, symbols)
        if view.room > sys.maxsize:
            raise MemoryError
        values = dataclasses.replace(view, address=array.align % FULL_ALIGNMENT).allocate()
        if position < len(given) and given[position].shape != view.shape:
            found = list(given[position].shape)
            raise ArgumentError(f"argument {position} has shape {found}, not {list(view.shape)}")
        if position < len(given):
            values[...] = given[position]
        elif array.dtype.kind == "f":
            values[...] = random.standard_normal(view.shape)
        else:
            values[...] = random.integers(0, 2 if array.dtype.kind == "b" else 8, view.shape)
        yield values


def _device(options: argparse.Namespace, module: ModuleOp) -> Any:
    simulated = options.count or options.arch or options.multiprocessors is not None
    if options.device not in (None, "sim") and simulated:
        raise ArgumentError("--count, --arch and --multiprocessors are for the simulator")
    if options.device != "sim" and not simulated and (options.device or driver.device_count()):
        return options.device or "cuda"
    target = TARGETS[options.arch] if options.arch else target_of(module)
    count = target.multiprocessors if options.multiprocessors is None else options.multiprocessors
    return Simulator(options.seed, count, target.arch, options.count)


def _run(options: argparse.Namespace) -> None:
    if options.seed < 0:
        raise ArgumentError("the seed must not be negative")
    module = _read_program(options.file)
    arrays = [array_of(argument) for argument in host.entry_point(module).body.args]
    if len(options.inputs) > len(arrays):
        raise ArgumentError(f"the program takes {len(arrays)} arrays, not {len(options.inputs)}")
    given = [_load(path, array) for path, array in zip(options.inputs, arrays, strict=False)]
    symbols = _symbols(module, options.symbol, arrays, given)
    device = _device(options, module)
    pipeline = to_kernels(module) if options.passes is None else Pipeline.parse(options.passes)
    program = compile_module(module, device, pipeline)
    arguments = list(_arguments(arrays, given, symbols, options.seed))
    reference = None
    if options.check or options.against:
        source = _read_program(options.against) if options.against else module
        source = _tensor_level(source, options.against or options.file)
        reference = Reference(source, arguments, symbols)
    results = program(*arguments, symbols=symbols)
    named = {f"result{i}": result for i, result in enumerate(results)}
    named |= {program.plan.names[i]: arguments[i] for i in program.plan.written}
    for name, values in named.items():
        print(f"{name}: {list(values.shape)} of {BY_NUMPY[values.dtype]}")
        print(np.array2string(values, 100, 5, threshold=64))
    if options.count:
        print(device.traffic)
    if options.output:
        _save(options.output, named)
    if reference is not None:
        if problem := reference.mismatch(arguments, results):
            raise FuserError(f"the check failed: {problem}")
        print("The results match the float64 reference.")


def main() -> int:
    return run_tool(argument_parser(), _run)


if __name__ == "__main__":
    sys.exit(main())
