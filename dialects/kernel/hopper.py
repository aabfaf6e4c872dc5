"""Kernel ops for Hopper: mbarriers, TMA, wgmma and stmatrix.

TMA and wgmma reach memory through the *asynchronous proxy*, which barriers alone do not order after
ordinary accesses. A `kernel.fence proxy` must lie between an ordinary write and any asynchronous
access to the same bytes, and between an ordinary read and an asynchronous write. Their indices are
not swizzled: they put `swizzled` on each element.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Attribute, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import Parser

from fuser.dialects.dtypes import BF16, F16, F32, U64, DType
from fuser.dialects.errors import IRError
from fuser.dialects.fields import CONDITION, EXPR, EXPRS, FLAG, INT, INTS, Kind, one_of
from fuser.dialects.index import ONE, TRUE, ZERO, Expr, divides, xor
from fuser.dialects.kernel.control import FuncOp
from fuser.dialects.kernel.memory import MemoryOp
from fuser.dialects.kernel.sync import Collective
from fuser.dialects.op import Op, Operand, Prop
from fuser.dialects.target import WARP
from fuser.dialects.types import array_of, dtype_of

WARPGROUP = 4 * WARP
SWIZZLES = (32, 64, 128)
CHUNK = 16
"""Bytes that a swizzle keeps together. TMA needs addresses and strides that this divides."""
LINE = 128
"""Bytes in one row of banks. A box in shared memory starts at a multiple of this."""
MAX_BOX = 256
MAX_BOX_RANK = 5
MMA_M, MMA_K, MAX_MMA_N = 64, 16, 256


def swizzled(index: Any, swizzle: int, dtype: DType) -> Any:
    """Where element `index` (an Expr, an int or an array of ints) lies in a swizzled buffer.

    The number of its chunk is XORed with that of its line, modulo the chunks in `swizzle` bytes.
    The pattern repeats after `8 * swizzle` bytes, and the buffer must be aligned to that.
    """
    if not swizzle:
        return index
    chunk, span, chunks = CHUNK // dtype.size, swizzle // dtype.size, swizzle // CHUNK
    column, line = index // chunk % chunks, index // (LINE // dtype.size) % chunks
    moved = xor(column, line) if isinstance(index, Expr) else column ^ line
    return index // span * span + moved * chunk + index % chunk


class MBarrierOp(Op):
    """An op on the mbarrier `barriers[slot]`, an element of a shared buffer of ui64.

    An mbarrier counts phases from 0. A phase completes when `count` arrivals are in and as many
    bytes have landed as were expected; bytes may land first. The next phase starts at once.
    """

    barriers = Operand("array")
    slot = Prop(EXPR)

    def verify_(self) -> None:
        array = array_of(self.barriers)
        self.check(array.memory == "shared" and array.dtype is U64, "an mbarrier is a shared ui64")


class MBarrierInitOp(MBarrierOp):
    """Starts phase 0. Others may use it after a `kernel.fence mbarrier` and a barrier."""

    name = "kernel.mbarrier_init"
    syntax = "$barriers[$slot] count $count"
    count = Prop(INT)

    def verify_(self) -> None:
        super().verify_()
        self.check(0 < self.count < 1 << 20, "a phase takes 1 to 2**20 - 1 arrivals")


class MBarrierArriveOp(MBarrierOp):
    """One arrival, which releases what this thread did or saw. It first expects `bytes` more.

    With `peer`, it arrives at the mbarrier of the block of that rank, which may be this block.
    """

    name = "kernel.mbarrier_arrive"
    syntax = "$barriers[$slot]{ of $peer}{ expect $bytes}"
    peer = Prop[Expr | None](EXPR, None)  # type: ignore[arg-type]
    bytes = Prop(INT, 0)

    def verify_(self) -> None:
        super().verify_()
        self.check(0 <= self.bytes < 1 << 20, "a phase expects under 2**20 bytes")
        self.check(self.peer is None or not self.bytes, "a block expects its own bytes only")


class MBarrierWaitOp(MBarrierOp):
    """Waits while the number of the current phase, modulo 2, is `parity`.

    So parity 1 passes a new mbarrier at once. It acquires the arrivals and the bytes of all phases
    that are complete.
    """

    name = "kernel.mbarrier_wait"
    syntax = "$barriers[$slot] parity $parity"
    parity = Prop(EXPR)

    def verify_(self) -> None:
        super().verify_()
        self.check(self.parity.lo >= 0 and self.parity.hi <= 1, "a parity is 0 or 1")


class FenceOp(Op):
    """Orders this thread's earlier work before later ops of another kind.

    proxy      its ordinary reads and writes, before TMA and wgmma
    mbarrier   the mbarriers that it initialised, before TMA and the other blocks of the cluster
    mma        its ordinary accesses to accumulators, before wgmma; whole warpgroups run this
    """

    name = "kernel.fence"
    syntax = "$kind"
    kind = Prop(one_of(("proxy", "mbarrier", "mma")))


@irdl_attr_definition
class TensorMapType(ParametrizedAttribute, TypeAttribute):
    name = "kernel.map"


class TensorMapOp(Op):
    """Describes an argument to TMA. The host encodes it for each launch, as a kernel parameter.

    The element at coordinates c, within `shape`, is `array[offset + sum(c * strides)]`. Axes come
    outermost first. One TMA op moves a `box`, which in shared memory is row-major, then `swizzled`.
    """

    name = "kernel.tensor_map"
    syntax = "$array{ offset $offset} shape $shape strides $strides box $box{ swizzle $swizzle}"
    array = Operand("array")
    shape = Prop(EXPRS)
    strides = Prop(EXPRS)
    box = Prop(INTS)
    swizzle = Prop(INT, 0)
    offset = Prop[Expr](EXPR, ZERO)

    def infer(self) -> Sequence[Attribute]:
        return [TensorMapType()]

    @property
    def bytes(self) -> int:
        """The size of a box. Elements out of range count too."""
        return math.prod(self.box) * dtype_of(self.array).size

    def flaw(self) -> str:
        """Why TMA cannot move such a box, or ""."""
        array, rank = array_of(self.array), len(self.box)
        size = array.dtype.size
        if not 1 <= rank <= MAX_BOX_RANK or len(self.shape) != rank or len(self.strides) != rank:
            return f"a shape, its strides and a box have 1 to {MAX_BOX_RANK} axes each"
        if (
            array.memory != "global"
            or array.align < CHUNK
            or not divides(CHUNK, self.offset * size)
        ):
            return f"the array must be in global memory, aligned to {CHUNK} bytes"
        if self.strides[-1] is not ONE:
            return f"the innermost stride must be 1, not {self.strides[-1]}"
        for stride in self.strides[:-1]:
            if stride.lo < 0 or not divides(CHUNK, stride * size):
                return f"a stride of {stride * size} bytes is no positive multiple of {CHUNK}"
        if not all(1 <= side <= MAX_BOX for side in self.box):
            return f"the sides of the box {list(self.box)} must be 1 to {MAX_BOX}"
        row = self.box[-1] * size
        if row % CHUNK:
            return f"a row of the box is {row} bytes, which is no multiple of {CHUNK}"
        if self.swizzle and (self.swizzle not in SWIZZLES or row != self.swizzle):
            return f"a row of the box is {row} bytes, and the swizzle spans {self.swizzle}"
        return ""

    def verify_(self) -> None:
        at_top = isinstance(self.parent_op(), FuncOp) and self.array.owner is self.parent
        self.check(at_top, "describes an argument, and belongs directly in kernel.func")
        symbolic = all(v.hint is not None for e in self.exprs() for v in e.vars)
        self.check(symbolic, "can depend only on symbols")
        self.check(not self.flaw(), self.flaw())


class TmaOp(MemoryOp):
    """One thread starts moving the box whose first element is at `coordinates` and `buffer[index]`.

    That shared address is a multiple of 128 bytes; the innermost coordinate, of 16 bytes.
    """

    map = Operand()
    coordinates = Prop(EXPRS)
    buffer = Operand("array")
    index = Prop(EXPR)

    @property
    def tensor_map(self) -> TensorMapOp:
        if not isinstance(self.map.owner, TensorMapOp):
            raise IRError(f"{self.name}: needs a kernel.tensor_map", self.where)
        return self.map.owner

    def verify_(self) -> None:
        described, array = self.tensor_map, array_of(self.buffer)
        self.check(array.memory == "shared", "moves a box to or from shared memory")
        self.check(array.dtype is dtype_of(described.array), "element types differ")
        self.check(len(self.coordinates) == len(described.box), "needs a coordinate for each axis")


class TmaLoadOp(TmaOp):
    """Copies a box to shared memory, with zeros for what is out of range.

    When it has landed, its bytes count on the mbarrier `barriers[slot]`. A `multicast` lands at the
    same index, and counts on the same mbarrier, in every block of the cluster.
    """

    name = "kernel.tma_load"
    syntax = "$map at $coordinates to $buffer[$index] on $barriers[$slot]{ multicast$multicast}"
    barriers = Operand("array")
    slot = Prop(EXPR)
    multicast = Prop(FLAG, False)

    @property
    def reads(self) -> Sequence[SSAValue]:
        return (self.tensor_map.array,)

    @property
    def writes(self) -> Sequence[SSAValue]:
        return (self.buffer,)

    def verify_(self) -> None:
        super().verify_()
        array = array_of(self.barriers)
        self.check(array.memory == "shared" and array.dtype is U64, "an mbarrier is a shared ui64")


class TmaStoreOp(TmaOp):
    """Copies a box from shared memory, but for what is out of range. Its queue is "bulk"."""

    name = "kernel.tma_store"
    syntax = "$buffer[$index] to $map at $coordinates"

    @property
    def reads(self) -> Sequence[SSAValue]:
        return (self.buffer,)

    @property
    def writes(self) -> Sequence[SSAValue]:
        return (self.tensor_map.array,)


@dataclass(frozen=True)
class MatrixLayout:
    """The fields of a wgmma descriptor, but for its address. `leading` and `stride` are in bytes.

    The `major` axis, "k" or "mn", is the one along which elements are adjacent.
    """

    major: str
    swizzle: int
    leading: int
    stride: int

    def offset(self, mn: Any, k: Any) -> Any:
        """The 16-bit elements from (0, 0) to (mn, k), before the swizzle; for Exprs or arrays."""
        span, leading, stride = self.swizzle // 2, self.leading // 2, self.stride // 2
        if self.major == "k":
            return mn // 8 * stride + mn % 8 * span + k
        return mn // span * leading + k // 8 * stride + k % 8 * span + mn % span

    def __str__(self) -> str:
        return (
            f"<{self.major}, swizzle {self.swizzle}, leading {self.leading}, stride {self.stride}>"
        )


def _parse_layout(parser: Parser) -> MatrixLayout:
    with parser.in_angle_brackets():
        major, numbers = parser.parse_keyword_in(("k", "mn")), []
        for keyword in ("swizzle", "leading", "stride"):
            parser.parse_punctuation(",")
            parser.parse_keyword(keyword)
            numbers.append(INT.parse(parser))
    return MatrixLayout(major, *numbers)


_LAYOUT = Kind(_parse_layout).limited(
    lambda x: isinstance(x, MatrixLayout) and x.major in ("k", "mn"), "a MatrixLayout"
)


def fragment(thread: Any, register: Any) -> tuple[Any, Any]:
    """The (m, n) of the element that a thread of a warpgroup holds in a register of wgmma's."""
    m = thread // WARP * 16 + register // 2 % 2 * 8 + thread % WARP // 4
    return m, register // 4 * 8 + thread % 4 * 2 + register % 2


