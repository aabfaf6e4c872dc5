"""Lowers a scan to one pass over its data, however long the axis is.

Within a block it is Sklansky's network: in each step, every element of a run takes in the last
element of the run before it, and the runs double in length. That is done first in each thread's
registers, and then on the threads' totals in shared memory.

Blocks pass their totals on through a *mailbox*, an array in device memory whose reader waits until
the word has been written. Adjacent blocks form *windows*. Each block posts its own total, except
the last of a window, which posts the total of all elements so far. A block therefore needs only
the mail of the earlier blocks of its window, and of the last block of the window before. So only
the windows wait for each other in turn, and the order of combining is the same on every run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from fuser.dialects.dtypes import F32, F64, U32, U64, DType
from fuser.dialects.index import (
    TRUE,
    Expr,
    all_of,
    equal,
    estimate,
    expr,
    less,
    maximum,
    minimum,
    product,
)
from fuser.dialects.kernel.control import extent_of, size_of
from fuser.dialects.tensor.builder import shape_of
from fuser.dialects.tensor.ordered import Algebra, AssociativeScanOp, OrderedOp
from fuser.dialects.types import Array, array_of
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.schedule import Stage
from fuser.passes.iterdomain.schedulers.accesses import ceil_div, power_of_two
from fuser.passes.iterdomain.values import Value, apply, cast, constant
from fuser.passes.tensor.lowering.networks import (
    Network,
    Spread,
    columns,
    most_held,
    powers,
)

MOST_THREADS = 512
SECTOR = 32
"""The bytes that device memory moves at once. A thread stores at least that many."""
RADIX = 4
"""How many runs of threads one step joins. Each step costs a barrier."""
CHEAP = 8
"""Operands that take no more ops than this are cheaper to compute again than to hold."""
WIDTH = 4
"""Where the axis is not the last, a thread has up to this many adjacent rows, as one vector."""
UNALIGNED = 4
"""The blocks of long rows are so many times shorter if those rows are not aligned."""
WINDOWS = 4
"""About how many windows of one row should be running at once."""
MAIL = 1
"""About the most words that a thread should wait for, one after the other."""
NARROW_RESIDENT = 3
"""How many blocks fit in a multiprocessor's registers if they hold narrow floats as they are."""
RESIDENT = 4
"""About how many blocks a multiprocessor holds."""


def longest_scan(op: OrderedOp) -> int:
    """The most elements of the axis that one block of threads can scan."""
    most, length = most_held(op) * MOST_THREADS // columns(op), shape_of(op.args[0])[op.axis]
    # In a row that is not aligned, each vector takes two loads. If a thread held many elements, the
    # loads of a warp would also lie far apart, and the L1 cache could not keep up.
    has_rows = array_of(op.args[0]).size is not length and columns(op) == 1
    is_unaligned = has_rows and length.divisor % WIDTH != 0
    return most // UNALIGNED if is_unaligned and estimate(length) > most else most


