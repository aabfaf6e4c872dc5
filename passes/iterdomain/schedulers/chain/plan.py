"""Chooses the tile of a chain, and what else it takes of a multiprocessor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fuser.dialects.dtypes import BF16, F16, F32, F64, I8, DType
from fuser.dialects.index import TRUE, Var, estimate
from fuser.dialects.kernel.control import extent_of, size_of
from fuser.dialects.kernel.hopper import CHUNK
from fuser.dialects.kernel.instructions import PRODUCTS, WORD, Product
from fuser.dialects.target import WARPGROUP
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.schedulers import cycles
from fuser.passes.iterdomain.schedulers.accesses import ceil_div
from fuser.passes.iterdomain.schedulers.addresses import alignment, tma_can_address
from fuser.passes.iterdomain.schedulers.chain import masks
from fuser.passes.iterdomain.schedulers.chain.problem import Factors, require
from fuser.passes.iterdomain.schedulers.chain.softmax import softmax_of
from fuser.passes.iterdomain.schedulers.chain.streaming import FEATURES, feature_step
from fuser.passes.iterdomain.schedulers.chain.terms import Terms, product
from fuser.passes.iterdomain.schedulers.knobs import Knobs
from fuser.passes.iterdomain.values import Value

COLUMNS = (256, 192, 176, 160, 144, 128, 112, 96, 80, 64, 48, 32, 16)
MOST_FEATURES = 256
"""The widest second product, and the longest K of a first one that is loaded at once."""
DEPTH = 64
"""A longer K goes in tiles of this."""
TILE_REGISTERS = {1: 208, 2: 208, 3: 128}
"""By the number of warpgroups, the registers that a thread can spare for tiles."""
WARP_REGISTERS = 176
"""The same for `mma.sync`, which needs its operands in registers too."""
RESERVED = 2048
"""Shared memory for mbarriers, and the gaps that alignment leaves."""
MIN_STEPS = 4
"""The fewest steps that are worth a block of their own."""
WIDEST_LAYER = 4
"""A hidden layer is seldom so many times as wide as the layers before and after it together."""
WAVES = 3
"""Uneven tiles are sorted in groups that fill up to so many waves of blocks.

In a smaller group, the short tiles could not make up for the long ones. The operands of a larger
one would not stay in L2."""


@dataclass(frozen=True)
class Plan:
    """How a chain is laid out on the device."""

    instructions: Mapping[DType, Product]
    """By the type of the operands. Those of any other type are multiplied by the threads' `fma`."""
    groups: int
    """The warpgroups or warps of a block. Each has the rows of one instruction."""
    columns: int
    """How many columns are streamed at a time."""
    slots: int = 2
    """The slots of each ring."""
    parts: int = 1
    """How many blocks share out the columns of a row."""
    delay: bool = False
    """Whether the second products run a step late."""
    turns: bool = False
    """Whether the warpgroups take turns at the tensor cores."""
    staged: bool = False
    """Whether biases, masks and statistics go through rings too."""
    stores: bool = False
    """Whether wide outputs leave by TMA."""
    blocks: int = 0
    """If this is not 0, so many blocks stay on the device and take the tiles in waves."""
    uneven: bool = False
    """Whether a mask gives the tiles unequal work. Then those with the most go first."""
    backwards: bool = False
    """Whether those are the last rows."""
    together: int = 1
    """For how many batches at a time they go first."""
    held: int = 1
    """For how many tiles the operands along the rows are in shared memory at once."""

    @property
    def instruction(self) -> Product:
        """An instruction whose accumulators are shared out among the threads as all tiles are."""
        return next(iter(self.instructions.values()), PRODUCTS["mma.f16"])

    @property
    def tile(self) -> tuple[int, int]:
        return self.groups * self.instruction.m, self.columns


def padding(dtype: DType) -> int:
    """The elements after each row of a tile that `fma` reads, which spread it over the banks."""
    return CHUNK // dtype.size


def _padded_area(height: int, width: int, spare: int) -> int:
    """The elements of a padded tile at most. Its array's strides decide which side is padded."""
    return height * width + spare * max(height, width)


def _length(axis: Var, side: int = 1) -> int:
    return ceil_div(estimate(extent_of(axis)), side) * side


def _features(factors: Factors) -> int:
    return _length(factors.axis, feature_step(factors))


