"""What was fused, what was left to PyTorch, and why."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from textwrap import indent

from xdsl.dialects.builtin import ModuleOp

from fuser.backend_cuda import print_module
from fuser.backend_cuda.writer import plain
from fuser.dialects.errors import ArgumentError
from fuser.dialects.module import notes_of, parse
from fuser.passes.iterdomain.functions import schedules
from fuser.passes.iterdomain.launch import launch_of
from fuser.pipelines.pipeline import Pipeline

RECORDING: list[Report] = []
"""The reports that are open. A backward pass runs on another thread, so all threads share them."""


@dataclass(frozen=True)
class Left:
    """A call that PyTorch runs. `where` is a file and a line, if Dynamo has recorded one."""

    op: str
    reason: str
    where: str


@dataclass(frozen=True, eq=False)
class RegionReport:
    """Ops that are compiled together. To look at them runs the passes again, but no kernel.

    `lines` are those of the model's code that they come from, as `file:line`.
    """

    name: str
    lines: tuple[str, ...]
    _module: ModuleOp = field(repr=False)
    _pipeline: Pipeline | None = field(repr=False)

    @functools.cached_property
    def _lowered(self) -> tuple[ModuleOp, dict[str, str]]:
        module = self._module.clone()
        return module, (self._pipeline or Pipeline.default()).levels(module)

    def ir(self, level: str = "kernel") -> str:
        """The region as it was translated ("tensor"), scheduled ("iterdomain") or lowered."""
        _, texts = self._lowered
        if level not in texts:
            raise ArgumentError(f"a level is one of {', '.join(texts)}, not {level!r}")
        return texts[level]

    @property
    def cuda(self) -> str:
        """One file with all its kernels."""
        return print_module(self._lowered[0])

    def explain(self) -> str:
        """The launch and the schedule of each kernel, and what could not be fused or skipped."""
        module = parse(self.ir("iterdomain"))
        kernels = [
            f"{f.sym_name}: {launch_of(s)}\n{indent(str(s), '  ')}" for f, s in schedules(module)
        ]
        return "\n\n".join([*kernels, *notes_of(module)])


@dataclass(frozen=True, eq=False)
class GraphReport:
    """`kind` is "forward" or "backward". Views cost nothing, and count on neither side."""

    kind: str
    fused: Counter[str]
    left: list[Left]
    regions: int = 0
    distinct: int = 0
    launches: int = 0
    programs: tuple[RegionReport, ...] = ()

    def __str__(self) -> str:
        counts = ", ".join(f"{op} {count}" for op, count in self.fused.most_common())
        lines = [
            f"{self.kind}: {self.fused.total()} ops fused in {self.regions} regions "
            f"({self.distinct} distinct, {self.launches} launches), {len(self.left)} left",
            *([f"  fused: {counts}"] if counts else []),
        ]
        first = {(call.op, call.reason): call.where for call in reversed(self.left)}
        for (op, reason), count in Counter((c.op, c.reason) for c in self.left).most_common():
            where = first[op, reason] and f" (first at {first[op, reason]})"
            lines.append(f"  left: {op} {count}: {reason}{where}")
        return "\n".join(lines)


@dataclass
class Report:
    """The compiled graphs that ran, each once, in the order of their first runs."""

    graphs: list[GraphReport] = field(default_factory=list)

    @property
    def fused(self) -> Counter[str]:
        """How often each op occurs in fuser's kernels."""
        return sum((graph.fused for graph in self.graphs), Counter())

    @property
    def regions(self) -> list[RegionReport]:
        """The distinct regions of all graphs, as they were compiled for the first call."""
        return [region for graph in self.graphs for region in graph.programs]

    def region_of(self, kernel: str) -> RegionReport:
        """The region that a kernel belongs to, by the name that a profiler gives it."""
        # A kernel's name is its region's and some numbers. If that is long, its middle is cut out.
        numbers = re.findall(r"(?:_\d+)*$", kernel)[0]
        for region in self.regions:
            if region.name in kernel or plain(region.name + numbers) in kernel:
                return region
        raise ArgumentError(
            f"no region of this report has a kernel named {kernel!r}: the names of fuser's kernels "
            "start with fused_, and the model must run inside the `with report()` block"
        )

    @property
    def left(self) -> dict[str, str]:
        """Each op that PyTorch runs, with a reason."""
        return {call.op: call.reason for graph in self.graphs for call in graph.left}

    def __str__(self) -> str:
        return "\n".join(map(str, self.graphs)) or "no graph that fuser has compiled was run"


@contextlib.contextmanager
def report() -> Iterator[Report]:
    """Reports on the graphs that run inside the `with` block, whenever they were compiled."""
    opened = Report()
    RECORDING.append(opened)
    try:
        yield opened
    finally:
        RECORDING[:] = [other for other in RECORDING if other is not opened]


def record(graph: GraphReport) -> None:
    for opened in list(RECORDING):
        if graph not in opened.graphs:
            opened.graphs.append(graph)
