"""Spreads the copy of a tile over the threads of a kernel that uses the tensor cores."""

from __future__ import annotations

from fuser.dialects.kernel.instructions import Product
from fuser.passes.iterdomain.loops import Bound, Tiles
from fuser.passes.iterdomain.tensor_cores import ROW_LANES


def by_threads(tile: Tiles, product: Product, groups: int, width: int) -> list[Bound]:
    """The loops in which `groups` warps or warpgroups copy the last three axes, in vectors."""
    flat = tile.join(*tile.axes[-3:])
    parts = tile.cut(flat, groups, product.threads // ROW_LANES, ROW_LANES, width)
    return list(zip(parts, ("unroll", "TIDz", "TIDy", "TIDx", "vectorize"), strict=True))
