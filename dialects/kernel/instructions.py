"""The one table of tile instructions: those that the threads of a warp or warpgroup run together.

The schedule primitives, the lowering, the verifier, the CUDA printer and the simulator all read it.
A *fragment* maps a thread and one of its registers to the element of a tile that is held there.
Registers count elements, also where several small ones share a 32-bit word.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from fuser.dialects.dtypes import BF16, F8E4M3, F8E5M2, F16, F32, I8, I32, DType
from fuser.dialects.target import WARP, WARPGROUP, Target

WORD = 4
DEPTH_BYTES = 32
"""Every product so far spans this many bytes of K."""
Fragment = Callable[[Any, Any], tuple[Any, Any]]
"""Takes and gives integers, arrays of them or index expressions."""


@dataclass(frozen=True)
class Input:
    """An operand of a product, as a matrix of (M or N) by K.

    It is in registers as `fragment` says, or in shared memory with its elements adjacent along one
    of the axes `majors`: "k" or "mn".
    """

    dtype: DType
    fragment: Fragment | None
    majors: tuple[str, ...] = ()


@dataclass(frozen=True)
class Product:
    """`threads` add A @ B to D, which is `m` by one of `columns`, and is held as `fragment` says.

    One with a `queue` runs on until it is waited for, and reads shared memory through the
    asynchronous proxy. `ptx` covers `step` columns at a time, or all if that is 0. If it has a
    place for `accumulate`, it can also overwrite D.
    """

    name: str
    capabilities: Collection[int]
    threads: int
    m: int
    columns: Collection[int]
    k: int
    a: Input
    b: Input
    d: DType
    fragment: Fragment
    ptx: str
    step: int = 0
    queue: str = ""

    def runs_on(self, target: Target) -> bool:
        return target.capability in self.capabilities

    @property
    def can_overwrite(self) -> bool:
        return "{accumulate}" in self.ptx

    def registers(self, n: int) -> tuple[int, int, int]:
        """How many elements of A, B and D a thread holds, of those that are in registers."""
        return (
            self.m * self.k // self.threads,
            n * self.k // self.threads,
            self.m * n // self.threads,
        )


@dataclass(frozen=True)
class Move:
    """A warp moves matrices of 8 rows by 16 bytes between registers and shared memory."""

    capabilities: Collection[int]
    ptx: str

    def runs_on(self, target: Target) -> bool:
        return target.capability in self.capabilities


def accumulator(thread: Any, register: Any) -> tuple[Any, Any]:
    """A warp has 16 rows. Four adjacent lanes share a row, with two of each eight columns each."""
    m = thread // WARP * 16 + register // 2 % 2 * 8 + thread % WARP // 4
    return m, register // 4 * 8 + thread % 4 * 2 + register % 2


def _left(dtype: DType) -> Fragment:
    each = WORD // dtype.size

    def fragment(thread: Any, register: Any) -> tuple[Any, Any]:
        word = register // each
        m = thread // WARP * 16 + word % 2 * 8 + thread % WARP // 4
        return m, (word // 2 * 4 + thread % 4) * each + register % each

    return fragment


def _right(dtype: DType) -> Fragment:
    each = WORD // dtype.size

    def fragment(thread: Any, register: Any) -> tuple[Any, Any]:
        word = register // each
        return word // 2 * 8 + thread // 4, (word % 2 * 4 + thread % 4) * each + register % each

    return fragment


def _since(capability: int) -> range:
    return range(capability, 1000)


_PTX_TYPES = {F16: "f16", BF16: "bf16", F32: "tf32", F8E4M3: "e4m3", F8E5M2: "e5m2", I8: "s8"}
_PAIRS = [(t, t) for t in (F16, BF16, F32, I8)] + [*itertools.product((F8E4M3, F8E5M2), repeat=2)]


def _products(a: DType, b: DType) -> Iterator[Product]:
    k, d, sums = DEPTH_BYTES // a.size, *((I32, "s32") if a is I8 else (F32, "f32"))
    suffix = ".".join(dict.fromkeys((_PTX_TYPES[a], _PTX_TYPES[b])))
    types = f"{sums}.{_PTX_TYPES[a]}.{_PTX_TYPES[b]}"
    majors = ("k", "mn") if a.size == 2 else ("k",)
    options = "" if a is I8 else ", 1, 1" + "{transposed}" * (a.size == 2)
    yield Product(
        f"wgmma.{suffix}",
        capabilities=(90,),
        threads=WARPGROUP,
        m=64,
        columns=(8, 24, *range(16, 257, 16)) if a is I8 else range(8, 257, 8),
        k=k,
        a=Input(a, _left(a), majors),
        b=Input(b, None, majors),
        d=d,
        fragment=accumulator,
        ptx=f"wgmma.mma_async.sync.aligned.m64n{{n}}k{k}.{types} "
        f"{{d}}, {{a}}, {{b}}, {{accumulate}}{options}",
        queue="mma",
    )
    yield Product(
        f"mma.{suffix}",
        capabilities=_since(89 if a.is_narrow_float and a.size == 1 else 80),
        threads=WARP,
        m=16,
        columns=range(8, 257, 8),
        k=k,
        a=Input(a, _left(a)),
        b=Input(b, _right(b)),
        d=d,
        fragment=accumulator,
        ptx=f"mma.sync.aligned.m16n8k{k}.row.col.{types}.{sums} {{d}}, {{a}}, {{b}}, {{d}}",
        step=8,
    )


PRODUCTS = {product.name: product for pair in _PAIRS for product in _products(*pair)}
"""Of those for one pair of types, the fastest comes first. "tf32" keeps 10 bits of a float32."""
LDMATRIX = Move(_since(75), "ldmatrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16")
STMATRIX = Move(_since(90), "stmatrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16")


def product_for(target: Target, a: DType, b: DType) -> Product | None:
    """The fastest product that the target has for operands of these types."""
    fitting = (p for p in PRODUCTS.values() if (p.a.dtype, p.b.dtype) == (a, b))
    return next((product for product in fitting if product.runs_on(target)), None)
