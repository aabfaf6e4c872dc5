"""The schedule of one fusion: its stages, and the primitives that act on several of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral

from fuser.dialects.dtypes import DType
from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import ONE, ZERO, Var, all_of, equal
from fuser.dialects.iterdomain.axes import Transform
from fuser.dialects.iterdomain.stages import MOST, PARALLEL_KINDS, Loop
from fuser.dialects.kernel.control import extent_of
from fuser.dialects.target import Target
from fuser.dialects.types import Array
from fuser.passes.iterdomain import new_stages, values
from fuser.passes.iterdomain.axes import Axes, needs
from fuser.passes.iterdomain.nesting import inline_depths
from fuser.passes.iterdomain.stage import Stage
from fuser.passes.iterdomain.values import Value

__all__ = ["Schedule", "Stage"]


class Schedule:
    """The stages of one fusion. A manual schedule receives this, and so does a scheduler.

    In `stages`, each comes after those that it reads. `inputs` and `outputs` are in the order of
    the function's arguments and results, and `s["t"]` is the stage tagged "t".
    """

    def __init__(self, target: Target, axes: Axes) -> None:
        self.target = target
        self.axes = axes
        self.arguments: list[Stage] = []
        self.stages: list[Stage] = []
        self.inputs: list[Stage] = []
        self.outputs: list[Stage] = []
        self.author = ""
        self.resident = 0
        self.notes: list[str] = []

    def __getitem__(self, label: str) -> Stage:
        for stage in (*self.stages, *self.arguments):
            if stage.label == label:
                return stage
        hidden = [stage.finisher for stage in self.stages]
        known = ", ".join(f'"{stage.label}"' for stage in self.stages if stage not in hidden)
        raise ScheduleError(f"no stage is named {label!r}; there are {known}. Use fuser.tag")

    def __repr__(self) -> str:
        preview = self.copy()
        pairs = dict(zip(self.stages, preview.stages, strict=True))
        preview.settle()
        depths = inline_depths(preview.stages)
        shown = {stage: twin.finisher or twin for stage, twin in pairs.items()}
        hidden = [stage.finisher for stage in self.stages]
        return "\n".join(
            f"{replace(stage, loops=pairs[stage].loops)!r}, inline depth {depths[shown[stage]]}"
            for stage in self.stages
            if stage not in hidden
        )

    @property
    def reductions(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.reducers]

    def transform_like(self, reference: Stage, stages: Iterable[Stage] | None = None) -> None:
        """Gives `stages`, or all, the splits, merges and order of `reference`, where they apply."""
        chosen = self._chosen(reference, stages)
        steps = self.axes.between((), [loop.axis for loop in reference.loops])
        order = {loop.axis: at for at, loop in enumerate(reference.loops)}
        for stage in reversed(chosen):
            self._take_on_axes(stage, steps)
            kinds = dict(stage.loops)
            leaves = _replay(stage, steps)
            leaves.sort(key=lambda axis: order.get(axis, len(order)))
            stage.loops = tuple(Loop(axis, kinds.get(axis, "serial")) for axis in leaves)

    def parallelize_like(self, reference: Stage, stages: Iterable[Stage] | None = None) -> None:
        """Gives each axis of `stages`, or of all, the kind that it has in `reference`.

        One that is vectorised there is only unrolled in a stage where it is not innermost.
        """
        kinds = {axis: kind for axis, kind in reference.loops if kind != "serial"}
        for stage in self._chosen(reference, stages):
            taken = {kind for axis, kind in stage.loops if axis not in kinds}
            for at, (axis, _) in enumerate(stage.loops):
                kind = kinds.get(axis)
                if kind == "vectorize" and any(
                    kinds.get(*inner) not in PARALLEL_KINDS and inner.extent is not ONE
                    for inner in stage.loops[at + 1 :]
                ):
                    kind = "unroll"
                if kind and not (kind in taken and kind in PARALLEL_KINDS):
                    stage.loops = (*stage.loops[:at], Loop(axis, kind), *stage.loops[at + 1 :])

    def inline_at(self, reference: Stage, position: int) -> None:
        """Computes each stage inside the first `position` loops of `reference`, as far as it can.

        A negative position counts from the end: -1 is inside all loops. A stage that an earlier
        call has put deeper stays there.
        """
        self._check_own([reference])
        count = len(reference.loops)
        if not isinstance(position, Integral) or not -count - 1 <= position <= count:
            raise reference.error(f"has no position {position!r}; use 0 to {count}")
        outer = {loop.axis for loop in reference.loops[: position % (count + 1)]}
        for stage in self.stages:
            inside = [loop.axis in outer for loop in stage.loops]
            earlier = 0 if stage.depth == MOST else stage.depth
            stage.depth = max(earlier, [*inside, False].index(False))

    def inline_most(self) -> None:
        """Computes each stage as deep inside its consumers' loops as is legal.

        It stays outside loops that are unrolled or vectorised, so that its accesses stay together.
        """
        for stage in self.stages:
            stage.depth = MOST

    def set_resident(self, blocks: int) -> None:
        """Limits each thread's registers, so that this many blocks fit on a multiprocessor."""
        if not isinstance(blocks, Integral) or blocks < 0:
            raise ScheduleError(f"set_resident takes a count of blocks, not {blocks!r}")
        self.resident = int(blocks)

    # For passes and the automatic schedulers.

    def copy(self) -> Schedule:
        twin = Schedule(self.target, self.axes)
        new = {stage: replace(stage, schedule=twin) for stage in self.stages}
        for stage in new.values():
            stage.finisher = stage.finisher and new[stage.finisher]
            for producer in stage.producers:
                stage.redirect(producer, new[producer])
        twin.arguments, twin.stages = self.arguments, list(new.values())
        return twin

    def settle(self) -> None:
        """Ends the scheduling: each reduction moves to registers, and its finisher gets loops.

        The memory and the layout that the schedule gave a reduction pass to its finisher.
        """
        for stage in self.reductions:
            if stage.memory != "local" and not stage.finisher:
                stage.finisher = new_stages.copy_for(stage, self.consumers(stage), stage.memory)
            if result := stage.finisher:
                self.follow(result, stage)
                result.memory, stage.memory = stage.memory, "local"
                result.layout, result.padding = stage.layout, stage.padding
                result.swizzle_bytes, result.via = stage.swizzle_bytes, stage.via
                stage.layout, stage.padding, stage.swizzle_bytes, stage.via = (), 0, 0, ""

    def follow(self, stage: Stage, reduction: Stage) -> None:
        """Runs `stage` in the kept loops of `reduction`, as soon as each result is there."""
        plain = dict.fromkeys(("bulk", "matrix"), "unroll")
        kept, mixed = reduction.kept_axes, reduction.mixed_loops
        if lanes := [axis for parts in mixed.values() for axis in parts if axis not in kept]:
            # All threads that were reduced over have the result, and the first of them writes it.
            self.take_on(stage, lanes)
            first = all_of(equal(lane, 0) for lane in lanes)
            stage.writes = [write.with_(mask=all_of([write.mask, first])) for write in stage.writes]
        loops = (loop for loop in reduction.loops if loop.axis in kept or loop.axis in mixed)
        stage.loops = tuple(Loop(axis, plain.get(kind, kind)) for axis, kind in loops)
        stage.depth = reduction.depth
        if stage.depth < MOST:
            stage.depth = len(set(reduction.loops[: stage.depth]) & set(reduction.kept_loops))
        reduction.depth = MOST

    def consumers(self, stage: Stage) -> list[Stage]:
        return [other for other in self.stages if any(r.source is stage for r in other.reads)]

    def add_stage(
        self,
        label: str,
        domain: Sequence[Var],
        computed: Sequence[Value],
        before: Stage | None = None,
        after: Stage | None = None,
    ) -> Stage:
        """A stage with a loop for each axis. It comes last, unless `before` or `after` is given."""
        labels = {stage.label for stage in self.stages}
        numbered = (f"{label}_{k}" if k else label for k in range(len(labels) + 1))
        unique, axes = next(name for name in numbered if name not in labels), tuple(domain)
        stage = Stage(self, unique, axes, axes, tuple(map(Loop, axes)), computed)
        at = len(self.stages) if before is None else self.stages.index(before)
        if after is not None:
            at = self.stages.index(after) + 1 if after.array is None else 0
        self.stages.insert(at, stage)
        return stage

    def add_temporary(self, label: str, axes: Sequence[Var], dtype: DType) -> Stage:
        """A new array in global memory, which one launch can write and a later one read."""
        array = Array.of([extent_of(axis) for axis in axes], dtype)
        temporary = Stage(self, label, (), (), (), array=array, passes_values=True)
        self.arguments.append(temporary)
        return temporary

    def add_mailbox(self, array: Array) -> Stage:
        return Stage(self, "mailbox", (), (), (), array=array, passes_values=True, is_mailbox=True)

    def fuse(self, stages: Sequence[Stage]) -> Stage:
        """Makes one stage of independent ones with one domain, so that common values are shared.

        Reductions among them must keep the same axes. They then combine across threads together.
        """
        *others, fused = sorted(stages, key=self.stages.index)
        for other in others:
            if other.reducers and not fused.reducers:
                fused.keeps, fused.label = other.keeps, other.label
            fused.reducers += other.reducers
            fused.writes = [*fused.writes, *other.writes]
            offset, fused.values = len(fused.values), [*fused.values, *other.values]
            self.stages.remove(other)
            for reader in self.consumers(other):
                self._redirect(reader, other, fused, offset)
        self._sort()
        return fused

    def cache_reads(
        self,
        readers: Sequence[Stage],
        reads: Iterable[Value],
        memory: str = "local",
        domain: Sequence[Var] | None = None,
    ) -> list[Stage]:
        """Makes a stage for each of the values `reads`, and has `readers` read that instead.

        Such a stage ranges over `domain`, or else over just the axes that its value depends on.
        """
        replacements: dict[Value, Value] = {}
        first = min(readers, key=self.stages.index)
        for read in reads:
            used = values.variables([read])
            own = list(dict.fromkeys(a for r in readers for a in r.domain if a in used))
            label = f"{read.source.label if read.source else 'value'}_{memory}"
            cache = self.add_stage(label, own if domain is None else domain, [read], before=first)
            cache.memory, cache.where = memory, first.where
            replacements[read] = cache.read_all()[0]
        for reader in readers:
            reader.replace(replacements)
        return [read.stage for read in replacements.values()]

    def _redirect(self, reader: Stage, old: Stage, new: Stage, offset: int) -> None:
        def change(node: Value) -> Value:
            if node.op != "read" or node.source is not old:
                return node
            at = dict(zip(old.keeps, node.index, strict=True))
            return node.with_(
                source=new, detail=node.detail + offset, index=tuple(at[a] for a in new.keeps)
            )

        reader.rewrite(change)

    def _sort(self) -> None:
        ordered: dict[Stage, None] = {}

        def visit(stage: Stage) -> None:
            if stage not in ordered:
                for producer in stage.producers:
                    visit(producer)
                ordered[stage] = None

        for stage in self.stages:
            visit(stage)
        self.stages = list(ordered)

    def _check_own(self, stages: Iterable[Stage]) -> None:
        for stage in stages:
            if not isinstance(stage, Stage) or stage.schedule is not self:
                remedy = 'pass one such as s.outputs[0] or s["name"]'
                raise ScheduleError(f"{stage!r} is not a stage of this schedule; {remedy}")

    def _chosen(self, reference: Stage, stages: Iterable[Stage] | None) -> list[Stage]:
        stages = self.stages if stages is None else stages
        chosen = list(stages) if isinstance(stages, Iterable) else [stages]
        self._check_own([reference, *chosen])
        skipped = [reference, *(stage.finisher for stage in self.stages)]
        return [stage for stage in self.stages if stage in chosen and stage not in skipped]

    def _take_on_axes(self, stage: Stage, steps: Sequence[Transform]) -> None:
        """Gives `stage` those axes of its consumers that `steps` combine with its own.

        If a consumer merges i and j, a producer that only has i can share that loop only once it
        has j too. It is then computed again for each j.
        """
        result = stage.finisher or stage
        consumers = self.consumers(result)
        foreign = {axis for consumer in consumers for axis in consumer.domain}
        # The steps run twice, since an axis that one of them adds may matter to an earlier one.
        for step in (*steps, *steps):
            sources = self.axes.roots(needs(step))
            missing = sorted(sources - self.axes.roots(stage.domain), key=str)
            mixes = not sources.isdisjoint(stage.keeps) and foreign.issuperset(missing)
            if missing and mixes and any(step in consumer.transforms for consumer in consumers):
                for taker in dict.fromkeys([stage, result]):
                    self.take_on(taker, missing)

    def take_on(self, stage: Stage, new: Sequence[Var]) -> None:
        """Has a stage compute its values again for each point of the axes `new`."""
        if stage.finisher:  # Or it would read the stage at 0 along the new axes.
            stage.finisher.domain += tuple(new)
        stage.domain = tuple(dict.fromkeys([*stage.domain, *new]))
        stage.keeps += tuple(new)
        stage.loops += tuple(map(Loop, new))
        for reader in self.consumers(stage):
            own = tuple(axis if axis in reader.domain else ZERO for axis in new)
            longer = {r: r.with_(index=r.index + own) for r in reader.reads if r.source is stage}
            reader.replace(longer)


def _replay(stage: Stage, steps: Sequence[Transform]) -> list[Var]:
    """The axes that a stage is left with after those of `steps` that apply to it."""
    leaves, kept, seen = list(stage.domain), set(stage.keeps), set(stage.domain)
    if not kept <= seen:  # It is the first half of an rfactor, which has fixed its loops.
        leaves = [axis for axis, _ in stage.loops]
        kept, seen = set(stage.kept_axes), set(stage.axis_values())
    for step in steps:
        alike = len({axis in kept for axis in step.inputs}) == 1
        shifts_by_reduced = step.inputs[0] in kept and not needs(step) <= kept
        has_inputs = needs(step) <= seen and set(step.inputs) <= set(leaves)
        if has_inputs and alike and not shifts_by_reduced:
            at = leaves.index(step.inputs[0])
            leaves[at:at] = step.outputs
            leaves = [axis for axis in leaves if axis not in step.inputs]
            seen.update(step.outputs)
            kept.update(step.outputs if step.inputs[0] in kept else ())
    return leaves
