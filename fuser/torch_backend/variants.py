"""The programs of one recipe. Each assumes some alignments, and some facts about the sizes."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.index import Expr, evaluate, substitute
from fuser.dialects.module import keep_lines
from fuser.dialects.target import set_target
from fuser.dialects.types import FULL_ALIGNMENT
from fuser.jitting.facts import History
from fuser.passes.tensor.chains import static_sizes
from fuser.runtime.compile import build_ahead, compile_modules
from fuser.runtime.libraries import Run
from fuser.runtime.memo import Memo
from fuser.runtime.program import MAX_KEYS, Program
from fuser.torch_backend.options import Options
from fuser.torch_backend.recipe import Recipe, translate
from fuser.torch_backend.reporting import RegionReport

Call = tuple[tuple[int, ...], Sequence[int]]
"""The alignments of a call's inputs, and the values of the recipe's symbols."""


@dataclass(frozen=True)
class _Variant:
    alignments: tuple[int, ...]
    sizes: list[Expr]
    program: Program

    def symbols(self, alignments: tuple[int, ...], sizes: Sequence[int]) -> dict[str, int] | None:
        """The values of the program's symbols in such a call, if it fits."""
        if alignments != self.alignments:
            return None
        values: dict[str, int] = {}
        for size, actual in zip(self.sizes, sizes, strict=True):
            for v in size.vars:
                count = actual // size.divisor
                values.setdefault(v.name, min(max(count, v.lo), v.hi))
        return values if [evaluate(e, values) for e in self.sizes] == list(sizes) else None


class Variants:
    """Compiles a recipe when a call fits none of its programs.

    The generated function first looks in `aligned`, which maps the values of the recipe's symbols
    to the run for fully aligned inputs. If that fails, it calls `find`.
    """

    def __init__(self, recipe: Recipe, name: str, device: Any, options: Options) -> None:
        self.aligned: Memo[Run] = Memo(MAX_KEYS)
        self._runs: Memo[Run] = Memo(MAX_KEYS)
        self._recipe, self._name, self._device, self._options = recipe, name, device, options
        self._variants: list[_Variant] = []
        self.reports: list[RegionReport] = []
        self._history, self._lock = History(dynamic=True), threading.Lock()

    def find(self, sizes: tuple[int, ...], *inputs: Any) -> Run:
        """The run for these inputs. Their sizes and strides must be the recipe's."""
        alignments = tuple(
            FULL_ALIGNMENT if array.memory == "value" else math.gcd(x.data_ptr(), FULL_ALIGNMENT)
            for array, x in zip(self._recipe.inputs, inputs, strict=True)
        )
        if (run := self._runs.get((sizes, alignments))) is None:
            program, symbols = self.compile(alignments, sizes)
            run = program.bind(*inputs, symbols=symbols, library="torch")
            run = self._annotated(run) if self._options.annotate else run
            self._runs.put((sizes, alignments), run)
            if min(alignments, default=FULL_ALIGNMENT) == FULL_ALIGNMENT:
                self.aligned.put(sizes, run)
        return run

    def _annotated(self, run: Run) -> Run:
        label = " ".join((self._name, *self._recipe.lines[:1]))
        has_nvtx = self._options.device == "cuda"

        def annotated(*inputs: Any) -> Any:
            nvtx = torch.cuda.nvtx.range("{}", label) if has_nvtx else contextlib.nullcontext()
            with nvtx, torch.profiler.record_function(label):
                return run(*inputs)

        return annotated

    def compile(
        self, alignments: tuple[int, ...], sizes: Sequence[int]
    ) -> tuple[Program, dict[str, int]]:
        """A program that fits, and the values of its symbols. NVRTC may still be building it."""
        with self._lock:
            for variant in self._variants:
                fits = variant.symbols(alignments, sizes)
                if fits is not None:
                    return variant.program, fits
            Variants.compile_together({self: (alignments, sizes)})
            variant = self._variants[-1]
        return variant.program, variant.symbols(alignments, sizes) or {}

    @staticmethod
    def compile_together(calls: Mapping[Variants, Call]) -> None:
        """Gives each a program for these alignments and sizes, sooner than one by one.

        All must have the same device and options, and no other thread may be compiling for them.
        """
        first = next(iter(calls))
        options, device = first._options, first._device
        modules, spellings = zip(*(x._translate(*call) for x, call in calls.items()), strict=True)
        programs = compile_modules(
            modules, options.place(device), options.pipeline, autotune=options.autotune
        )
        for x, module, spelled, program in zip(calls, modules, spellings, programs, strict=True):
            x._variants.append(_Variant(calls[x][0], spelled, program))
            if not x.reports:
                set_target(module, options.target(device))
                x.reports.append(RegionReport(x._name, x._recipe.lines, module, options.pipeline))

    @staticmethod
    def compile_ahead(calls: Mapping[Variants, Call]) -> None:
        """Has the workers begin on what `compile_together` would compile, and does not wait."""
        first = next(iter(calls))
        modules = [x._translate(*call)[0] for x, call in calls.items()]
        build_ahead(modules, first._options.target(first._device), first._options.pipeline)

    def _translate(
        self, alignments: tuple[int, ...], sizes: Sequence[int]
    ) -> tuple[ModuleOp, list[Expr]]:
        """The module for such a call, and the recipe's sizes in terms of the module's symbols."""
        recipe, options = self._recipe, self._options
        values = {v.name: size for v, size in zip(recipe.symbols, sizes, strict=True)}
        largest = max(evaluate(array.size, values) for array in recipe.arrays)
        spelled = self._history.describe_sizes(sizes, largest)
        inputs = (  # The runtime copies an array that is not even aligned to its elements.
            replace(x, align=n if n >= x.dtype.size else FULL_ALIGNMENT)
            for x, n in zip(recipe.inputs, alignments, strict=True)
        )
        recipe = replace(recipe, inputs=tuple(inputs))
        while True:  # A chain needs a static head size, so such a symbol becomes its value.
            symbols = dict(zip(recipe.symbols, spelled, strict=True))
            module = translate(recipe, self._name, symbols, options.round_each_op)
            if not (fixed := static_sizes(module)):
                break
            spelled = [substitute(size, fixed) for size in spelled]
        if options.annotate:
            keep_lines(module)
        return module, spelled
