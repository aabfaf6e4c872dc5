"""Generates the Python function that allocates a program's buffers and launches its kernels.

The text depends on the plan alone, and holds no name or number from the user. Whatever depends on
sizes, on the device or on the array library is a constant that the function closes over:

    def run(a0):
        stream = c0()
        if stream: c1(stream, a0)           # A graph that is being captured keeps the kernels.
        block, table = arguments.state
        p0 = c2(a0)                         # The address of the argument.
        a1 = c4(); p1 = c3(a1)              # The result, and its address.
        c9(block, 0, p0, p1, c5)            # Packs the parameters. The last is a symbol's value.
        if c7 is not None:                  # The grid is not empty.
            status = launch(c7[stream], c6, table, 0)[0]
            if status: fail(status, c8)
        return [a1]
"""

from __future__ import annotations

import dataclasses
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fuser.backend_cuda import Source, capture, launch, tensor_maps
from fuser.backend_cuda.bindings import cuda
from fuser.backend_cuda.driver import Device, call, fail
from fuser.dialects.index import evaluate
from fuser.runtime.libraries import STAGING, Library, Run
from fuser.runtime.plan import Plan, Step
from fuser.runtime.view import View, overwritten

_REMEMBERED_ADDRESSES = 64


@dataclass(frozen=True)
class Setting:
    """What all calls with one key have in common. A by-value argument has no view or library."""

    device: Device
    functions: Sequence[launch.Function]
    library: Library
    libraries: Sequence[Library | None]
    views: Sequence[View | None]
    symbols: Mapping[str, int]


class HostCode:
    """The generated function of one plan, which `bind` gives its constants.

    In the text, `a` names an array, `p` its address, `w` a workspace, `q` its address, `m` a tensor
    map, and `c` a constant.
    """

    def __init__(self, plan: Plan, sources: Sequence[Source]) -> None:
        self._plan, self._sources = plan, sources
        self._lines: list[str] = []
        self._constants: list[Callable[[Setting], Any]] = []
        self._enter()
        for step in plan.steps:
            {"empty": self._empty, "call": self._call, "free": self._free}[step.action](step)
        self._lines.append(f"return [{_listed('a', plan.results)}]")
        text = "\n".join(
            [
                f"def bind({_listed('c', range(len(self._constants)))}):",
                f"    def run({_listed('a', range(len(plan.arguments)))}):",
                *(f"        {line}" for line in self._lines),
                "    return run",
            ]
        )
        scope: dict[str, Any] = {
            "arguments": launch.arguments,
            "launch": cuda.cuLaunchKernelEx,
            "fail": fail,
        }
        exec(compile(text, "<fuser host code>", "exec"), scope)
        self._bind: Callable[..., Run] = scope["bind"]

    def bind(self, setting: Setting) -> Run:
        run = self._bind(*(constant(setting) for constant in self._constants))
        return setting.library.entered(run, setting.device)

    def _constant(self, make: Callable[[Setting], Any]) -> str:
        """The name, in the generated text, of what `make` gives once the setting is known."""
        self._constants.append(make)
        return f"c{len(self._constants) - 1}"

    def _enter(self) -> None:
        plan = self._plan
        self._lines += [
            f"stream = {self._constant(lambda s: s.library.stream(s.device))}()",
            f"if stream: {self._constant(_keeper)}(stream, {_listed('a', range(len(plan.names)))})",
            "block, table = arguments.state",
        ]
        for i in range(len(plan.arguments)):
            self._lines.append(f"p{i} = {self._constant(functools.partial(self._reader, i))}(a{i})")
        if plan.written and len(plan.used) > 1:
            addresses = _listed("p", plan.used)
            separate = self._constant(lambda s: _Separator(plan, s).separate)
            self._lines.append(f"copies, ({addresses}) = {separate}(stream, ({addresses}))")

    def _reader(self, position: int, setting: Setting) -> Callable[[Any], Any]:
        library = setting.libraries[position]
        dtype = self._plan.buffers[position].dtype
        return launch.scalar_encoder(dtype) if library is None else library.address

    def _allocate(self, owner: str, address: str, allocator: Callable[[Setting], Any]) -> None:
        reader = self._constant(lambda s: s.library.address)
        self._lines.append(
            f"{owner} = {self._constant(allocator)}(); {address} = {reader}({owner})"
        )

    def _empty(self, step: Step) -> None:
        (i,) = step.buffers

        def allocator(s: Setting) -> Any:
            layout = View.of_type(self._plan.buffers[i], s.symbols)
            if i in self._plan.results:
                return s.library.allocator(layout, s.device)
            return s.library.scratch(layout.span[1], s.device)

        self._allocate(f"a{i}", f"p{i}", allocator)

    def _free(self, step: Step) -> None:
        self._lines.append(f"del a{step.buffers[0]}")

    def _call(self, step: Step) -> None:
        source, lines = self._sources[step.kernel], self._lines
        spaces, maps = range(len(source.workspaces)), range(len(source.maps))
        for k in spaces:
            self._workspace(source, k)
        for k in maps:
            encoder = self._constant(functools.partial(_map_encoder, source, k))
            lines.append(f"m{k} = {encoder}(p{step.buffers[source.maps[k].argument]})")
        table = "table"
        if maps:  # Maps are the first parameters, so their pointers go right before the table.
            table, pack = f"table - {launch.SLOT * len(maps)}", _packer("Q" * len(maps))
            pointers = ", ".join(f"m{k}.address" for k in maps)
            offset = launch.TABLE - launch.SLOT * len(maps)
            lines.append(f"{self._constant(lambda s: pack)}(block, {offset}, {pointers})")
        slots = ["8s" if self._plan.buffers[i].memory == "value" else "Q" for i in step.buffers]
        fill = _packer("".join(slots) + "Q" * len(spaces) + "q" * len(source.symbols))
        values = [*(f"p{i}" for i in step.buffers), *(f"q{k}" for k in spaces)]
        for symbol in source.symbols:
            values.append(self._constant(functools.partial(_value, symbol)))
        handle = self._constant(lambda s: s.functions[step.kernel].handle)
        configs = self._constant(
            lambda s: s.functions[step.kernel].configurations(source, s.symbols)
        )
        action = self._constant(lambda s: f"launching {source.name}")
        lines += [
            f"{self._constant(lambda s: fill)}(block, 0, {', '.join(values)})",
            f"if {configs} is not None:",
            f"    status = launch({configs}[stream], {handle}, {table}, 0)[0]",
            f"    if status: fail(status, {action})",
            *(f"del w{k}" for k in spaces),
        ]

    def _workspace(self, source: Source, k: int) -> None:
        size = functools.partial(_value, source.workspaces[k].bytes)
        self._allocate(f"w{k}", f"q{k}", lambda s: s.library.scratch(size(s), s.device))
        if source.workspaces[k].zeroed:
            clear = self._constant(lambda s: functools.partial(_clear, size(s)))
            self._lines.append(f"{clear}(q{k}, stream)")


