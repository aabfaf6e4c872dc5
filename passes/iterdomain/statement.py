"""Emits one stage: the loops that are its own, its guards, and its scalar body."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

from xdsl.ir import SSAValue

from fuser.dialects.index import (
    TRUE,
    ZERO,
    Expr,
    Var,
    all_of,
    bounded,
    conjuncts,
    const,
    is_size,
    maximum,
    minimum,
    stride_of,
    substitute,
    total,
)
from fuser.dialects.iterdomain.axes import MergeOp
from fuser.dialects.iterdomain.stages import Loop
from fuser.dialects.kernel.control import Launch, extent_of
from fuser.dialects.kernel.memory import AtomicOp, LoadOp, StoreOp
from fuser.dialects.kernel.sync import PostOp, ReceiveOp
from fuser.dialects.reducers import partition
from fuser.dialects.scalar import BindOp, TestOp
from fuser.passes.iterdomain import guards, values
from fuser.passes.iterdomain.functions import scalar_op
from fuser.passes.iterdomain.launch import dimensions
from fuser.passes.iterdomain.nesting import real_loops
from fuser.passes.iterdomain.stage import Stage
from fuser.passes.iterdomain.storage import Storage
from fuser.passes.iterdomain.values import Value, term_of
from fuser.passes.kernel.emitter import Emitter


class Statement:
    """One stage as it is emitted. Indices use the stage's axes, until `named` binds those.

    The guards make two conditions. Where `in_range` fails, the stage does nothing. Where
    `has_source` fails, it stores 0.
    """

    def __init__(
        self,
        stage: Stage,
        emit: Emitter,
        launch: Launch,
        buffers: Mapping[Stage, Sequence[SSAValue]],
        storage: Mapping[Stage, Storage],
        tested: Collection[Var] = (),
    ) -> None:
        """The guards of the axes `tested` are known to hold."""
        self.stage, self.emit, self.buffers, self.storage = stage, emit, buffers, storage
        self.launch, self.axes = launch, stage.axis_values()
        variables = dimensions(launch)
        self.names: dict[Var, Expr] = {a: variables[kind] for kind, a in stage.bindings.items()}
        untested = [axis for axis in stage.guards if axis not in tested]
        tests = {a: self.named(guards.in_range(stage, a, launch)) for a in untested}
        self.has_source = all_of(test for a, test in tests.items() if guards.fills(stage, a))
        if (within := guards.source_test(stage)) is not None:
            self.has_source = self.named(within)
        self.in_range = all_of(test for a, test in tests.items() if not guards.fills(stage, a))
        self.results: dict[Value, SSAValue] = {}

    def emit_loops(self, loops: Sequence[Loop], valid: Expr, owns: Expr) -> None:
        """Runs the stage where its operands are `valid`, and writes where this thread `owns`."""
        stage = self.stage
        private = bool(stage.values) and (stage.memory == "local" or bool(stage.writes))
        tests, loops = self.tests(valid, TRUE if private else owns), _plain(loops, stage)
        self.rescale(loops, tests)
        if stage.via == "tma":
            self._place_box(loops)
        if tile := self._tile(loops):
            inner = [test for test in tests if any(loop.axis in test.vars for loop in tile)]
            outer = [loop for loop in loops if loop not in tile]
            with self.nest(outer, [test for test in tests if test not in inner]):
                self._accumulate_tile(tile, inner)
            return
        with self.nest(loops, tests):
            if stage.reducers:
                self._accumulate()
            elif stage.values:
                results = [self.filled(value) for value in stage.values]
                for value, buffer in zip(results, self.buffers[stage], strict=True):
                    self._store(value, buffer, self.own_index(), stage.via)
            self.compute([arg for write in stage.writes for arg in write.args])
            for write in stage.writes:
                self._write(write, owns if private else TRUE)

    def _place_box(self, loops: Sequence[Loop]) -> None:
        """Loads the indices that say where a TMA copy starts, before the copy's own loops."""
        inner, whole = [*(axis for axis, _ in loops), *self.launch.tids], self.has_source
        self.has_source = all_of(x for x in conjuncts(whole) if x.vars.isdisjoint(inner))
        self.compute([b for x in (*self.stage.reads, *self.stage.writes) for b in x.binds])
        self.has_source = whole

    def tests(self, *more: Expr) -> list[Expr]:
        """The conditions under which the stage runs."""
        return list(conjuncts(all_of([self.in_range, *more])))

    def filled(self, value: Value) -> SSAValue:
        """A value of the stage; for an operand of the tensor cores, 0 where it has no source."""
        if self.has_source is TRUE or self.stage.is_copy or not guards.is_operand(self.stage):
            return self.compute([value])[0]
        wide = value.args[0] if value.op == "cast" else value
        inside = self.emit.add(TestOp(self.has_source)).result
        chosen = self.emit.apply("where", inside, *self.compute([wide]), 0)
        return chosen if wide is value else self.emit.cast(chosen, value.dtype)

    def as_index(self, value: Value, lo: int, hi: int) -> Expr:
        """An integer value as an index expression, clamped to [lo, hi]."""
        if value.op == "constant" or (value.op == "index" and not value.binds):
            e = self._lowered(value.index[0]) if value.index else const(value.detail)
            return minimum(maximum(e, lo), hi)
        clamped = self.emit.apply("min", self.emit.apply("max", *self.compute([value]), lo), hi)
        return self.emit.add(BindOp(clamped, bounded(self.emit.names.fresh("bound"), lo, hi))).var

    def rescale(self, loops: Sequence[Loop], tests: Sequence[Expr]) -> None:
        """Multiplies the sums that ask for it by their factors. `loops` are those of one step."""
        stage, emit = self.stage, self.emit
        for value, buffer in zip(stage.values, self.buffers.get(stage, ()), strict=False):
            if (note := values.notes_on(value).get("rescale")) is None:
                continue
            kept, real = stage.kept_axes, real_loops(stage)
            outside = [axis for axis, _ in real[: len(real) - len(loops)] if axis not in kept]
            if outside != [note.detail] * (note.detail.hi > 0) or set(stage.reducers) != {"sum"}:
                raise stage.error(
                    "is rescaled along this axis, so it must be a sum that shares this reduced "
                    "loop and no other with its factor; inline the factor just inside it",
                    note.detail,
                )
            own = [Loop(axis, "unroll") for axis, _ in loops if axis in kept]
            summed = [axis for axis, _ in loops if axis not in kept]
            with self.nest(own, [test for test in tests if test.vars.isdisjoint(summed)]):
                old = emit.load([buffer], self.own_index())
                new = emit.apply("mul", *old, *self.compute(note.args[1:]))
                emit.store([new], [buffer], self.own_index())
            self.results = {}

    @contextlib.contextmanager
    def nest(self, loops: Sequence[Loop], tests: Sequence[Expr]) -> Iterator[None]:
        """Opens `loops`, with each test just inside the last one that it depends on."""
        with contextlib.ExitStack() as stack:
            for at in range(len(loops) + 1):
                inner = [loop.axis for loop in loops[at:]]
                ready = [test for test in tests if test.vars.isdisjoint(inner)]
                tests = [test for test in tests if test not in ready]
                stack.enter_context(self.emit.when(all_of(ready)))
                if inner:
                    stack.enter_context(self.emit.loop(*loops[at]))
            yield

    def named(self, e: Expr) -> Expr:
        """`e`, with launch variables in place of the axes that are bound to them."""
        return substitute(e, self.names)

    def _lowered(self, e: Expr) -> Expr:
        return self.named(substitute(e, self.axes))

    def own_index(self) -> Expr:
        return self.named(self.storage[self.stage].index(self.axes))

    def compute(self, roots: Sequence[Value]) -> list[SSAValue]:
        results = self.results
        for node in values.postorder(roots):
            if node in results:
                continue
            args = [results[arg] for arg in node.args]
            if node.op == "read":
                results[node] = self._read(node)
            elif node.op == "bind":
                old = node.detail
                self.names[old] = new = bounded(self.emit.names.fresh(old.name), old.lo, old.hi)
                self.emit.add(BindOp(args[0], new))
                results[node] = args[0]
            else:
                op = scalar_op(node, args)
                op.map_exprs(self._lowered)
                results[node] = self.emit.add(op).result
        return [results[root] for root in roots]

    def _read(self, read: Value) -> SSAValue:
        source, mask = read.stage, self._lowered(read.mask)
        buffer = self.buffers[source][read.detail]
        # The reads that give a gather its index are masked too.
        if self.has_source is not TRUE and not self._is_defined_throughout(read):
            mask = all_of([mask, self.has_source])
        if source.array is None:
            index = self.named(self.storage[source].locate(self.stage, read))
            return self.emit.add(LoadOp(buffer, index, mask)).result
        kind = ReceiveOp if source.is_mailbox else LoadOp
        return self.emit.add(kind(buffer, self._address(read), mask)).result

    def _is_defined_throughout(self, read: Value) -> bool:
        """Whether a computation may read this past the end of its axes, with no mask."""
        source = read.stage
        return (
            source.array is None
            and not self.stage.is_copy
            and all(guards.fills(source, axis) for axis in source.guards)
            and all(
                axis in self.axes and self.axes[axis].lo >= 0 and self.axes[axis].hi <= axis.hi
                for axis in self.storage[source].axes
            )
            and guards.reads_own_point(read)
        )

    def _store(self, value: SSAValue, buffer: SSAValue, index: Expr, via: str) -> None:
        """Emits a store. One that TMA will do also gets the element's place in the argument."""
        stage, store = self.stage, self.emit.add(StoreOp(value, buffer, index, via))
        far = [x for x in (*stage.writes, *stage.values) if x.source and x.source.array]
        if via == "tma" and far:
            view = self._view(far[0])[0]
            store.strides, store.shape = tuple(view.values()), tuple(map(extent_of, view))
            store.coordinates = tuple(map(self._lowered, view))

    def _view(self, access: Value) -> tuple[dict[Var, Expr], Expr]:
        """The stride of an access to an argument along each axis, and the rest of its offset.

        Axes that the stage merges count as one where their strides allow, which spares a division.
        """
        assert access.stage.array is not None
        offset, view = access.stage.array.offset(access.index), {}
        for axis in self.stage.domain:
            stride = stride_of(offset, axis)
            view[axis] = stride if stride is not None and is_size(stride) else ZERO
        rest = offset - total(axis * stride for axis, stride in view.items())
        for step in self.stage.transforms:
            merges = isinstance(step, MergeOp) and step.outer in view and step.inner in view
            if merges and view[step.inputs[0]] is view[step.inputs[1]] * extent_of(step.inputs[1]):
                view[step.outputs[0]] = [view.pop(axis) for axis in step.inputs][-1]
        return view, rest

    def _address(self, access: Value) -> Expr:
        view, rest = self._view(access)
        return self._lowered(rest + total(axis * stride for axis, stride in view.items()))

    def _write(self, write: Value, owns: Expr) -> None:
        value, buffer = self.results[write.args[0]], self.buffers[write.stage][0]
        index = self._address(write)
        with self.emit.when(all_of([owns, self._lowered(write.mask)])):
            if write.stage.is_mailbox:
                self.emit.add(PostOp(buffer, index, value))
            elif write.detail:
                self.emit.add(AtomicOp(write.detail, value, buffer, index))
            else:
                self._store(value, buffer, index, "tma" if self.stage.via == "tma" else "")

    def _accumulate(self) -> None:
        stage, emit, index = self.stage, self.emit, self.own_index()
        buffers, count = self.buffers[stage], len(stage.values)
        if stage.running is not None:
            emit.store(emit.load(buffers[:count], index), buffers[count:], index)
        for reducer, places in partition(stage.reducers, range(count)):
            terms = [term_of(stage.values[at]) for at in places]
            term, own = terms[0], [buffers[at] for at in places]
            if reducer.name == "sum" and term.detail == "mul" and term.dtype.kind == "f":
                new = [emit.apply("fma", *self.compute(term.args), *emit.load(own, index))]
            else:
                state = self.compute(terms)
                new = emit.merge_pair([reducer.name], emit.load(own, index), state)
            emit.store(new, own, index)

    def _tile(self, loops: Sequence[Loop]) -> list[Loop]:
        """The innermost unrolled reduced loops, if the reducer gains from many values at once.

        One with several values does: a softmax finds the maximum of them all, and rescales once.
        """
        stage = self.stage
        if stage.writes or len(stage.values) == len(stage.reducers) or not stage.reducers:
            return []
        rolled = [at for at, loop in enumerate(loops) if loop.kind not in ("unroll", "vectorize")]
        inner, kept = loops[rolled[-1] + 1 :] if rolled else loops, stage.kept_axes
        return [loop for loop in inner if loop.axis not in kept]

    def _accumulate_tile(self, tile: Sequence[Loop], tests: Sequence[Expr]) -> None:
        stage, emit, index = self.stage, self.emit, self.own_index()
        buffers = self.buffers[stage]
        for reducer, places in partition(stage.reducers, range(len(buffers))):
            terms = [term_of(stage.values[at]) for at in places]
            own = [buffers[at] for at in places]

            @contextlib.contextmanager
            def elements(terms: list[Value] = terms) -> Iterator[Sequence[SSAValue]]:
                self.results = {}
                with self.nest(tile, tests):
                    yield self.compute(terms)

            emit.store(emit.merge_many([reducer.name], emit.load(own, index), elements), own, index)


def _plain(loops: Sequence[Loop], stage: Stage) -> list[Loop]:
    """Loops for a stage that is laid out for an instruction, but does not run on it.

    Its `mma` and `matrix` axes are unrolled, and the last of them is vectorised.
    """
    last = "unroll" if stage.reducers else "vectorize"
    return [
        Loop(loop.axis, last if loop is loops[-1] else "unroll")
        if loop.kind in ("mma", "matrix")
        else loop
        for loop in loops
    ]
