"""A stage of a fusion, and the schedule primitives that act on one stage.

`checks.py` checks their arguments. `new_stages.py` and `tensor_cores.py` do the longer ones' work.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING

from fuser.dialects.dtypes import DType
from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import ONE, TRUE, Expr, Var
from fuser.dialects.iterdomain.axes import MergeOp, Transform
from fuser.dialects.iterdomain.stages import KINDS, MEMORIES, PARALLEL_KINDS, VIAS, Loop
from fuser.dialects.limits import MAX_STAGES
from fuser.dialects.types import Array
from fuser.passes.iterdomain import checks, new_stages, tensor_cores, values
from fuser.passes.iterdomain.values import Value

if TYPE_CHECKING:
    from fuser.passes.iterdomain.schedule import Schedule


@dataclass(eq=False, repr=False)
class Stage:
    """Values computed over some axes, and the loops that walk them.

    Most fields are those of the op `iterdomain.stage`, which explains them. The body is `values`,
    which other stages read, and `writes`, which store into arguments. An argument is itself a
    stage, with an `array` and no body.

    A reduction always sums in registers, so a second stage has to cast or store its result. That
    stage is its `finisher`, and a manual schedule sees the two as one.
    """

    schedule: Schedule
    label: str
    domain: tuple[Var, ...]
    keeps: tuple[Var, ...]
    loops: tuple[Loop, ...]
    values: Sequence[Value] = ()
    writes: Sequence[Value] = ()
    reducers: tuple[str, ...] = ()
    matmul: bool = False
    instruction: str = ""
    running: Var | None = None
    delayed: bool = False
    in_turn: bool = False
    memory: str = "local"
    via: str = ""
    depth: int = 0
    layout: tuple[Var, ...] = ()
    padding: int = 0
    swizzle_bytes: int = 0
    buffers: int = 1
    specialized: bool = False
    serial: bool = False
    launch: int = 0
    guards: tuple[Var, ...] = ()
    owners: tuple[str, ...] = ()
    array: Array | None = None
    passes_values: bool = False
    """Whether a read of this array sees what the kernel wrote, and not what was there before."""
    is_mailbox: bool = False
    finisher: Stage | None = None
    where: str = ""
    _reads: tuple[tuple[Value, ...], list[Value]] = field(default=((), []), init=False)

    # Primitives that change this stage and return it.

    def split(
        self, axis: int, factor: int | Expr, inner: bool = True, shift: int | Expr = 0
    ) -> Stage:
        """Splits an axis in two. `factor` is the inner extent, or with `inner=False` the outer.

        With a `shift`, the first piece starts that many elements before the axis does.
        """
        at = checks.unbound(self, axis, "split")
        factor, shift = checks.split(self, at, factor, shift)
        split = self.schedule.axes.split(self.loops[at].axis, factor, not inner, shift)
        return self._replace_loops(at, 1, split)

    def merge(self, axis: int) -> Stage:
        """Makes an axis and the next one a single axis.

        If only one of them is reduced, the result must be bound to threads, and not be split.
        """
        at = checks.unbound(self, axis, "merged")
        if at + 1 == len(self.loops):
            raise self.error("is the last, and has no next axis to merge with; reorder first", at)
        outer, inner = self.loops[at].axis, self.loops[checks.unbound(self, at + 1, "merged")].axis
        return self._replace_loops(at, 2, self.schedule.axes.merge(outer, inner))

    def swizzle(self, a: int, b: int) -> Stage:
        """Walks axis `b` in another order for each value of axis `a`."""
        a, b = checks.unbound(self, a, "swizzled"), checks.unbound(self, b, "swizzled")
        if a == b:
            raise self.error("cannot be swizzled with itself; give two axes", a)
        first, second = self.loops[a].axis, self.loops[b].axis
        if (first in self.kept_axes) != (second in self.kept_axes):
            problem = f"cannot be swizzled with axis {b}, since only one of them is reduced"
            raise self.error(f"{problem}; give two reduced axes, or two kept ones", a)
        swizzle = self.schedule.axes.swizzle(first, second)
        new = dict(zip((a, b), map(Loop, swizzle.outputs), strict=True))
        self.loops = tuple(new.get(at, loop) for at, loop in enumerate(self.loops))
        return self

    def reverse(self, axis: int) -> Stage:
        """Walks an axis from its end, so that the blocks with most work can start first."""
        at = checks.unbound(self, axis, "reversed")
        return self._replace_loops(at, 1, self.schedule.axes.reverse(self.loops[at].axis))

    def reorder(self, order: Sequence[int]) -> Stage:
        """Puts the axes in `order`, which reads like that of `np.transpose`."""
        places, count = checks.positions(self, order, "reorder"), len(self.loops)
        if len(places) != count:
            raise self.error(f"the order {places} must name each of its {count} axes once")
        self.loops = tuple(self.loops[at] for at in places)
        return self

    def parallelize(self, axis: int, kind: str) -> Stage:
        """Binds an axis to a launch dimension, or says how its loop is to be run."""
        at = checks.position(self, axis)
        checks.choice(self, "kind", kind, KINDS, at)
        for other, loop in enumerate(self.loops):
            if loop.kind == kind and kind in PARALLEL_KINDS and other != at:
                remedy = "merge the two axes, or use another dimension"
                raise self.error(f"cannot be bound to {kind}, as axis {other} is; {remedy}", at)
        self.loops = (*self.loops[:at], Loop(self.loops[at].axis, kind), *self.loops[at + 1 :])
        return self

    def set_memory(self, memory: str) -> Stage:
        """Says where the values are kept. The consumers of a "global" stage run a launch later."""
        checks.choice(self, "memory", memory, MEMORIES)
        if not (self.finisher or self).values:
            raise self.error("is always in global memory; use cache_after or cache_before")
        self.memory = memory
        return self

    def set_layout(self, axes: Sequence[int], padding: int = 0, swizzle: int = 0) -> Stage:
        """Stores the values row-major by these axes, however they are transformed later.

        `padding` unused elements follow each row. `swizzle` permutes the 16-byte chunks within
        spans of that many bytes, as TMA does, so that a column is spread over the banks.
        """
        checks.choice(self, "swizzle", swizzle, (0, 32, 64, 128))
        places = checks.positions(self, axes, "set_layout")
        self.layout = tuple(self.loops[at].axis for at in places)
        self.padding, self.swizzle_bytes = checks.count(self, "padding", padding), swizzle
        return self

    def circular_buffer(self, stages: int, warp_specialized: bool = False) -> Stage:
        """Computes this stage `stages - 1` steps ahead in the innermost loop that it shares.

        With `warp_specialized`, a warp of its own does that, and then one buffer is allowed too.
        """
        checks.choice(self, "value for warp_specialized", warp_specialized, (False, True))
        if not self.values or self.reducers:
            raise self.error("cannot be a circular buffer; use cache_after, and buffer the cache")
        least = 1 if warp_specialized else 2
        if not isinstance(stages, Integral) or not least <= stages <= MAX_STAGES:
            allowed = f"{least} to {MAX_STAGES} stages"
            raise self.error(f"a circular buffer has {allowed}, not {stages!r}")
        self.buffers, self.specialized = int(stages), warp_specialized
        return self

    def serialize_grid_reduction(self) -> Stage:
        """Makes the blocks of this reduction take turns adding to one workspace."""
        if not self.reducers:
            raise self.error("is no reduction; serialize one that has a reduced axis on blocks")
        self.serial = True
        return self

    def inline(self, depth: int) -> Stage:
        """Computes this stage inside its first `depth` loops, as far as consumers share them."""
        if not isinstance(depth, Integral) or not 0 <= depth <= len(self.loops):
            raise self.error(f"has no depth {depth!r}; use 0 to {len(self.loops)}")
        self.depth = int(depth)
        return self

    def reset_loops(self) -> Stage:
        """Undoes all transforms and bindings of this stage's axes."""
        self.loops = tuple(map(Loop, self.domain))
        return self

    def copy_via(self, via: str | None) -> Stage:
        """Says which instruction moves a copy to or from shared memory; None for ordinary ones."""
        checks.no_argument(self, "copy_via")
        checks.choice(self, "way to copy", via, (None, *VIAS))
        self.via = via or ""
        return self

    def run_later(self, launches: int = 1) -> Stage:
        """Leaves this stage until that many launches of its fusion are over."""
        self.launch = checks.count(self, "the number of launches", launches)
        return self

    def use_tensor_cores(self, instruction: str | None = None) -> Stage:
        """Makes the last three axes the rows, columns and K that a warp or warpgroup multiplies.

        This binds TIDx and TIDy. With no `instruction`, it takes the target's fastest.
        """
        tensor_cores.use_tensor_cores(self, instruction)
        return self

    def delay(self) -> Stage:
        """Runs this product one step of its loop late, just after the next step's first product.

        The tensor cores are then busy with it during the scalar work between the two products.
        """
        checks.product(self, "delay")
        self.delayed = True
        return self

    def take_turns(self) -> Stage:
        """Makes the warpgroups issue this product one after the other.

        Then one of them multiplies while the others do the work between the products.
        """
        checks.product(self, "take_turns")
        self.in_turn = True
        return self

    def hold_as_accumulator(self, instruction: str | None = None, stmatrix: bool = False) -> Stage:
        """Spreads the last two axes over threads as the rows and columns of a product are.

        With `stmatrix`, values of 16 bits go to shared memory by that instruction.
        """
        tensor_cores.hold_as_accumulator(self, instruction, stmatrix)
        return self

    def set_tile_layout(self) -> Stage:
        """Stores the last two axes, the contiguous one last, in the panels that tensor cores read.

        They become three: the panel, the row, and the column in the panel.
        """
        checks.no_argument(self, "set_tile_layout")
        tensor_cores.set_tile_layout(self)
        return self

    # Primitives that return a new stage.

    def cache_after(self, memory: str = "local", via: str | None = None) -> Stage:
        """Copies this stage into a new one, which its consumers read instead."""
        result = self.finisher or self
        consumers = self.schedule.consumers(result)
        if not consumers:
            raise self.error("is not read by any stage; for an output, use cache_before")
        if self.array is not None and len(self.keeps) != self.array.rank:
            raise self.error("has no axes of its own here; use cache_operands on its reader")
        checks.cache(self, memory, via)
        return new_stages.copy_for(result, consumers, memory).copy_via(via)

    def cache_operands(self, memory: str = "shared", via: str | None = None) -> list[Stage]:
        """Copies what this stage reads of arguments into new stages, with the axes that it uses."""
        checks.no_argument(self, "cache_operands")
        checks.cache(self, memory, via)
        reads = [read for read in self.reads if read.stage.array]
        return [cache.copy_via(via) for cache in self.schedule.cache_reads([self], reads, memory)]

    def cache_before(self, memory: str = "local", via: str | None = None) -> Stage:
        """Computes this stage in a new one with the same loops, and leaves here a copy from it."""
        if self.array is not None:
            raise self.error("is an argument, so nothing comes before it; use cache_after")
        checks.cache(self, memory, via)
        return new_stages.cache_before(self, memory, via)

    def rfactor(self, axes: Sequence[int], factor_out: bool = False) -> Stage:
        """Reduces the given axes first, in a new stage with the same loops and bindings.

        With `factor_out`, the factors of a sum's term that do not change along those axes multiply
        the partial sums instead.
        """
        return new_stages.rfactor(self, checks.positions(self, axes, "rfactor"), factor_out)

    # What passes and schedulers ask of a stage.

    @property
    def dtypes(self) -> list[DType]:
        if self.array is not None:
            return [self.array.dtype]
        return [v.dtype for v in self.values] * (1 if self.running is None else 2)

    @property
    def reads(self) -> list[Value]:
        roots = (*self.values, *self.writes)
        if roots != self._reads[0]:
            self._reads = roots, [node for node in values.postorder(roots) if node.op == "read"]
        return self._reads[1]

    @property
    def producers(self) -> list[Stage]:
        """The stages that this one reads, arguments aside."""
        return list(dict.fromkeys(r.stage for r in self.reads if r.stage.array is None))

    @property
    def transforms(self) -> list[Transform]:
        return self.schedule.axes.walk(self.domain, self.loops)[0]

    @property
    def kept_axes(self) -> set[Var]:
        return self.schedule.axes.kept(self.domain, self.loops, self.keeps)

    @property
    def kept_loops(self) -> list[Loop]:
        kept = self.kept_axes
        return [loop for loop in self.loops if loop.axis in kept]

    @property
    def mixed_loops(self) -> dict[Var, list[Var]]:
        """The loops that merge kept axes with reduced ones, and their parts, outermost first."""
        if not self.reducers:
            return {}
        kept, made_by, own = self.kept_axes, self.schedule.axes.made_by, self.transforms

        def parts(axis: Var) -> list[Var]:
            merge = made_by.get(axis)
            if axis in kept or not isinstance(merge, MergeOp) or merge not in own:
                return [axis]
            return [*parts(merge.outer), *parts(merge.inner)]

        found = {axis: parts(axis) for axis, _ in self.loops}
        return {a: some for a, some in found.items() if len(some) > 1 and not kept.isdisjoint(some)}

    @property
    def bindings(self) -> dict[str, Var]:
        """The axis on each launch dimension. An axis of extent 1 binds nothing."""
        return {k: a for a, k in self.loops if k in PARALLEL_KINDS and a.extent is not ONE}

    @property
    def is_copy(self) -> bool:
        """Whether the stage only moves elements."""
        moved = [*self.values, *(write.args[0] for write in self.writes)]
        return not self.reducers and len(moved) == 1 and moved[0].op == "read"

    def axis_values(self) -> dict[Var, Expr]:
        """Each axis from the domain to the loops, as an expression of the loops' axes."""
        return self.schedule.axes.walk(self.domain, self.loops)[1]

    def rewrite(self, change: Callable[[Value], Value], given: Mapping[Value, Value] = {}) -> None:
        new = values.rewrite([*self.values, *self.writes], change, given)
        self.values, self.writes = new[: len(self.values)], new[len(self.values) :]

    def replace(self, replacements: Mapping[Value, Value]) -> None:
        self.rewrite(lambda node: node, replacements)

    def substitute(self, replacements: Mapping[Var, Expr]) -> None:
        self.rewrite(lambda node: values.substituted(node, replacements))

    def read_all(self) -> list[Value]:
        """Each of this stage's values, at the point of its own axes."""
        return [values.read(self, part, self.keeps, TRUE) for part in range(len(self.dtypes))]

    def redirect(self, old: Stage, new: Stage, offset: int = 0) -> None:
        """Reads `new`, from its value number `offset` on, wherever this stage read `old`."""

        def change(v: Value) -> Value:
            moves = v.op == "read" and v.source is old
            return v.with_(source=new, detail=v.detail + offset) if moves else v

        self.rewrite(change)

    def error(self, message: str, axis: int | Var | None = None) -> ScheduleError:
        """An error about this stage, or about one of its axes."""
        subject = f'stage "{self.label}"'
        if isinstance(axis, Var):
            places = [at for at, loop in enumerate(self.loops) if loop.axis is axis]
            number = f"{places[0]} " if places else ""
            subject += f", axis {number}({axis}, extent {axis.extent})"
        elif axis is not None:
            return self.error(message, self.loops[axis].axis)
        return ScheduleError(f"{subject}: {message}", self.where)

    def __repr__(self) -> str:
        kept = self.kept_loops
        loops = [
            f"{loop.axis}={loop.extent}"
            + ("" if loop in kept else " reduced")
            + ("" if loop.kind == "serial" else f" {loop.kind}")
            for loop in self.loops
        ]
        notes = [self.memory if (self.finisher or self).values else "global"]
        if self.via:
            notes.append(f"via {self.via}")
        if self.buffers > 1:
            notes.append(f"{self.buffers} buffers")
        return f"{self.label} [{', '.join(loops)}] {', '.join(notes)}"

    def _replace_loops(self, at: int, count: int, transform: Transform) -> Stage:
        self.loops = (*self.loops[:at], *map(Loop, transform.outputs), *self.loops[at + count :])
        return self
