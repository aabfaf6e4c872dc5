"""Arranges the loops of the stages of one launch in a tree.

An axis on a launch dimension is no loop, and nor is one of extent 1 unless it is unswitched. Level
by level, a stage joins the loop of its consumers under three conditions. Its inline depth asks for
that. Each consumer reads only what the same iteration computes. And the loop then holds no use of a
result that is complete only after the loop, such as a sum along it. A stage that cannot join stays
outside, with a buffer for all iterations.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fuser.dialects.index import ONE, Var
from fuser.dialects.iterdomain.stages import MOST, PARALLEL_KINDS, Loop
from fuser.passes.iterdomain.stage import Stage
from fuser.passes.iterdomain.storage import coordinates

_SHAREABLE = ("serial", "unroll", "unswitch")


@dataclass
class Nest:
    """A `loop` that `stages` share, around `children`. Without one, a stage in loops of its own."""

    stages: list[Stage]
    loop: Loop | None = None
    children: Sequence[Nest] = ()


def real_loops(stage: Stage) -> list[Loop]:
    return [
        loop
        for loop in stage.loops
        if loop.kind not in PARALLEL_KINDS and (loop.extent is not ONE or loop.kind == "unswitch")
    ]


def consumers_of(stages: Sequence[Stage]) -> dict[Stage, list[Stage]]:
    found: dict[Stage, list[Stage]] = {stage: [] for stage in stages}
    for stage in stages:
        for producer in stage.producers:
            found[producer].append(stage)
    return found


def overwriters_of(stages: Sequence[Stage]) -> dict[Stage, list[Stage]]:
    """For each stage, the others that write an argument that it reads."""
    writers: dict[Stage, list[Stage]] = {}
    for stage in stages:
        for write in (write for write in stage.writes if not write.stage.passes_values):
            writers.setdefault(write.stage, []).append(stage)
    return {
        stage: [w for read in stage.reads for w in writers.get(read.stage, ()) if w is not stage]
        for stage in stages
    }


def reads_in_step(producer: Stage, readers: Iterable[Stage], axis: Var) -> bool:
    """Whether every read of `producer` is at the reader's own value of `axis`."""
    return axis in producer.kept_axes and all(
        coordinates(reader, read)[axis] is reader.axis_values()[axis]
        for reader in readers
        for read in reader.reads
        if read.source is producer
    )


class Nesting:
    """`nests` is the top of the tree, and `shared` the loops that each stage is inlined in."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.consumers = consumers_of(stages)
        overwriters = overwriters_of(stages)
        self.later = {stage: self.consumers[stage] + overwriters[stage] for stage in stages}
        self.loops = {stage: real_loops(stage) for stage in stages}
        self.shared: dict[Stage, list[Var]] = {stage: [] for stage in stages}
        self.nests = self._arrange(list(stages), 0)

    def depth(self, stage: Stage) -> int:
        """How many of a stage's axes, loops or not, lie outside its buffer's first loop."""
        private = self.loops[stage][len(self.shared[stage]) :]
        most = stage.loops.index(private[0]) if private else len(stage.loops)
        return min(stage.depth, most) if self.consumers[stage] and stage.memory != "global" else 0

    def _arrange(self, stages: list[Stage], level: int) -> list[Nest]:
        groups = {stage: [stage] for stage in stages}
        for stage in reversed(stages):
            if self._may_share(stage, level):
                parts = {id(groups[c]): groups[c] for c in self.consumers[stage]}
                union = [stage, *(member for part in parts.values() for member in part)]
                joins_one = len(parts) == 1 and self.later[stage] == self.consumers[stage]
                if joins_one or self._is_one_loop(union, groups, level):
                    self.shared[stage].append(self.loops[stage][level].axis)
                    groups.update(dict.fromkeys(union, union))
        return [self._nest(group, level) for group in self._in_order(stages, groups)]

    def _may_share(self, stage: Stage, level: int) -> bool:
        loops, consumers = self.loops[stage], self.consumers[stage]
        if not consumers or stage.memory == "global":
            return False
        if not len(self.shared[stage]) == level < len(loops):
            return False
        axis = loops[level].axis
        if stage.loops.index(loops[level]) >= stage.depth:
            return False
        for other in (stage, *consumers):
            theirs = self.loops[other][level : level + 1]
            if not theirs or theirs[0].axis is not axis or theirs[0].kind not in _SHAREABLE:
                return False
            if theirs[0].kind == "unroll" and stage.depth == MOST:
                return False
        return reads_in_step(stage, consumers, axis)

    def _is_one_loop(
        self, union: list[Stage], groups: dict[Stage, list[Stage]], level: int
    ) -> bool:
        """Whether `union` can share a loop: no member waits, even indirectly, for its end.

        Its first member is the stage that asks to join the others.
        """
        members = set(union)
        for member in union[1:]:
            if len(self.shared[member]) <= level and not members.isdisjoint(self.consumers[member]):
                return False
        pending = [s for m in union for s in self.later[m] if s in groups and s not in members]
        seen: set[Stage] = set()
        while pending:
            outsider = pending.pop()
            if outsider in members:
                return False
            if outsider not in seen:
                seen.add(outsider)
                pending += [s for s in (*groups[outsider], *self.later[outsider]) if s in groups]
        return True

    def _in_order(self, stages: list[Stage], groups: dict[Stage, list[Stage]]) -> list[list[Stage]]:
        """The groups, each after those that it depends on, and otherwise in the order given."""
        earlier: dict[int, list[Stage]] = {id(group): [] for group in groups.values()}
        for stage in stages:
            for other in self.later[stage]:
                if other in groups and groups[other] is not groups[stage]:
                    earlier[id(groups[other])].append(stage)
        place = {stage: at for at, stage in enumerate(stages)}
        done: dict[int, list[Stage]] = {}
        entered: set[int] = set()

        def visit(group: list[Stage]) -> None:
            if id(group) not in entered:
                entered.add(id(group))
                for stage in earlier[id(group)]:
                    visit(groups[stage])
                done[id(group)] = sorted(group, key=place.__getitem__)

        for stage in stages:  # A loop stands where its last member does.
            if stage is max(groups[stage], key=place.__getitem__):
                visit(groups[stage])
        return list(done.values())

    def _nest(self, group: list[Stage], level: int) -> Nest:
        if len(group) == 1:
            return Nest(group)
        loops = [self.loops[stage][level] for stage in group]
        loop = max(loops, key=lambda loop: _SHAREABLE.index(loop.kind))
        return Nest(group, loop, self._arrange(group, level + 1))


def inline_depths(stages: Sequence[Stage]) -> dict[Stage, int]:
    """The legal depth of each stage. Inside it, a stage takes on the bindings of its consumers."""
    consumers = consumers_of(stages)
    for stage in reversed(stages):
        if consumers[stage] and stage.memory != "global":
            _adopt_bindings(stage, consumers[stage])
    nesting = Nesting(stages)
    return {stage: nesting.depth(stage) for stage in stages}


def _adopt_bindings(stage: Stage, consumers: Sequence[Stage]) -> None:
    for at, (axis, kind) in enumerate(stage.loops[: stage.depth]):
        theirs = {dict(consumer.loops).get(axis) for consumer in consumers}
        if None in theirs and axis.extent is not ONE and kind not in PARALLEL_KINDS:
            return
        wanted = theirs.pop() if len(theirs) == 1 else None
        free = kind == "serial" and wanted not in dict(stage.loops).values()
        if wanted in PARALLEL_KINDS and free and reads_in_step(stage, consumers, axis):
            assert wanted is not None
            stage.parallelize(at, wanted)
