"""Turns a matmul whose rows each pick their matrix into a loop over the matrices of a tile.

    sum over k of x[m, k] * w[group[m], k, n]    ->    p = sum over k of x[m, k] * w[g, k, n]
                                                       sum over g of where(group[m] == g, p, 0)

Groups never decrease, so g runs only from the group of a tile's first row to that of its last.
"""

from __future__ import annotations

from dataclasses import dataclass

from fuser.dialects.dtypes import I64
from fuser.dialects.index import TRUE, Expr, Var, minimum, unflatten
from fuser.dialects.iterdomain.stages import Loop
from fuser.dialects.kernel.control import extent_of, size_of
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.schedule import Stage
from fuser.passes.iterdomain.values import Value


@dataclass(frozen=True)
class Groups:
    """The product keeps `axis` too, and `chosen` takes from it the group that `of_row` names."""

    axis: Var
    of_row: Value
    chosen: Stage

    def confine(self, rows: tuple[Var, ...], tile: Var, span: int) -> None:
        """Skips the groups that a `tile` of `span` rows does not have."""
        shape = [extent_of(axis) for axis in rows]
        ends = (minimum(tile * span + row, size_of(rows) - 1) for row in (0, span - 1))
        first, last = (self._at(dict(zip(rows, unflatten(e, shape), strict=True))) for e in ends)
        end = values.apply("add", last, values.constant(1, I64))
        self.chosen.values = [values.live(v, first, end, self.axis) for v in self.chosen.values]

    def _at(self, row: dict[Var, Expr]) -> Value:
        return values.rewrite([self.of_row], lambda node: values.substituted(node, row))[0]


def loop_over_groups(product: Stage) -> Groups | None:
    """None, and no change, unless all that data decides in `product` is the group of a row."""
    schedule = product.schedule
    picking = [read for read in product.reads if read.binds]
    binds = {bind for read in picking for bind in read.binds}
    if len(binds) != 1 or product.producers:
        return None
    (bind,) = binds
    of_row, group = bind.args[0], bind.detail
    rows = values.variables([of_row]) & {*product.domain}
    tested = {v for read in picking for v in read.mask.vars if v.hint is None}
    counts = [
        read.stage.array.shape[at]
        for read in picking
        for at, index in enumerate(read.index)
        if index is group and read.stage.array is not None
    ]
    if not rows or not rows <= {*product.keeps} or tested != {group} or len(counts) != len(picking):
        return None
    axis, keeps = schedule.axes.root(counts[0], "group"), product.keeps
    plain = {
        read: values.substituted(read.with_(args=(), mask=TRUE), {group: axis}) for read in picking
    }
    product.replace(plain)
    chosen = schedule.add_stage(f"{product.label}_chosen", (axis, *keeps), (), after=product)
    readers = schedule.consumers(product)
    product.domain, product.keeps = (axis, *product.domain), (axis, *keeps)
    product.loops = tuple(map(Loop, product.domain))
    is_own = values.apply("eq", of_row, values.index(axis))
    chosen.values = [
        values.apply("where", is_own, v, values.constant(0, v.dtype)) for v in product.read_all()
    ]
    chosen.keeps, chosen.reducers, chosen.where = keeps, product.reducers, product.where
    for reader in readers:
        reader.redirect(product, chosen)
    return Groups(axis, of_row, chosen)
