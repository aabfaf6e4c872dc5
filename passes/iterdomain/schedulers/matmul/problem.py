"""Reads a fusion as matmuls and an epilogue: which axes are M, N and K, and how arrays lie."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from fuser.dialects.dtypes import F32, I8, DType
from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import ONE, TRUE, ZERO, Expr, Var, divides, estimate, stride_of
from fuser.dialects.iterdomain.stages import Loop
from fuser.dialects.kernel.control import extent_of, size_of
from fuser.dialects.kernel.hopper import CHUNK, MAX_BOX_RANK
from fuser.dialects.kernel.instructions import PRODUCTS, Product
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.alignment import refine_axes, unify_axes
from fuser.passes.iterdomain.schedule import Schedule, Stage
from fuser.passes.iterdomain.schedulers.matmul.groups import loop_over_groups
from fuser.passes.iterdomain.values import Value

PROMOTION = 128
"""The most of K that fp8 tensor cores sum, before their sums move into float32."""
Run = tuple[Var, ...]
"""Axes that are walked as one, outermost first. A view may have cut M, N or K into several."""


def accepts(schedule: Schedule) -> bool:
    """Whether the fusion is matmuls of one shape and, element by element, what follows them."""
    products = [stage for stage in schedule.stages if stage.matmul]
    return (
        bool(products)
        and products == schedule.reductions
        and not any(stage.producers for stage in products)
        and all(_long(stage.keeps) == _long(products[0].keeps) for stage in schedule.stages)
        and all(
            i is axis or extent_of(axis) is ONE
            for stage in schedule.stages
            for read in stage.reads
            if read.stage.array is None
            for i, axis in zip(read.index, read.stage.keeps, strict=True)
        )
    )


class Problem:
    """`products` each have their own K, and may hold several matmuls. `epilogue` is the rest.

    In each matmul one operand runs along `rows`, and the other along `columns`. Those are the
    first output's contiguous axes, if it has any. All other kept axes are the `batch`.
    """

    def __init__(self, schedule: Schedule, family: str | None = None, tf32: bool = False) -> None:
        terms = (v for stage in schedule.stages if stage.matmul for v in stage.values)
        is_scaled = any(_unscaled(arg)[1] for term in terms for arg in term.args)
        if is_scaled or not accepts(schedule):  # A manual schedule gets its axes uncut.
            for argument in schedule.arguments:
                argument.domain = argument.keeps = argument.loops = ()
            refine_axes(schedule)
            unify_axes(schedule, by_extent=True)
        if not accepts(schedule):
            raise ScheduleError(
                "MatmulSchedule is for matmuls of one shape, of arguments, with an elementwise "
                f"epilogue; this function has the stages {[s.label for s in schedule.stages]}"
            )
        self.schedule = schedule
        schedule.author = "automatic"  # No split is promised to be even.
        _keep_same_axes(schedule)
        self.products = _fuse_alike(schedule)
        self.epilogue = [stage for stage in schedule.stages if not stage.matmul]
        keeps = self.products[0].keeps
        self.groups = loop_over_groups(self.products[0]) if len(self.products) == 1 else None
        left, right = self.products[0].values[0].args
        self.columns = self._longest_run(right, left, keeps)
        self.rows = self._longest_run(left, right, [a for a in keeps if a not in self.columns])
        self.instruction: Product | None = None
        writes = [write for stage in self.epilogue for write in stage.writes]
        if writes and stride_along(writes[0], self.rows[-1:]) is ONE and size(self.rows) > 1:
            self.transpose()
        self.batch = tuple(a for a in keeps if a not in (*self.rows, *self.columns))
        self.instruction = self.find_instruction(family, tf32)
        self.promotes = self.instruction is not None and _is_fp8(self.instruction.a.dtype)
        """Whether each tile of K is summed by itself, and then added to the rest in float32."""

    @property
    def may_split(self) -> bool:
        """Whether blocks can share the K of a tile."""
        return len(self.products) == 1 and not self.groups and not (self.promotes and self.scales)

    def transpose(self) -> None:
        self.rows, self.columns = self.columns, self.rows
        if self.instruction is not None:  # Its operands may differ in type.
            self.instruction = self.find_instruction(
                self.instruction.name.partition(".")[0], tf32=True
            )

    def _longest_run(self, own: Value, other: Value, free: Sequence[Var]) -> Run:
        """The most of `free` that only `own` depends on, and steps through evenly."""
        alone = values.variables([own]) - values.variables([other])
        axes, operand = [axis for axis in free if axis in alone], _uncast(own)
        axes.sort(key=lambda axis: -estimate(_or_zero(stride_along(operand, (axis,)))))
        spans = itertools.combinations(range(len(axes) + 1), 2)
        runs = [tuple(axes[start:end]) for start, end in spans]
        even = [run for run in runs if len(run) == 1 or stride_along(operand, run) is not None]
        return max(even, key=size, default=(free[-1],))

    def side(self, operand: Value) -> Run:
        """`rows` or `columns`, if the operand runs along just that; else no axes."""
        used = values.variables([operand])
        sides = [run for run in (self.rows, self.columns) if not used.isdisjoint(run)]
        return sides[0] if len(sides) == 1 else ()

    def find_instruction(self, family: str | None, tf32: bool) -> Product | None:
        """The fastest tile instruction, of a `family` if that is given, that does all products."""
        types = set()
        for stage in self.products:
            for value in stage.values:
                pair = sorted(map(_uncast, value.args), key=lambda x: self.side(x) != self.rows)
                if [self.side(x) for x in pair] != [self.rows, self.columns] or not all(
                    x.op == "read" and not x.binds and values.variables([x]) >= {*depth(stage)}
                    for x in pair
                ):
                    return None
                types.add(tuple(x.dtype for x in pair))
        sums = {dtype for stage in self.products for dtype in stage.dtypes}
        for product in PRODUCTS.values():
            fits = types == {(product.a.dtype, product.b.dtype)} and sums == {product.d}
            if (
                fits
                and product.runs_on(self.schedule.target)
                and family in (None, product.name.partition(".")[0])
                and (self._allows_fp8(product) if _is_fp8(product.a.dtype) else not self.scales)
                and (tf32 or product.a.dtype is not F32)
            ):
                return product
        return None

    @property
    def scales(self) -> list[Value]:
        """What the operands' elements are multiplied by."""
        terms = (value for stage in self.products for value in stage.values)
        return [scale for term in terms for arg in term.args for scale in _unscaled(arg)[1]]

    def _allows_fp8(self, product: Product) -> bool:
        """Its sums are coarse, so results must be too. A tile of K must have just one scale."""
        results = [write.dtype for stage in self.epilogue for write in stage.writes]
        blocks = [depth(stage) for stage in self.products] if self.scales else []
        return (
            bool(product.queue)
            and all(dtype.size <= 2 for dtype in results)
            and len({extent_of(run[-1]) for run in blocks}) <= 1
            and all(len(run) <= 2 and _is_block(extent_of(run[-1]), product) for run in blocks)
            and values.variables(self.scales).isdisjoint(run[-1] for run in blocks)
        )

    def major(self, operand: Value, stage: Stage) -> Run:
        """The operand's side, if its elements are adjacent along that; else its K.

        Tensor cores can transpose only elements of two bytes.
        """
        side = self.side(operand)
        along_side = operand.dtype.size == 2 and stride_along(operand, side[-1:]) is ONE
        return side if along_side else depth(stage)

    def is_boxed(self, operand: Value, stage: Stage) -> bool:
        """Whether TMA can load tiles of this operand."""
        inner = self.major(operand, stage)
        return tma_can_address(operand, inner, {self.side(operand), depth(stage)} - {inner})


