"""All that is needed only to read what earlier releases wrote, or to run what they documented.

Kernel IR of format 1 may have loops of the kinds `mma` and `matrix`, and mbarriers with `stages`.
It needs no code here: such loops are unrolled, and such rings are filled just before their use.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.parser import Parser

from fuser.dialects.index import substitute
from fuser.dialects.kernel.control import FuncOp
from fuser.dialects.kernel.hopper import swizzled
from fuser.dialects.kernel.memory import AllocOp, MemoryOp
from fuser.dialects.kernel.tiles import MmaOp
from fuser.dialects.kernel.uniformity import Uniformity
from fuser.dialects.navigation import indices, users
from fuser.dialects.op import tokens_of, walk
from fuser.dialects.types import dtype_of

FORMER_PASSES: dict[str, tuple[str, ...]] = {
    "lower-mma": (),
    "lower-stmatrix": (),
    "overlap-mma": ("sink-waits",),
    "prefetch-tma": ("pipeline-rings",),
    "circular-buffer": ("form-rings", "pipeline-rings"),
}
"""The passes that do the work of each former one. `lower-to-kernel` does that of the first two."""
_RING_PASSES = ("form-rings", "pipeline-rings", "lower-rings")
_NEED_NO_RINGS = ("apply-swizzles", "allocate-shared", "specialize-warps")


def with_ring_passes(names: Sequence[str]) -> list[tuple[int, str]]:
    """The passes that a list from before there were ring ops lacks, as (position, name).

    `lower-tma` and `circular-buffer` now leave ring ops behind. If the list names no pass for
    those, they are lowered before the first later pass that cannot take them. If there is no such
    pass, they are lowered at the end, but only if a former name shows that the list is old.
    Inserting the pairs one after the other puts the passes in their order.
    """
    makes_rings = {"lower-tma", "circular-buffer"}.intersection(names)
    if not makes_rings or not set(_RING_PASSES).isdisjoint(names):
        return []
    after = max(names.index(name) for name in makes_rings)
    later = [at for at in range(after, len(names)) if names[at] in _NEED_NO_RINGS]
    places = later[:1] or [len(names)] * ("circular-buffer" in names or "prefetch-tma" in names)
    return [(at, name) for at in places for name in ("lower-rings", "pipeline-rings")]


def mark_applied_swizzles(module: ModuleOp) -> None:
    """Format 1 does not say whether `apply-swizzles` has run, so the indices must show it.

    A swizzle is its own inverse: swizzling an index for the second time removes an `xor`.
    """
    for func in walk(module, FuncOp):
        allocs = [alloc for alloc in walk(func, AllocOp) if alloc.swizzle]
        lets = Uniformity(func).lets if allocs else {}
        for alloc in allocs:
            ops = (op for op in users(alloc.result) if isinstance(op, MemoryOp))
            found = (substitute(e, lets) for op in ops for e in indices(op, alloc.result).values())
            alloc.applied = any(
                swizzled(e, alloc.swizzle, alloc.array.dtype).text.count("xor(")
                < e.text.count("xor(")
                for e in found
            )


class WgmmaOp(MmaOp):
    """Is read as the `kernel.mma` for its operands' type."""

    name = "kernel.wgmma"

    @classmethod
    def parse(cls, parser: Parser) -> Any:
        fields: dict[str, Any] = {}
        syntax = (
            "$n of $a[$a_index] $a_layout, $b[$b_index] $b_layout "
            "into $accumulator[$index]{ accumulate $accumulate}"
        )
        cls._parse_tokens(parser, tokens_of(syntax), fields)
        return MmaOp(f"wgmma.{dtype_of(fields['a'])}", **fields)


OPS = [WgmmaOp]