class Planner:
    """Chooses the plan of a chain, or raises NoChain if none fits the device.

    `depths` are the K of the first products, and `widths` the columns of the second ones.
    """

    def __init__(self, found: Terms, knobs: Knobs, tf32: bool = False) -> None:
        self.chain = chain = found.chain
        self.knobs, self.target = knobs, chain.schedule.target
        products = [*chain.firsts.values(), *chain.seconds.values()]
        types = list(dict.fromkeys(factors.dtype for factors in products))
        self.size = max(dtype.size for dtype in types)
        narrow = (F16, BF16, I8, *[F32] * (tf32 and not chain.seconds))
        self.by_fma = any(dtype not in narrow for dtype in types)
        require(PRODUCTS["mma.f16"].runs_on(self.target), "the GPU has tensor cores")
        self.instructions = {t: self._instruction(t) for t in types if t in narrow}
        for factors in products:
            require(not extent_of(factors.axis).vars, "the sizes of their heads are static")
        self.depths = [*map(_features, chain.firsts.values())]
        self.widths = [*map(_features, chain.seconds.values())]
        if self.by_fma and not (found.score and chain.seconds):
            require(
                self._outweighs_operands(),
                "they are of a half type, or have far more scores than operands",
            )
        is_narrow = max(self.widths, default=0) <= MOST_FEATURES
        require(is_narrow, f"the second has at most {MOST_FEATURES} columns")
        require(not self.widths or max(self.depths) <= 2 * MOST_FEATURES, "the first has a short K")
        inner = [product(term.inner) for term in found.sums.values()]
        needs = [need for term in inner for need in masks.needed_by(term)]
        scoring: list[Value] = []
        if softmax := softmax_of(found):
            needs += [*softmax.hiding, *softmax.finite]
            scoring = values.postorder([softmax.shown])
        conditions = [*map(masks.condition_of, needs)]
        self.uneven = any({chain.row, chain.column} <= chain.uses(c) for c in conditions)
        shrinks = masks.shows_fewer_later(conditions, chain.row, chain.column)
        self.backwards = self.uneven and not shrinks
        roots = [*inner, *(x for parts in found.others.values() for x in parts)]
        nodes = values.postorder([*roots, *filter(None, [found.score])])
        self.reads = [node for node in nodes if staged_axes(node, chain.row, chain.column)]
        self.has_softmax = softmax is not None
        wide = (
            [softmax.dtype]
            if softmax
            else [x.dtype for x in nodes if chain.column in chain.uses(x)]
        )
        self.score_words = (2 if self.by_fma else 3) if F64 in wide else 1
        """The registers of a score. On tensor cores, a float64 is held beside the product's sum."""
        # Two warpgroups gain by taking turns only where a score needs more work than a scale.
        ops = sum(node.op == "apply" and chain.column in chain.uses(node) for node in scoring)
        self.is_laborious = self.has_softmax and (ops > 1 or bool(self.reads))
        self.batch = estimate(size_of(chain.batch))

    def _outweighs_operands(self) -> bool:
        """Whether there are so many scores that a chain on `fma` beats plain matmuls."""
        rows, columns = _length(self.chain.row), _length(self.chain.column)
        features = sum([*self.depths, *self.widths]) * (WIDEST_LAYER if self.widths else 1)
        return max(self.depths) <= MOST_FEATURES and rows * columns > (rows + columns) * features

    def _instruction(self, dtype: DType) -> Product:
        """The fastest instruction for a type. Beside `fma` it is one that a single warp runs."""
        return next(
            product
            for product in PRODUCTS.values()
            if product.a.dtype is product.b.dtype is dtype
            and product.runs_on(self.target)
            and not (product.queue and self.by_fma)
        )

    def choose(self) -> Plan:
        """Takes the tile that seems fastest, and then each further wish that there is room for."""
        base = Plan(self.instructions, 1, 1, uneven=self.uneven, backwards=self.backwards)
        by_tma = bool(base.instruction.queue)
        counts = (2, 3, 1) if by_tma else (8, 4, 2)
        for slots, staged in itertools.product((2, 1), (by_tma and bool(self.reads), False)):
            plans = [
                replace(base, groups=groups, columns=columns, slots=slots, staged=staged)
                for groups, columns in itertools.product(counts, COLUMNS)
            ]
            if fitting := [plan for plan in plans if self._fits(plan)]:
                break
        require(fitting, "their tiles fit the registers and shared memory together")
        ranked = sorted(map(self._split, fitting), key=self._time)
        plan = ranked[min(self.knobs.runner_up, len(ranked) - 1)]
        many, processors = self._tiles(plan), self.target.multiprocessors
        wishes: list[dict[str, int]] = [{"delay": by_tma and self.has_softmax and plan.slots > 1}]
        takes_turns = plan.groups > 1 if self.is_laborious else self.has_softmax and plan.groups > 2
        wishes += [{"turns": by_tma and takes_turns}]
        if by_tma and plan.parts == 1 and plan.slots > 1:
            wishes += [{"stores": True}] * (_length(self.chain.row) >= plan.instruction.m)
            if many > processors and not self.uneven:
                wishes += [{"blocks": processors}, {"held": 2}]
        for wish in [*wishes, *({"slots": slots} for slots in (3, 4) if by_tma)]:
            if self._fits(wider := replace(plan, **wish)):  # type: ignore[arg-type]
                plan = wider
        return replace(plan, together=ceil_div(WAVES * processors * self.batch, many))

    def _tiles(self, plan: Plan) -> int:
        return self.batch * _length(self.chain.row, plan.tile[0]) // plan.tile[0]

    def _split(self, plan: Plan) -> Plan:
        """With too few tiles to fill the device, blocks share out the streamed axis."""
        steps = _length(self.chain.column, plan.columns) // plan.columns
        parts = min(self.target.multiprocessors // self._tiles(plan), steps // MIN_STEPS)
        return replace(plan, parts=ceil_div(steps, ceil_div(steps, parts))) if parts > 1 else plan

    def _time(self, plan: Plan) -> float:
        rows, columns = plan.tile
        steps = ceil_div(_length(self.chain.column, columns) // columns, plan.parts)
        work = self._tiles(plan) * plan.parts / self.target.multiprocessors
        waves = max(work, 1) if self.uneven else -(-work // 1)
        ends = cycles.START_COLUMNS * (1 + (plan.parts > 1))
        walk = steps * (columns + cycles.STEP_COLUMNS) + ends
        walk += 2 * (rows + columns - math.gcd(rows, columns)) * self.uneven  # Along a mask's edge.
        features = sum([*self.depths, *self.widths])
        warpgroups = plan.groups * plan.instruction.threads / WARPGROUP
        busy = cycles.BUSY[warpgroups]
        if self.has_softmax and features <= cycles.NARROW and warpgroups == 3:
            busy *= cycles.THIRD_GROUP
        if self.has_softmax and self._registers(plan) > cycles.ROOMY:
            busy /= cycles.CROWDING
        return waves * cycles.multiplying(rows * walk * features, self.size) / busy

    def _registers(self, plan: Plan) -> int:
        """The registers of a thread that hold scores, weights and results.

        The weights have half the size of the scores. They need registers of their own only under
        a softmax, where the next scores are computed while the weights are still in use.
        """
        each = plan.instruction.m / plan.instruction.threads
        weights = len(self.widths) / 2 if self.has_softmax and self.widths else 1 / 4
        scores = len(self.depths) * self.score_words
        return int(each * (plan.columns * (scores + weights) + self._result_words()))

    def _result_words(self) -> int:
        """The registers that one row of all second products takes."""
        seconds = self.chain.seconds.values()
        return sum(_features(factors) * (2 if factors.dtype is F64 else 1) for factors in seconds)

    def _fits(self, plan: Plan) -> bool:
        rows, columns = plan.tile
        most = TILE_REGISTERS[plan.groups] if plan.instruction.queue else WARP_REGISTERS
        if self.by_fma:
            most = most // 2 + self._result_words() // 4
        if self._registers(plan) > most:
            return False
        held = ring = 0
        for stage, factors in (self.chain.firsts | self.chain.seconds).items():
            by_fma = factors.dtype not in self.instructions
            size, spare = factors.dtype.size, padding(factors.dtype) * by_fma
            fetched = sources_of(factors.streamed, self.chain.column, factors.axis)
            length = _features(factors) if _features(factors) <= MOST_FEATURES else 2 * DEPTH
            ring += columns * length * sum(read.dtype.size for read in fetched)
            if _features(factors) > MOST_FEATURES:
                ring += size * sum(_padded_area(side, DEPTH, spare) for side in plan.tile) * 2
                continue
            tile = size * _padded_area(columns, _features(factors), spare)
            held, ring = (held + tile, ring) if fetched else (held, ring + tile)
            if stage in self.chain.firsts:
                held += size * _padded_area(rows, _features(factors), spare) * plan.held
            elif by_fma:  # The weights go through shared memory.
                held += size * rows * (columns + spare)
        for read in self.reads if plan.staged else ():
            height = rows if self.chain.row in values.variables([read]) else 1
            ring += max(height * columns * read.dtype.size, RESERVED // 8)
        outputs = [s for s in self.chain.outputs if s in self.chain.widths]
        stored = sum(
            rows * _length(self.chain.widths[s], FEATURES) * s.writes[0].dtype.size for s in outputs
        )
        return held + plan.slots * ring + stored * plan.stores + RESERVED <= self.target.shared


def sources_of(operand: Value, column: Var, feature: Var) -> list[Value]:
    """The reads that a streamed operand is computed from, if their tiles can be fetched ahead."""
    return [
        read
        for read in (values.postorder([operand]) if operand.op != "read" else ())
        if read.op == "read" and {column, feature} <= values.variables([read.with_(mask=TRUE)])
        if any(alignment(read, (axis,)) >= WORD for axis in (column, feature))
    ]


def staged_axes(node: Value, row: Var, column: Var) -> list[Var]:
    """The axes of a read's tile, the contiguous one last, if it is to go through a ring.

    That is so if it reads an argument along the streamed axis, in a way that TMA can load.
    """
    if node.op != "read" or node.dtype.size == 1 or node.binds:
        return []
    used = values.variables([node])
    orders = [[row, column], [column, row]] if row in used else [[column]]
    fitting = (x for x in orders if tma_can_address(node, (x[-1],), [(a,) for a in x[:-1]]))
    return next(fitting, []) if column in used else []
