"""Kernel ops that allocate, read and write buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Attribute, Block, SSAValue

from fuser.dialects.dtypes import ATOMIC_OPS, ATOMIC_TYPES, F32, combines
from fuser.dialects.fields import CONDITION, COUNT, EXPR, EXPRS, FLAG, INT, one_of
from fuser.dialects.index import ONE, TRUE, Const, Expr, divides, is_size
from fuser.dialects.limits import MAX_STAGES
from fuser.dialects.op import READING, Op, Operand, Prop, walk
from fuser.dialects.types import Array, array_of, dtype_of


class Access(NamedTuple):
    """A read or write of `width` elements from `start` on, where `mask` holds.

    Without a `start`, it may touch any element of the buffer, on behalf of any thread.
    """

    buffer: SSAValue
    writes: bool
    start: Expr | None = None
    width: int = 1
    mask: Expr = TRUE


class MemoryOp(Op):
    """An op that touches buffers. Barriers, fences and allocation follow from what it declares.

    It declares at least the buffers that it `reads` and `writes`, and is then taken to touch all of
    each. `accesses` may say which elements, which spares barriers.
    """

    @property
    def accesses(self) -> Sequence[Access]:
        return [*(Access(b, False) for b in self.reads), *(Access(b, True) for b in self.writes)]

    @property
    def queue(self) -> str:
        """The queue whose `kernel.wait` ends the accesses, if they outlast the op."""
        return ""

    @property
    def uses_async_proxy(self) -> bool:
        """Whether it swizzles its own indices, and needs a proxy fence after ordinary accesses."""
        return False

    @property
    def reads(self) -> Sequence[SSAValue]:
        return ()

    @property
    def writes(self) -> Sequence[SSAValue]:
        return ()

    def verify_(self) -> None:
        for buffer in self.writes:
            self.check(
                array_of(buffer).memory != "value", "cannot write an argument passed by value"
            )


def written_by(root: Op | Block) -> set[SSAValue]:
    """The buffers that the ops in `root` write."""
    return {buffer for op in walk(root, MemoryOp) for buffer in op.writes}


class AllocOp(Op):
    """A buffer of rank 1: a thread's if local, a block's if shared, a launch's if global.

    It holds nothing defined at first, unless it is global and `zeroed`. `allocate-shared` sets the
    byte `offset` of a shared one. A `swizzle` of 32, 64 or 128 bytes is the layout that TMA gives
    that name. It is `applied` once `apply-swizzles` has worked it into the indices of ordinary
    accesses. `stages` asks for a ring of that many copies, which a warp of their own fills if they
    are `specialized`.
    """

    name = "kernel.alloc"
    syntax = (
        ": $type{ at $offset}{ swizzle $swizzle}{ applied$applied}{ stages $stages}"
        "{ specialized$specialized}{ zeroed$zeroed}"
    )
    offset = Prop(COUNT, -1)
    swizzle = Prop(INT, 0)
    stages = Prop(INT, 1)
    specialized = Prop(FLAG, False)
    zeroed = Prop(FLAG, False)
    applied = Prop(FLAG, False)

    @property
    def array(self) -> Array:
        return array_of(self.result)

    @property
    def bytes(self) -> int:
        """The room that a local or shared buffer takes. An empty one still has an element's."""
        return max(self.array.size.hi, 1) * self.array.dtype.size

    def verify_(self) -> None:
        array = self.array
        self.check(
            array.strides == (ONE,) and array.memory != "value", "a buffer is dense, of rank 1"
        )
        fixed = isinstance(array.size, Const)
        self.check(fixed or array.memory == "global", f"a {array.memory} buffer has a fixed size")
        self.check(is_size(array.size), "the size of a global buffer can depend only on symbols")
        self.check(not self.zeroed or array.memory == "global", "only a global buffer is zeroed")
        self.check(self.offset < 0 or array.memory == "shared", "only shared memory has offsets")
        self.check(1 <= self.stages <= MAX_STAGES, f"a buffer has 1 to {MAX_STAGES} stages")
        self.check(self.swizzle in (0, 32, 64, 128), "a swizzle spans 32, 64 or 128 bytes")


def alloc_of(buffer: SSAValue) -> AllocOp | None:
    return buffer.owner if isinstance(buffer.owner, AllocOp) else None


class LoadOp(MemoryOp):
    """Reads an element; where `mask` fails it reads nothing and gives 0.

    With `peer`, it reads the shared buffer of the block of that rank in the cluster.
    """

    name = "kernel.load"
    traits = READING
    syntax = "$buffer[$index]{ of $peer}{ if $mask}"
    buffer = Operand("array")
    index = Prop(EXPR)
    mask = Prop(CONDITION, TRUE)
    peer = Prop[Expr | None](EXPR, None)  # type: ignore[arg-type]

    def infer(self) -> Sequence[Attribute]:
        return [array_of(self.buffer).dtype.ir]

    @property
    def reads(self) -> Sequence[SSAValue]:
        return (self.buffer,)

    @property
    def accesses(self) -> Sequence[Access]:
        """A read of another block's memory is not listed: the pass that emits it orders it."""
        return [Access(self.buffer, False, self.index, 1, self.mask)] * (self.peer is None)

    def verify_(self) -> None:
        self.check(
            self.peer is None or array_of(self.buffer).memory == "shared",
            "a peer shares only shared memory",
        )