def operands(stage: Stage) -> list[Value]:
    """What a product multiplies, before it is widened."""
    return list(dict.fromkeys(_uncast(arg) for v in stage.values for arg in values.term_of(v).args))


def depth(stage: Stage) -> Run:
    """A product's K."""
    return tuple(axis for axis in stage.domain if axis not in stage.keeps)


def size(run: Run) -> int:
    return estimate(size_of(run))


def stride_along(access: Value, run: Run) -> Expr | None:
    """The step of a read or write of an argument from each point of `run` to the next, if even."""
    if access.source is None or access.source.array is None:
        return None
    offset = access.source.array.offset(access.index)
    steps = [stride_of(offset, axis) for axis in run]
    last = steps[-1]
    if last is None or any(v.hint is None for v in last.vars):
        return None
    return last if all(s is last * size_of(run[at + 1 :]) for at, s in enumerate(steps)) else None


def alignment(access: Value, inner: Run) -> int:
    """The bytes, up to 16, that divide the address of each row along `inner`; 0 without rows."""
    array = access.stage.array
    if array is None or stride_along(access, inner) is not ONE:
        return 0
    start = array.offset(access.index) - sum(
        a * size_of(inner[at + 1 :]) for at, a in enumerate(inner)
    )
    return next(
        n for n in (16, 8, 4, 2, 1) if n <= array.align and divides(n, start * array.dtype.size)
    )