class Scan(Network[AssociativeScanOp]):
    @property
    def is_chained(self) -> bool:
        """Whether blocks go on from the totals of others."""
        return self.op.into is None and shape_of(self.op.args[0])[self.op.axis].hi > self.op.block

    def spread(self, widest: int) -> Spread:
        op, most = self.op, most_held(self.op)
        beside = product(shape_of(op.args[0])[op.axis + 1 :])
        width = math.gcd(beside.divisor, WIDTH, most // 2) if columns(op) > 1 else 1
        is_long = width > 1 or (self.is_chained and columns(op) > 1)
        wanted = most if is_long else max(SECTOR // widest, SECTOR // 4)
        fewest = op.block * columns(op) // MOST_THREADS
        held = min(max(min(wanted, most), fewest) // width, op.block)
        return Spread(held, min(columns(op) // width * op.block // held, MOST_THREADS), width)

    def places(self, position: Expr) -> tuple[Expr, Expr]:
        op = self.op
        if op.into is None:
            return position, TRUE
        inside = less(position, shape_of(op.args[0])[op.axis])
        place = self.elements.at(op.args[-1], self.index(position), inside)
        place = apply("where", values.test(inside), place, constant(-1, place.dtype))
        (index,), is_kept = self.elements.locate([place], [op.into])
        return index, is_kept

    def loaded(self, parts: Sequence[Value]) -> Sequence[Value]:
        """A block that waits for others holds narrow floats as they are, and widens them twice."""
        nodes = values.postorder(parts)
        reads = [node for node in nodes if node.op == "read"]
        is_smaller = sum(x.dtype.size for x in reads) < sum(x.dtype.size for x in parts)
        is_plain = len(nodes) <= CHEAP and all(
            x.dtype.is_narrow_float and not x.binds for x in reads
        )
        holds_reads = self.is_chained and is_smaller and is_plain and not self.is_across
        self._parts, self._reads = parts, reads if holds_reads else []
        self.schedule.set_resident(NARROW_RESIDENT * bool(self._reads))
        return self._reads or parts

    def compute(self, stage: Stage) -> Sequence[Value]:
        thread, loaded = self.thread, stage
        stage = self._in_thread(loaded)
        if self.threads == 1 and not self.is_chained:
            return stage.read_all()
        totals = self._across_threads(self.read(stage, thread, expr(self.held - 1)), self.threads)
        before, has_any = self.read(totals, maximum(thread - 1, 0)), less(0, thread)
        if self.is_chained:
            earlier = self._earlier_blocks(self.read(totals, expr(self.threads - 1)))
            joined = self._combine(earlier, before, less(0, self.number))
            before = _chosen(has_any, joined, earlier)
            has_any = less(0, thread + self.number)
        held = self.stage("earlier", before, whole=False)
        stage = self._in_thread(loaded) if self._reads else stage
        return self._combine(held.read_all(), stage.read_all(), has_any)

    def _in_thread(self, stage: Stage) -> Stage:
        """A scan of the elements that each thread holds."""
        if self._reads:
            given = dict(zip(self._reads, stage.read_all(), strict=True))
            stage = self.stage("widened", values.rewrite(self._parts, lambda node: node, given))
        for distance in powers(1, self.held):
            stage = self.stage(
                "running", self._step(stage, distance, 2, self.register, self.thread)
            )
        return stage

    def _step(
        self, stage: Stage, distance: int, radix: int, axis: Expr, *outer: Expr
    ) -> list[Value]:
        """Joins each `radix` scanned runs of `distance` places along `axis` into one.

        Every place takes in the last place of each earlier run of those.
        """
        first, own = axis // (radix * distance) * radix, axis // distance % radix
        parts = stage.read_all()
        for run in reversed(range(radix - 1)):
            last = self.read(stage, *outer, (first + run + 1) * distance - 1)
            parts = self._combine(last, parts, less(run, own))
        return parts

    def _across_threads(self, parts: Sequence[Value], count: int) -> Stage:
        """A scan of one value of each of the first `count` threads, in shared memory."""
        totals, distance = self.stage("totals", parts, whole=False, memory="shared"), 1
        while distance < count:
            radix = min(RADIX if self.width == 1 else 2, count // distance)
            parts = self._step(totals, distance, radix, self.thread)
            totals = self.stage("totals", parts, whole=False, memory="shared")
            distance *= radix
        return totals

    def _earlier_blocks(self, own: Sequence[Value]) -> list[Value]:
        """The total of all blocks before this one, whose own total is `own`."""
        number, words = self.number, len(_as_words(own))
        chains = ceil_div(estimate(size_of(self.rows)), self.together)
        running = self.schedule.target.multiprocessors * RESIDENT
        window = min(
            power_of_two(ceil_div(running, WINDOWS * chains)),
            self.threads,
            power_of_two(ceil_div(MAIL * self.threads, words * self.width)),
            power_of_two(number.hi + 1),
        )
        shape = [extent_of(axis) for axis in (number, *self.rows)]
        mailbox = self.schedule.add_mailbox(Array.of([shape[0], words, *shape[1:]], U32))
        is_last = equal(number % window, window - 1)
        first = maximum(number // window * window - 1, 0)

        def post(total: Sequence[Value], when: Expr) -> None:
            when = all_of([when, equal(self.thread, 0)])
            self.stage("posted", (), whole=False).writes = [
                values.write(word, mailbox, (number, expr(at), *self.rows), when)
                for at, word in enumerate(_as_words(total))
            ]

        if window > 1:
            post(own, less(number % window, window - 1))
        mail = self._receive(mailbox, first, window, words)
        sender = minimum(self.thread, window - 1)
        parts = _from_words(
            [self.read(mail, sender, expr(at))[0] for at in range(words)], [x.dtype for x in own]
        )
        if window > 1:
            parts = self.read(self._across_threads(parts, window), maximum(number - first - 1, 0))
        post(self._combine(parts, own, less(0, number)), is_last)
        return parts

    def _receive(self, mailbox: Stage, first: Expr, senders: int, words: int) -> Stage:
        """The mail of the blocks from `first` on. Each thread waits for other words of it."""
        sender, word = (
            self.schedule.axes.root(expr(n), stem)
            for n, stem in ((senders, "sender"), (words, "word"))
        )
        at, is_earlier = (first + sender, word, *self.rows), less(first + sender, self.number)
        loops, block, row = self.tiled(
            "mail", [values.read(mailbox, 0, at, is_earlier)], sender, word
        )
        sides = [self.threads, self.together // self.width]
        turn, y, x = loops.cut(
            loops.join(sender, word, row), *(sides if self.is_across else sides[::-1])
        )
        loops.arrange((block, "BIDx"), (turn, "unroll"), (y, "TIDy"), (x, "TIDx"))
        return loops.stage.set_memory("shared")

    def _combine(self, earlier: Sequence[Value], own: Sequence[Value], where: Expr) -> list[Value]:
        """`own` combined with `earlier` where the condition holds, and else `own` alone."""
        return _chosen(where, self.op.combine(Algebra(apply, cast, constant), earlier, own), own)


def _chosen(condition: Expr, these: Sequence[Value], otherwise: Sequence[Value]) -> list[Value]:
    pairs = zip(these, otherwise, strict=True)
    return [apply("where", values.test(condition), *pair) for pair in pairs]


def _as_words(parts: Sequence[Value]) -> list[Value]:
    """The bits of some values, as ui32."""
    words = []
    for x in parts:
        if x.dtype.kind == "f":
            x = apply("to_bits", x if x.dtype is F64 else cast(x, F32))
        words.append(cast(x, U32))
        if x.dtype.size > U32.size:
            words.append(cast(apply("shr", cast(x, U64), constant(32, U64)), U32))
    return words


def _from_words(words: Sequence[Value], dtypes: Sequence[DType]) -> list[Value]:
    parts, rest = [], iter(words)
    for dtype in dtypes:
        x = next(rest)
        if dtype.size > U32.size:
            x = apply("or", cast(x, U64), apply("shl", cast(next(rest), U64), constant(32, U64)))
        parts.append(cast(apply("from_bits", x) if dtype.kind == "f" else x, dtype))
    return parts