class StoreOp(MemoryOp):
    """Writes an element. `via` asks a later pass to move it with a special instruction.

    For TMA, the copy's index in global memory is also given axis by axis: the element is at
    `coordinates` in a view of that `shape`, with those `strides`.
    """

    name = "kernel.store"
    syntax = "$value to $buffer[$index]{ via $via}{ at $coordinates in $shape by $strides}"
    value = Operand("scalar")
    buffer = Operand("array")
    index = Prop(EXPR)
    via = Prop(one_of(("cp.async", "tma")), "")
    coordinates = Prop(EXPRS, ())
    shape = Prop(EXPRS, ())
    strides = Prop(EXPRS, ())

    @property
    def writes(self) -> Sequence[SSAValue]:
        return (self.buffer,)

    @property
    def accesses(self) -> Sequence[Access]:
        return [Access(self.buffer, True, self.index)]

    def verify_(self) -> None:
        super().verify_()
        dtype = array_of(self.buffer).dtype
        self.check(self.value.type == dtype.ir, f"cannot store {self.value.type} in {dtype}")
        ranks = {len(self.coordinates), len(self.shape), len(self.strides)}
        self.check(len(ranks) == 1, "needs an extent and a stride for each coordinate")


class Transfer(MemoryOp):
    """Moves `width` adjacent elements from one buffer to another."""

    source = Operand("array")
    source_index = Prop(EXPR)
    target = Operand("array")
    target_index = Prop(EXPR)
    width = Prop(INT)

    @property
    def reads(self) -> Sequence[SSAValue]:
        return (self.source,)

    @property
    def writes(self) -> Sequence[SSAValue]:
        return (self.target,)

    @property
    def accesses(self) -> Sequence[Access]:
        return [
            Access(self.source, False, self.source_index, self.width, getattr(self, "mask", TRUE)),
            Access(self.target, True, self.target_index, self.width),
        ]

    @property
    def bytes(self) -> int:
        return self.width * dtype_of(self.target).size


class CopyOp(Transfer):
    """One access of up to 16 bytes, aligned to its size at both ends. `mask` failing gives zeros.

    `via` asks `lower-async-copies` to make it asynchronous.
    """

    name = "kernel.copy"
    syntax = "$width from $source[$source_index] to $target[$target_index]{ if $mask}{ via $via}"
    mask = Prop(CONDITION, TRUE)
    via = Prop(one_of(("cp.async",)), "")

    def verify_(self) -> None:
        super().verify_()
        self.check(dtype_of(self.source) is dtype_of(self.target), "element types differ")
        self.check(self.bytes in (1, 2, 4, 8, 16), f"no access is {self.bytes} bytes wide")


class PackOp(Transfer):
    """Rounds an even number of float32 to a narrow float, two at a time, between local buffers."""

    name = "kernel.pack"
    syntax = "$width from $source[$source_index] to $target[$target_index]"

    def verify_(self) -> None:
        source, target = array_of(self.source), array_of(self.target)
        self.check(source.memory == target.memory == "local", "works on local buffers")
        self.check(source.dtype is F32 and target.dtype.is_narrow_float, "narrows float32")
        self.check(self.width > 0 and self.width % 2 == 0, "works on pairs")


class ShiftOp(Transfer):
    """Copies whole words of small elements between local buffers, from an index that may vary.

    That index is within the first 16 bytes. An ordinary load from an index that varies would force
    the buffer out of registers, into memory.
    """

    name = "kernel.shift"
    syntax = "$width from $source[$source_index] to $target[$target_index]"

    def verify_(self) -> None:
        source, target = array_of(self.source), array_of(self.target)
        size, at = source.dtype.size, self.source_index
        self.check(source.memory == target.memory == "local", "works on local buffers")
        self.check(source.dtype is target.dtype and size < 4, "moves one type of 1 or 2 bytes")
        whole = self.width > 0 and self.bytes % 4 == 0 and divides(4, self.target_index * size)
        self.check(whole, "writes whole words")
        inside = 0 <= at.lo <= at.hi * size < 16 and self.bytes + 16 <= source.size.lo * size
        self.check(inside, "starts in the first 16 bytes of a source that has 16 to spare")


class AsyncCopyOp(Transfer):
    """`cp.async` from global to shared memory. It lands by the `kernel.wait` for its group.

    Where `mask` fails, nothing is read and zeros are written: so a mask never stands for ownership.
    """

    name = "kernel.cp_async"
    syntax = "$width from $source[$source_index] to $target[$target_index]{ if $mask}"
    mask = Prop(CONDITION, TRUE)

    @property
    def queue(self) -> str:
        return "copy"

    def verify_(self) -> None:
        source, target = array_of(self.source), array_of(self.target)
        self.check((source.memory, target.memory) == ("global", "shared"), "goes global to shared")
        self.check(source.dtype is target.dtype, "element types differ")
        self.check(self.bytes in (4, 8, 16), f"moves 4, 8 or 16 bytes, not {self.bytes}")


class AtomicOp(MemoryOp):
    """Combines a number into global memory and gives the old one. Floats can only be added.

    If `ordered` it both releases and acquires, for the whole device.
    """

    name = "kernel.atomic"
    syntax = "$op $value to $buffer[$index]{ ordered$ordered}"
    op = Prop(one_of(ATOMIC_OPS))
    value = Operand("scalar")
    buffer = Operand("array")
    index = Prop(EXPR)
    ordered = Prop(FLAG, False)

    def infer(self) -> Sequence[Attribute]:
        array = array_of(self.buffer)
        self.check(
            array.memory == "global" and combines(self.op, array.dtype),
            f"{ATOMIC_TYPES}, in global memory",
        )
        self.check(self.value.type == array.dtype.ir, f"needs a value of type {array.dtype}")
        return [self.value.type]

    @property
    def reads(self) -> Sequence[SSAValue]:
        return (self.buffer,)

    writes = reads


OPS: list[type[Op]] = [AllocOp, LoadOp, StoreOp, CopyOp, PackOp, ShiftOp, AsyncCopyOp, AtomicOp]