class WgmmaOp(Collective, MemoryOp):
    """A warpgroup starts D += A @ B, or D = A @ B where `accumulate` fails. Its queue is "mma".

    A is [64, 16], with (m, k) at `swizzled(a_index + a_layout.offset(m, k))`; B is [16, n], with
    (k, n) at `swizzled(b_index + b_layout.offset(n, k))`. Register r < n / 2 of each thread is
    `accumulator[index + r]`, and holds the element of D that `fragment` names. All but `index` are
    the same in the whole warpgroup. Until it is waited for, only other wgmma may use its registers.
    """

    name = "kernel.wgmma"
    syntax = (
        "$n of $a[$a_index] $a_layout, $b[$b_index] $b_layout "
        "into $accumulator[$index]{ accumulate $accumulate}"
    )
    n = Prop(INT)
    a = Operand("array")
    a_index = Prop(EXPR)
    a_layout = Prop(_LAYOUT)
    b = Operand("array")
    b_index = Prop(EXPR)
    b_layout = Prop(_LAYOUT)
    accumulator = Operand("array")
    index = Prop(EXPR)
    accumulate = Prop(CONDITION, TRUE)

    @property
    def participants(self) -> tuple[str, int]:
        return ("threads", WARPGROUP)

    @property
    def reads(self) -> Sequence[SSAValue]:
        return (self.a, self.b, self.accumulator)

    @property
    def writes(self) -> Sequence[SSAValue]:
        return (self.accumulator,)

    def verify_(self) -> None:
        a, b, d = array_of(self.a), array_of(self.b), array_of(self.accumulator)
        self.check(a.memory == b.memory == "shared", "its operands are in shared memory")
        self.check(a.dtype is b.dtype and a.dtype in (F16, BF16), "multiplies f16 or bf16")
        self.check(d.memory == "local" and d.dtype is F32, "accumulates in local f32")
        self.check(self.n % 8 == 0 and 0 < self.n <= MAX_MMA_N, "n is a multiple of 8, up to 256")
        for layout in (self.a_layout, self.b_layout):
            self.check(layout.swizzle in SWIZZLES, "a swizzle spans 32, 64 or 128 bytes")
            fits = all(x % CHUNK == 0 and 0 <= x < 1 << 18 for x in (layout.leading, layout.stride))
            self.check(fits, f"a descriptor's offsets are multiples of {CHUNK} bytes, under 2**18")