def _listed(prefix: str, numbers: Sequence[int]) -> str:
    return ", ".join(f"{prefix}{number}" for number in numbers)


def _packer(slots: str) -> Callable[..., None]:
    return struct.Struct(f"<{slots}").pack_into


def _value(e: Any, setting: Setting) -> int:
    return int(evaluate(e, setting.symbols))


def _map_encoder(source: Source, k: int, setting: Setting) -> Callable[[int], Any]:
    return tensor_maps.encoder(source.maps[k], setting.symbols)


def _clear(size: int, address: int, stream: int) -> None:
    if size:
        call(cuda.cuMemsetD8Async, address, 0, size, stream)


def _keeper(setting: Setting) -> Callable[..., None]:
    """A function that has a graph under capture keep the kernels and fuser's constants alive."""
    if not setting.library.can_be_captured:
        return lambda stream, *arrays: None
    staged = [i for i, library in enumerate(setting.libraries) if library is STAGING]
    functions = setting.functions
    is_capturing = cuda.cuStreamIsCapturing

    def keep(stream: int, *arrays: Any) -> None:
        if is_capturing(stream)[1]:
            capture.keep(stream, *functions, *(arrays[i] for i in staged))

    return keep


class _Separator:
    """Gives kernels a copy of each argument that they read while they overwrite it as another."""

    def __init__(self, plan: Plan, setting: Setting) -> None:
        self._plan, self._setting = plan, setting
        self._apart: set[tuple[int, ...]] = set()

    def separate(self, stream: int, addresses: tuple[int, ...]) -> tuple[Any, Sequence[int]]:
        """The copies, which must outlive the launches, and the addresses to use."""
        if addresses in self._apart:
            return None, addresses
        plan, setting = self._plan, self._setting
        views = {
            i: dataclasses.replace(view, address=address)
            for i, address in zip(plan.used, addresses, strict=True)
            if (view := setting.views[i]) is not None
        }
        copies = []
        for i in overwritten(views, plan.written):
            copies.append(setting.library.scratch(views[i].room, setting.device)())
            start, size = views[i].span
            views[i] = views[i].moved_to(setting.library.address(copies[-1]))
            call(cuda.cuMemcpyDtoDAsync, views[i].span[0], start, size, stream)
        if not copies:
            if len(self._apart) >= _REMEMBERED_ADDRESSES:
                self._apart.clear()
            self._apart.add(addresses)
        return copies, [view.address for view in views.values()]
