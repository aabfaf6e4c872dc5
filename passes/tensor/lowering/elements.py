"""One element of a tensor value, at a given index, as a scalar graph."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence

from xdsl.ir import SSAValue

from fuser.dialects.dtypes import BOOL, I64
from fuser.dialects.errors import IRError
from fuser.dialects.index import FALSE, ONE, TRUE, ZERO, Expr, Var, all_of, bounded, less
from fuser.dialects.op import Op
from fuser.dialects.tensor import compute, views
from fuser.dialects.types import array_of, dtype_of
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.axes import Axes
from fuser.passes.iterdomain.stage import Stage
from fuser.passes.iterdomain.values import Value
from fuser.passes.tensor.lowering.integers import ARITHMETIC, COMPARISONS, as_index

Request = tuple[SSAValue, tuple[Expr, ...], Expr]
"""A value, an index, and the condition under which that index is in range and the element used."""
Steps = Generator[Request, Value, Value]
IN_ORDER = "its kernel can only use and store its results element by element; run segment"


class Elements:
    """Builds the scalar graphs of elements, back to the values in `stored`.

    For each of those, `stored` has the stage that holds it, which of that stage's values it is, and
    which of its axes the stage keeps.
    """

    def __init__(self, axes: Axes) -> None:
        self.axes = axes
        self.stored: dict[SSAValue, tuple[Stage, int, Sequence[int]]] = {}
        self.given: dict[SSAValue, tuple[tuple[Expr, ...], Value]] = {}
        """For each result of a sort or a scan, the one index where it is known, and its element."""
        self._known: dict[Request, Value] = {}
        self._binds: dict[Var, Value] = {}
        self._variables: dict[tuple[Value, int, int], Var] = {}

    def at(self, value: SSAValue, index: Sequence[Expr], mask: Expr = TRUE) -> Value:
        """The element of `value` at `index`, which matters only where `mask` holds.

        A stack of generators stands in for recursion, since a program may be very deep.
        """
        first: Request = (value, tuple(index), mask)
        stack = [(first, self._element(*first))]
        answer: Value | None = None
        while stack:
            request, steps = stack[-1]
            try:
                needed = next(steps) if answer is None else steps.send(answer)
            except StopIteration as done:
                answer = self._known[request] = done.value
                stack.pop()
                continue
            answer = self._known.get(needed)
            if answer is None:
                stack.append((needed, self._element(*needed)))
        return self._known[first]

    def binds_of(self, exprs: Iterable[Expr]) -> list[Value]:
        """The data that the index variables in `exprs` stand for."""
        used = {v for e in exprs for v in e.vars} if self._binds else set()
        return [node for variable, node in self._binds.items() if variable in used]

    def locate(
        self, positions: Sequence[Value], shape: Sequence[Expr]
    ) -> tuple[tuple[Expr, ...], Expr]:
        """The index that `positions` give at run time, and the condition that it is in range."""
        index, tests = [], []
        for position, extent in zip(positions, shape, strict=True):
            i = as_index(position)
            if i is None:
                i = self.variable(position, -1, extent.hi)
            index.append(i)
            tests += [less(-1, i), less(i, extent)]
        return tuple(index), all_of(tests)

    def variable(self, data: Value, lo: int, hi: int) -> Var:
        """An index variable that is `data`, clamped to [lo, hi]."""
        if (data, lo, hi) not in self._variables:
            clamped = values.apply("max", data, values.constant(lo, I64))
            clamped = values.apply("min", clamped, values.constant(hi, I64))
            variable = self._variables[data, lo, hi] = bounded(self.axes.names.fresh("g"), lo, hi)
            self._binds[variable] = values.bind(clamped, variable)
        return self._variables[data, lo, hi]

    def _index(self, e: Expr) -> Value:
        return values.constant(e.lo, I64) if e.lo == e.hi else values.index(e, self.binds_of([e]))

    def _test(self, condition: Expr) -> Value:
        if condition is TRUE or condition is FALSE:
            return values.constant(condition is TRUE, BOOL)
        return values.test(condition, self.binds_of([condition]))

    def _element(self, value: SSAValue, index: tuple[Expr, ...], mask: Expr) -> Steps:
        op, dtype = value.owner, dtype_of(value)
        if mask is FALSE:
            return values.constant(0, dtype)
        if value in self.given:
            known_at, element = self.given[value]
            assert isinstance(op, Op)
            op.check(index == known_at, IN_ORDER)
            return element
        if value in self.stored:
            return self._read(value, index, mask)
        if isinstance(op, views.ReshapeOp):  # Where the mask holds, an axis of extent 1 is at 0.
            index = tuple(ZERO if n is ONE else i for i, n in zip(index, op.shape, strict=True))
        match op:
            case compute.ConstantOp():
                return values.constant(op.value, dtype)
            case compute.IotaOp():
                return self._index(index[0])
            case compute.SizeOp():
                return self._index(op.size)
            case compute.CastOp() | compute.TagOp():
                return values.cast((yield op.source, index, mask), dtype)
            case compute.MapOp():
                args = []
                for arg in op.args:
                    args.append((yield arg, index, mask))
                return self._apply(op.op, args)
            case views.ViewOp():
                return (yield op.source, tuple(op.source_index(index)), mask)
            case views.PadOp():
                inner, inside = op.source_index(index)
                element = yield op.source, tuple(inner), all_of([mask, inside])
                return self._select(inside, element, values.constant(op.value, dtype))
            case views.ConcatOp():
                parts = list(zip(op.args, op.source_indices(index), strict=True))
                result = None
                for arg, (inner, inside) in reversed(parts):
                    element = yield arg, tuple(inner), all_of([mask, inside])
                    result = element if result is None else self._select(inside, element, result)
                assert result is not None
                return result
            case compute.GatherOp():
                positions = []
                for arg in op.indices:
                    positions.append((yield arg, index, mask))
                inner, inside = self.locate(positions, array_of(op.source).shape)
                element = yield op.source, inner, all_of([mask, inside])
                return self._select(inside, element, values.constant(0, dtype))
        assert isinstance(op, Op)
        raise IRError(f"{op.name} cannot be in a kernel; expand it before segment", op.where)

    def _read(self, value: SSAValue, index: tuple[Expr, ...], mask: Expr) -> Value:
        stage, part, places = self.stored[value]
        shape = array_of(value).shape
        # Where the mask holds, an index along an axis of extent 1 is 0.
        at = [ZERO if shape[p] is ONE and index[p].hi > index[p].lo else index[p] for p in places]
        unrelated = all(mask.vars.isdisjoint(e.vars) for e in at)
        pairs = zip(at, (shape[p] for p in places), strict=True)
        if unrelated and all(e.lo >= 0 and less(e, extent) is TRUE for e, extent in pairs):
            mask = TRUE
        return values.read(stage, part, at, mask, self.binds_of([*at, mask]))

    def _select(self, condition: Expr, chosen: Value, otherwise: Value) -> Value:
        if condition is TRUE or condition is FALSE:
            return chosen if condition is TRUE else otherwise
        is_zero = otherwise is values.constant(0, otherwise.dtype)
        if is_zero and chosen.op == "read" and all_of([chosen.mask, condition]) is chosen.mask:
            return chosen
        return values.apply("where", self._test(condition), chosen, otherwise)

    def _apply(self, op: str, args: Sequence[Value]) -> Value:
        """Applies a scalar op. On indices it becomes an index expression, whose range is known."""
        exprs = [as_index(arg) for arg in args]
        known = [e for e in exprs if e is not None]
        if op in COMPARISONS and len(known) == 1 and known[0].vars:
            data = args[exprs.index(None)]
            # To clamp data that varies less, once, is cheaper than 64-bit comparisons.
            if not known[0].vars <= values.variables([data]):
                known.insert(
                    exprs.index(None), self.variable(data, known[0].lo - 1, known[0].hi + 1)
                )
        if len(known) == len(args):
            if op in COMPARISONS:
                test = self._test(COMPARISONS[op](*known))
                return values.apply("not", test) if op == "ne" else test
            result = ARITHMETIC[op](*known) if op in ARITHMETIC else None
            if result is not None and as_index(self._index(result)) is not None:
                return self._index(result)
        if op == "where" and args[0].op == "constant":
            return args[1] if args[0].detail else args[2]
        return values.apply(op, *args)