def tma_can_address(access: Value, inner: Run, others: Sequence[Run] | set[Run]) -> bool:
    """Whether a tensor map describes the access, with boxes that span `inner` and `others`."""
    axes = [v for v in values.variables([access.with_(args=())]) if v.hint is None and v.hi]
    steps = [stride_along(access, run) for run in (*others, *((axis,) for axis in axes))]
    return (
        access.mask is TRUE
        and not access.binds
        and not (access.op == "write" and access.detail)
        and alignment(access, inner) == CHUNK
        and len(axes) <= MAX_BOX_RANK
        and all(step is not None and step.lo > 0 for step in steps)
        and all(size_of(run) is not ONE for run in (inner, *others))
    )


def _long(axes: Run) -> set[Var]:
    return {axis for axis in axes if extent_of(axis) is not ONE}


def _keep_same_axes(schedule: Schedule) -> None:
    """Gives every stage the kept axes of the first product, also those of extent 1."""
    keeps = schedule.reductions[0].keeps
    for stage in schedule.stages:
        stage.substitute({axis: ZERO for axis in stage.keeps if axis not in keeps})
        stage.domain, stage.keeps, stage.finisher = (*keeps, *depth(stage)), keeps, None
        stage.loops = tuple(map(Loop, stage.domain))
        stage.replace({r: r.with_(index=keeps) for r in stage.reads if r.stage.array is None})


def _or_zero(e: Expr | None) -> Expr:
    return ZERO if e is None else e


def _is_fp8(dtype: DType) -> bool:
    return dtype.is_narrow_float and dtype.size == 1


def _is_block(extent: Expr, product: Product) -> bool:
    return not extent.vars and extent.hi <= PROMOTION and extent.hi % product.k == 0


def _unscaled(value: Value) -> tuple[Value, list[Value]]:
    """The fp8 elements in a product of such and of scales, and those scales."""
    for x, scale in itertools.permutations(value.args if value.detail == "mul" else (), 2):
        inner, scales = _unscaled(x)
        if inner.op == "cast" and _is_fp8(inner.args[0].dtype):
            return inner, [*scales, scale]
    return value, []


def _uncast(value: Value) -> Value:
    value = _unscaled(value)[0]
    widens = value.op == "cast" and (
        value.args[0].dtype.is_narrow_float or value.args[0].dtype is I8
    )
    return value.args[0] if widens else value


def _fuse_alike(schedule: Schedule) -> list[Stage]:
    """Makes one stage of matmuls whose K is alike, so that an operand they share is loaded once."""
    groups: dict[tuple[Expr, ...], list[Stage]] = {}
    for stage in schedule.reductions:
        groups.setdefault(tuple(map(extent_of, depth(stage))), []).append(stage)
    for first, *others in groups.values():
        for other in others:
            other.substitute(dict(zip(depth(other), depth(first), strict=True)))
            other.domain, other.loops = first.domain, tuple(map(Loop, first.domain))
    return [schedule.fuse(group) for group in groups.values()]