class PinOp(MemoryOp):
    """Does nothing, but the CUDA compiler moves no access of this local buffer across it.

    That compiler believes a wgmma to be done when it has been issued; and it would rather keep
    narrow floats widened than widen them twice.
    """

    name = "kernel.pin"
    syntax = "$buffer"
    buffer = Operand("array")

    def verify_(self) -> None:
        array = array_of(self.buffer)
        floats = array.dtype is F32 or array.dtype.is_narrow_float
        self.check(
            array.memory == "local" and floats, "pins a local buffer of f32 or narrower floats"
        )


class StMatrixOp(Collective, MemoryOp):
    """A warp stores `count` matrices, each 8 by 8 elements of 16 bits, in shared memory.

    Lane l holds (l // 4, l % 4 * 2 + e) of matrix i in `source[source_index + 2 * i + e]`. Row r of
    matrix i goes to the 16 aligned bytes at the `target_index` of lane 8 * i + r; that of later
    lanes is ignored. That index is an ordinary one: nothing swizzles it.
    """

    name = "kernel.stmatrix"
    syntax = "$count from $source[$source_index] to $target[$target_index]"
    count = Prop(INT)
    source = Operand("array")
    source_index = Prop(EXPR)
    target = Operand("array")
    target_index = Prop(EXPR)

    @property
    def participants(self) -> tuple[str, int]:
        return ("threads", WARP)

    @property
    def reads(self) -> Sequence[SSAValue]:
        return (self.source,)

    @property
    def writes(self) -> Sequence[SSAValue]:
        return (self.target,)

    def verify_(self) -> None:
        source, target = array_of(self.source), array_of(self.target)
        self.check((source.memory, target.memory) == ("local", "shared"), "goes local to shared")
        self.check(source.dtype is target.dtype and source.dtype.size == 2, "moves one 16-bit type")
        self.check(self.count in (1, 2, 4), "stores 1, 2 or 4 matrices")


class SetRegistersOp(Collective):
    """A warpgroup gives up registers until each thread has `count`, or waits to get that many."""

    name = "kernel.set_registers"
    syntax = "$change to $count"
    change = Prop(one_of(("increase", "decrease")))
    count = Prop(INT)

    @property
    def participants(self) -> tuple[str, int]:
        return ("threads", WARPGROUP)

    def verify_(self) -> None:
        self.check(self.count % 8 == 0 and 24 <= self.count <= 256, "takes 24 to 256, in eights")


OPS: list[type[Op]] = [
    MBarrierInitOp, MBarrierArriveOp, MBarrierWaitOp, FenceOp, TensorMapOp, TmaLoadOp, TmaStoreOp,
    WgmmaOp, PinOp, StMatrixOp, SetRegistersOp,
]  # fmt: skip
ATTRIBUTES: list[type[Attribute]] = [TensorMapType]
