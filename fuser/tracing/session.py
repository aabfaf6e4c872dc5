"""The state of one trace: the builder, the facts that it relied on, and the constants it met."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from fuser.dialects.dtypes import DType
from fuser.dialects.errors import IRError, TraceError
from fuser.dialects.index import ONE, ZERO, Const, Expr, equal, estimate, less, maximum
from fuser.dialects.op import location
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.composite import in_range
from fuser.dialects.types import Array
from fuser.tracing.arithmetic import Arithmetic
from fuser.tracing.slabs import Slabs

Describe = Callable[[Any], Array]
Shape = tuple[Expr, ...]

ACTIVE: ContextVar[Session | None] = ContextVar("session", default=None)
_OWN_SIGNATURE = re.compile(r"^[\w.<>]+\(\) (got|takes|missing)(.*)")
"""Python's error for arguments that do not fit, which names one of fuser's own functions."""
_FEWER_OPTIONS = r"its traced form \1\2; leave that out, or compute it outside the function"
_OUT_OF_RANGE = "an index is out of range for its axis"


class Check(NamedTuple):
    """The error to raise, and the user's line to name, if a check of indices fails."""

    message: str
    where: str


class Session:
    """While it is entered, operations on tracers append to its builder.

    `describe` gives the type of a closed-over array that is not NumPy's. `checks_indices` is the
    option of `fuser.jit`: with None, only `np.bincount` is checked. A program that is scheduled
    `by_hand` must fit one kernel.
    """

    def __init__(
        self, describe: Describe | None, checks_indices: bool | None = False, by_hand: bool = False
    ) -> None:
        self.builder, self.by_hand = Builder(), by_hand
        self.slabs = Slabs(self.builder)
        self.describe, self.checks_indices = describe, checks_indices
        self.checks: list[tuple[SSAValue, Check]] = []
        """For each use of indices that is checked: which of them are out of range."""
        self.arithmetic = Arithmetic()
        self.conditions: dict[Expr, None] = {}
        """What the trace has relied on about symbolic sizes, as an ordered set."""
        self.constants: list[Any] = []
        self.constant_values: dict[object, SSAValue] = {}
        self.makes_row_major = True
        self.has_emptied_arrays = False
        """Whether a tracer has taken the place of an array that NumPy made."""
        self._is_in_operation = False

    def __enter__(self) -> Session:
        self._token = ACTIVE.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        ACTIVE.reset(self._token)

    def pass_constant(self, key: object, array: Any, type: Array) -> SSAValue:
        """The program's argument for an array that the function closed over or made.

        Such arguments come after the function's own, and before those of `pass_number`.
        """
        if key not in self.constant_values:
            block = self.builder.block
            value = block.insert_arg(type.ir, len(block.args) - len(self.arithmetic.passed))
            value.name_hint = "constant"
            self.constants.append(array)
            self.constant_values[key] = value
        return self.constant_values[key]

    def pass_number(self, step: int, dtype: DType) -> SSAValue:
        """An argument for the result of a step of the arithmetic."""
        passed = self.arithmetic.passed
        if step not in passed:
            passed.append(step)
            self.builder.argument(Array.of([], dtype, memory="value"), "number")
        return self.builder.block.args[passed.index(step) - len(passed)]

    def check_index(self, index: SSAValue, extent: Expr, wraps: bool = True) -> None:
        """Notes, if that was asked for, which of `index` lie outside an axis of this extent."""
        if self.checks_indices:
            self.require(in_range(self.builder, index, extent, wraps), _OUT_OF_RANGE)

    def require(self, condition: SSAValue, message: str) -> None:
        """Makes each call raise `message` unless every element of `condition` is true."""
        self.checks.append((self.builder.map("not", condition), Check(message, where())))

    @contextlib.contextmanager
    def operation(self, name: str = "", makes_row_major: bool = True) -> Iterator[None]:
        """Gives the user's line to the ops built, and the errors raised, by one call of theirs.

        `makes_row_major` says whether NumPy would surely lay new arrays out in row-major order.
        """
        if self._is_in_operation:
            yield
            return
        self.builder.location = location(*_user_line())
        self._is_in_operation, self.makes_row_major = True, makes_row_major
        try:
            yield
        except (IRError, TypeError, ValueError, IndexError, OverflowError) as error:
            cause = error.message if isinstance(error, IRError) else str(error)
            cause = _OWN_SIGNATURE.sub(_FEWER_OPTIONS, cause)
            raise refusal(f"{name}: {cause}" if name else cause) from None
        finally:
            self._is_in_operation = False


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_users(frame: FrameType) -> bool:
    """Whether the code that runs in it is the user's, and not that of fuser or a library."""
    return package_of(frame) not in ("fuser", "numpy", "scipy", "contextlib")


