"""A matmul of widened arrays reads the narrow arrays, which tensor cores can do.

    %x = tensor.cast %a to f32
    %y = tensor.cast %b to f32    ->    %c = tensor.matmul %a, %b
    %c = tensor.matmul %x, %y

Either way the single products are exact. Scales of int8 or fp8 elements that do not change along K
multiply the result instead. The sums of fp8 tensor cores keep only about 14 bits, so fp8 operands
stay only where the result is rounded to 16 bits or fewer, and is not the scores of attention.
Otherwise they become bfloat16, which holds them exactly. The operands of a grouped matmul are
narrowed too, but only to a half type.

Where an operand is made from bytes and has to stay float32, a note for `explain` says so.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.dtypes import BF16, BOOL, F16, F32, I8, I32, DType
from fuser.dialects.index import ONE
from fuser.dialects.module import add_note
from fuser.dialects.navigation import users
from fuser.dialects.target import target_of
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.compute import CastOp, GroupedMatmulOp, MatmulOp, ProductOp
from fuser.dialects.tensor.views import ViewOp
from fuser.dialects.types import dtype_of
from fuser.passes.tensor.chains import Candidate, starting_at
from fuser.passes.tensor.factors import Viewed, block_scaled, factor_of, holds, span
from fuser.passes.tensor.graph import ELEMENTWISE, elements, programs
from fuser.passes.tensor.prologues import MAX_OPS
from fuser.passes.tensor.rewriting import Replacement, rewrite

LONGEST_INT8_SUM = (1 << 31) // (128 * 128) - 1
"""No sum of this many products of int8 overflows an int32."""
_STAYS_WIDE = (
    "The product at {} multiplies float32, though an operand is made from bytes. To use the tensor "
    "cores, cast both operands to a half type; or multiply int8 or fp8 by scales that are the same "
    "along K, or on sm_90 fp8 by scales for whole blocks of K, laid out by np.repeat or a reshape."
)


@dataclass(frozen=True)
class NarrowMatmuls(ModulePass):
    name = "narrow-matmuls"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        has_fp8 = target_of(op).has_wgmma
        rewrite(op, MatmulOp, functools.partial(_narrow, has_fp8=has_fp8))
        rewrite(op, GroupedMatmulOp, _narrow_grouped)
        for product in (inner for function in programs(op) for inner in function.body.ops):
            if isinstance(product, ProductOp) and _stays_wide(product, has_fp8):
                add_note(op, _STAYS_WIDE.format(product.where))


def _narrow(b: Builder, op: MatmulOp, has_fp8: bool) -> Replacement:
    found, result = [factor_of(operand) for operand in op.operands], op.array.dtype
    scales = [(side, scale) for side, x in enumerate(found) for scale in x.scales]
    if _has_vector(op) or any(span(op, side, scale) != 0 for side, scale in scales):
        return None
    dtypes = _operand_types(op, [x.dtype for x in found], has_fp8)
    if not dtypes or dtypes == [dtype_of(operand) for operand in op.operands]:
        return None
    left, right = (x.narrow.build(b, dtype) for x, dtype in zip(found, dtypes, strict=True))
    product = b.cast(b.insert(MatmulOp(left, right, widens=dtypes[0] is I8)).result, result)
    for side, scale in scales:
        product = b.map("mul", product, _without_k(b, op, side, scale))
    return product


def _narrow_grouped(b: Builder, op: GroupedMatmulOp) -> Replacement:
    found = [factor_of(operand) for operand in (op.left, op.right)]
    half = _half_that_holds([x.dtype for x in found])
    if dtype_of(op.left) is not F32 or half is None or any(x.scales for x in found):
        return None
    left, right = (x.narrow.build(b, half) for x in found)
    return b.grouped_matmul(left, right, op.ends)


def _has_vector(op: ProductOp) -> bool:
    return ONE in (*op.array.shape[-2:], shape_of(op.left)[-1])


def _half_that_holds(narrow: list[DType]) -> DType | None:
    return next((half for half in (BF16, F16) if all(holds(half, t) for t in narrow)), None)


def _stays_wide(op: ProductOp, has_fp8: bool) -> bool:
    """Whether a product of quantised operands is left to multiply them in float32."""
    if dtype_of(op.left) is not F32 or _has_vector(op):
        return False
    if has_fp8 and isinstance(op, MatmulOp) and block_scaled(op):
        return False
    return _is_made_from_bytes(op.left) or _is_made_from_bytes(op.right)


def _is_made_from_bytes(operand: SSAValue) -> bool:
    """Whether the elements are computed one by one from about as many of one byte each."""
    pending, seen = [operand], set[SSAValue]()
    while pending and len(seen) <= MAX_OPS:
        if (value := pending.pop()) in seen or 8 * elements(value) < elements(operand):
            continue
        seen.add(value)
        if isinstance(value.owner, (*ELEMENTWISE, ViewOp)):
            pending += value.owner.operands
    return any(dtype_of(x).size == 1 and dtype_of(x) is not BOOL for x in seen)


def _operand_types(op: MatmulOp, narrow: list[DType], has_fp8: bool) -> list[DType]:
    """The narrowest types that tensor cores multiply and that hold the operands; else none."""
    result = op.array.dtype
    if set(narrow) == {I8} and (result is I32 or shape_of(op.left)[-1].hi <= LONGEST_INT8_SUM):
        return narrow
    if result.kind != "f" or result.size > 4:
        return []
    is_fp8 = all(dtype.is_narrow_float and dtype.size == 1 for dtype in narrow)
    if is_fp8 and has_fp8 and _is_rounded(op.result) and not _starts_attention(op):
        return narrow
    return [half, half] if (half := _half_that_holds(narrow)) else []


def _starts_attention(op: MatmulOp) -> bool:
    return isinstance(chain := starting_at(op), Candidate) and chain.is_attention


def _is_rounded(value: SSAValue) -> bool:
    """Whether all that is made of a value, element by element, is rounded to a narrow float."""
    pending, seen = [value], {value}
    while pending:
        for user in users(pending.pop()):
            if isinstance(user, CastOp) and user.dtype.is_narrow_float:
                continue
            if not isinstance(user, (*ELEMENTWISE, ViewOp)):
                return False
            if user.result not in seen:
                seen.add(user.result)
                pending.append(user.result)
    return True


def _without_k(b: Builder, op: MatmulOp, side: int, scale: Viewed) -> SSAValue:
    """A scale of an operand, in the shape of the result."""
    whole = scale.build(b, op.array.dtype)
    shape = list(shape_of(whole))
    shape[-1 - side] = ONE
    return b.broadcast_to(b.slice(whole, [0] * len(shape), [1] * len(shape), shape), op.array.shape)
