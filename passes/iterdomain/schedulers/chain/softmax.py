"""Says how a chain's softmax is computed: from which scores, at which scale, and in which type."""

from __future__ import annotations

from dataclasses import dataclass

from fuser.dialects.dtypes import F32, F64, DType
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.schedulers.chain import masks
from fuser.passes.iterdomain.schedulers.chain.terms import Terms
from fuser.passes.iterdomain.schedulers.scores import scaled_like, scaling
from fuser.passes.iterdomain.values import Value, apply, constant

FAR = 1e30
"""A scale between this and its inverse is a normal float32, with room to spare."""


@dataclass(frozen=True)
class Softmax:
    """The program's score is `shown` where all of `hiding` hold. That is `plain` times `scale`.

    The running maximum is that of `plain`, in which the masks `finite` are left. The exponentials
    are of type `dtype`.
    """

    shown: Value
    plain: Value
    hiding: list[Value]
    finite: list[masks.Finite]
    scale: float
    base: float
    dtype: DType

    def weight(self, plain: Value, shift: Value) -> Value:
        """`exp(scale * (plain - shift))`. By subtracting first, the maximum weighs exactly 1."""
        below = apply("sub", values.cast(plain, self.dtype), values.cast(shift, self.dtype))
        return apply("exp2", apply("mul", below, constant(self.scale * self.base, self.dtype)))

    def scaled(self, plain: Value) -> Value:
        """What a value of `plain` is as a score of the program."""
        wide = values.cast(plain, self.shown.dtype)
        return wide if self.scale == 1 else scaled_like(self.shown, wide)


def softmax_of(found: Terms) -> Softmax | None:
    """The chain's softmax, if it has one.

    NumPy widens float32 scores to float64 if they are divided by `np.sqrt(d)`. Their maximum is
    still exact in float32. So are the exponentials, as far as anyone can tell, if all weights are
    then rounded to a half type and no result is float64.
    """
    if found.score is None:
        return None
    chain, dtype = found.chain, found.score.dtype
    shown, hiding, finite = masks.unmasked(found.score, chain.row, chain.column)
    plain, scale = scaling(shown) if scaling(shown)[1] > 0 else (shown, 1.0)
    if plain.op == "cast" and plain.args[0].dtype is F32:
        plain = plain.args[0]
        rounds = {factors.dtype.size for factors in chain.seconds.values()} == {2}
        results = {write.dtype for stage in chain.outputs for write in stage.writes}
        if rounds and F64 not in results and 1 / FAR < scale * found.base < FAR:
            dtype = F32
    return Softmax(shown, plain, hiding, finite, scale, found.base, dtype)