def _user_line() -> tuple[str, int]:
    frame = inspect.currentframe()
    while frame is not None:
        if is_users(frame):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return "<unknown>", 1


def where() -> str:
    """The file and line of the user's code that is running."""
    return "{}:{}".format(*_user_line())


def refusal(message: str) -> TraceError:
    return TraceError(message, where())


def current() -> Session:
    session = ACTIVE.get()
    if session is None:
        raise refusal("a traced array was kept after its function returned; return it instead")
    return session


def builder() -> Builder:
    return current().builder


def is_less(a: Expr | int, b: Expr | int) -> bool:
    """Whether `a < b` in this call. The program then holds only where the answer is the same."""
    holds = bool(estimate(less(a, b)))
    _rely_on(less(a, b) if holds else less(b, a + 1))
    return holds


def is_equal(a: Expr, b: Expr | int) -> bool:
    """As `is_less`, for `a == b`."""
    if estimate(equal(a, b)):
        _rely_on(equal(a, b))
        return True
    if not isinstance(equal(a, b), Const):
        _rely_on(less(a, b) if estimate(a - b) < 0 else less(b, a))
    return False


def pin(size: Expr) -> int:
    """The value of `size` in this call, which the program then requires."""
    _rely_on(equal(size, estimate(size)))
    return estimate(size)


def as_extent(size: Expr) -> Expr:
    """`max(size, 0)` as an extent, which is the constant 0 or else positive in every call."""
    if is_less(size, 1):
        return ZERO
    return size if size.lo >= 0 else maximum(size // size.divisor, 1) * size.divisor


def _rely_on(condition: Expr) -> None:
    if not isinstance(condition, Const):
        current().conditions[condition] = None


def spell(shape: Sequence[Expr]) -> str:
    """A shape as it is in this call, for a message."""
    return str(tuple(map(estimate, shape)))


def conform(value: SSAValue, shape: Sequence[Expr]) -> SSAValue:
    """`value` with its shape written as `shape`. The two must be equal in this call."""
    old = shape_of(value)
    if old == tuple(shape):
        return value
    if len(old) != len(shape) or not all(map(is_equal, old, shape)):
        raise ValueError(f"the shapes {spell(old)} and {spell(shape)} do not match")
    return builder().slice(value, [0] * len(old), [1] * len(old), shape)


def broadcast_shapes(*shapes: Sequence[Expr]) -> Shape:
    """The common shape in this call. `broadcast` records what it takes for a value to have it."""
    common = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        extents = {shape[axis] for shape in shapes if len(shape) >= -axis} - {ONE}
        if len(extents) > 1 and len({estimate(n) for n in extents} - {1}) > 1:
            raise ValueError(f"shapes {' and '.join(map(spell, shapes))} do not broadcast")
        common.append(
            min(extents, key=lambda n: (estimate(n) == 1, bool(n.vars), n.text), default=ONE)
        )
    return tuple(common)


def broadcast(value: SSAValue, shape: Sequence[Expr]) -> SSAValue:
    old = shape_of(value)
    if old == tuple(shape):
        return value
    tail = shape[len(shape) - len(old) :]
    if len(old) > len(shape) or any(
        estimate(n) not in (1, estimate(wanted)) for n, wanted in zip(old, tail, strict=True)
    ):
        raise ValueError(f"shape {spell(old)} does not broadcast to {spell(shape)}")
    kept = [n if n is m else ONE if estimate(n) == 1 else m for n, m in zip(old, tail, strict=True)]
    return builder().broadcast_to(conform(value, kept), shape)
