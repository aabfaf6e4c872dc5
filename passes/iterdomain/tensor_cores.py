"""The splits that a tile instruction needs, and which instruction a stage runs on.

The four lanes that share a row of an accumulator are TIDx, and the rest of a warp or warpgroup is
TIDy. So a row is reduced over TIDx, and TIDz is left for the warps or warpgroups of a block.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from fuser.dialects.dtypes import F16, F32
from fuser.dialects.index import Const, Var
from fuser.dialects.kernel.hopper import LINE, SWIZZLES
from fuser.dialects.kernel.instructions import PRODUCTS, Product, product_for
from fuser.passes.iterdomain.loops import Bound, Tiles
from fuser.passes.iterdomain.values import Value, term_of

if TYPE_CHECKING:
    from fuser.passes.iterdomain.stage import Stage

ROW_LANES, PAIR, ROWS_OF_LANES = 4, 2, 8
"""4 lanes share a row of an accumulator, with 2 adjacent columns each. A warp has 8 such rows."""
WARP_ROWS = 16
"""The rows of an accumulator that one warp holds. Each lane has two of them, 8 apart."""


def multiplies(stage: Stage) -> bool:
    """Whether the stage runs on the tensor cores."""
    is_product = stage.matmul or bool(stage.instruction)
    return is_product and any(kind == "mma" for _, kind in stage.loops)


def factors(term: Value) -> list[Value]:
    """The two reads that `term` multiplies, before they are widened; none if it does not."""
    found = [arg.args[0] if arg.op == "cast" else arg for arg in term.args]
    return found if term.detail == "mul" and all(x.op == "read" for x in found) else []


def instruction_of(stage: Stage, name: str | None = None) -> Product:
    """The instruction `name`, the one that the stage names, or the target's for its operands."""
    target, name = stage.schedule.target, name or stage.instruction
    operands = [factors(term_of(value)) for value in stage.values]
    if set(stage.reducers) != {"sum"} or not all(operands):
        raise stage.error(
            "tensor cores only sum products of two values that are read; to compute an operand, "
            "give it a stage of its own with fuser.tag"
        )
    a, b = (x.dtype for x in operands[0])
    product = _named(stage, name) if name else product_for(target, a, b)
    if product is None or {product.a.dtype, product.b.dtype} != {a, b}:
        raise stage.error(f"{name or target.arch} does not multiply {a} by {b}; cast the operands")
    if a is F32 and not name:
        raise stage.error(f"would lose bits as TF32; to allow that, name {product.name!r}")
    if set(stage.dtypes) != {product.d}:
        raise stage.error(f"{product.name} sums in {product.d}; cast the operands to that")
    return product


def _named(stage: Stage, name: str) -> Product:
    target = stage.schedule.target
    usable = [product.name for product in PRODUCTS.values() if product.runs_on(target)]
    if name not in usable:
        raise stage.error(f"{target.arch} has no instruction {name!r}; it has {', '.join(usable)}")
    return PRODUCTS[name]


def use_tensor_cores(stage: Stage, name: str | None) -> None:
    product, tiles = instruction_of(stage, name), Tiles(stage)
    *outer, m, n, k = _last(stage, 3, "use_tensor_cores")
    if [axis in stage.kept_axes for axis in (m, n, k)] != [True, True, False]:
        raise stage.error("use_tensor_cores needs rows, columns and a reduced axis last; reorder")
    _require_multiple(stage, k, product.k)
    if n.hi + 1 not in product.columns:
        most = max(product.columns)
        raise stage.error(f"is no tile of {product.name}; split it by 8, 16, ... up to {most}", n)
    chunk, step = tiles.cut(k, product.k)
    threads, strips, registers = fragments(stage, product, m, n)
    inner = [(axis, "mma") for axis in (*registers, step)]
    tiles.arrange(*stage.loops[: len(outer)], *threads, (chunk, "unroll"), *strips, *inner)
    stage.instruction = product.name


def hold_as_accumulator(stage: Stage, name: str | None, stmatrix: bool) -> None:
    target, tiles = stage.schedule.target, Tiles(stage)
    product = _named(stage, name) if name else product_for(target, F16, F16)
    if product is None:
        raise stage.error(f"{target.arch} has no tensor cores; spread it over threads by hand")
    *outer, m, n = _last(stage, 2, "hold_as_accumulator")
    _require_multiple(stage, n, ROW_LANES * PAIR)
    threads, strips, registers = fragments(stage, product, m, n)
    inner: list[Bound] = [(axis, "unroll" if stage.reducers else "mma") for axis in registers]
    if stmatrix and stage.memory == "shared" and {dtype.size for dtype in stage.dtypes} == {2}:
        block, matrix = tiles.cut(registers[0], math.gcd(registers[0].hi + 1, 2))
        inner = [(block, "unroll"), *((axis, "matrix") for axis in (matrix, *registers[1:]))]
    tiles.arrange(*stage.loops[: len(outer)], *threads, *strips, *inner)


def fragments(
    stage: Stage, product: Product, m: Var, n: Var | None
) -> tuple[list[Bound], list[Bound], list[Var]]:
    """Cuts rows and columns as accumulators lie: into threads, strips of rows, and registers."""
    tiles, strips = Tiles(stage), []
    _require_multiple(stage, m, product.m)
    if m.hi >= product.m:
        strip, m = tiles.cut(m, product.m)
        strips.append((strip, "unroll"))
    warp, half, row = tiles.cut(m, WARP_ROWS // ROWS_OF_LANES, ROWS_OF_LANES)
    order = [loop.axis for loop in stage.loops if loop.axis not in (warp, row)]
    rows = tiles.join(warp, row)
    stage.reorder([*map(tiles.position, order), 0])
    if n is None:
        return [(rows, "TIDy")], list(strips), [half]
    block, lane, pair = tiles.cut(n, ROW_LANES, PAIR)
    return [(rows, "TIDy"), (lane, "TIDx")], list(strips), [block, half, pair]


def set_tile_layout(stage: Stage) -> None:
    *outer, slow, fast = _last(stage, 2, "set_tile_layout")
    tiles, result = Tiles(stage), stage.finisher or stage
    size = (result.values or result.writes)[0].dtype.size
    _require_multiple(stage, slow, ROWS_OF_LANES)
    _require_multiple(stage, fast, min(SWIZZLES) // size)
    span = math.gcd(fast.hi + 1, LINE // size)
    panel, fast = tiles.cut(fast, span)
    kind = "bulk" if stage.via == "tma" else "serial"
    tiles.arrange(*stage.loops[: len(outer)], *((axis, kind) for axis in (panel, slow, fast)))
    if result.values:
        stage.set_layout([-3, -2, -1], swizzle=span * size)


def _last(stage: Stage, count: int, primitive: str) -> list[Var]:
    """All axes of a stage, of which the last `count` must be free to transform."""
    if len(stage.loops) < count or any(kind != "serial" for _, kind in stage.loops[-count:]):
        raise stage.error(f"{primitive} takes the last {count} axes, unbound; reorder: {stage!r}")
    return [loop.axis for loop in stage.loops]


def _require_multiple(stage: Stage, axis: Var, factor: int) -> None:
    if not isinstance(axis.extent, Const) or (axis.hi + 1) % factor:
        raise stage.error(f"is no whole tile; split it by a multiple of {factor}", axis)
