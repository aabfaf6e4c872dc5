"""Index expressions: immutable, hash-consed nodes, so that equal means identical.

The normal form is a polynomial over atoms. By `op`, a node's `args` are:

    const                          (value,)
    var                            nothing that a walk should enter
    sum                            (monomial, coefficient) pairs; the constant's monomial is ONE
    mul                            two or more atoms
    floordiv, mod, min, max, xor   two expressions; a divisor is positive, and both round down
    lt, eq                         (e,), for e < 0 and e == 0; these are worth 0 or 1
    and                            two or more conditions

Build nodes with the operators and the functions of this package, which keep that form.
"""

from __future__ import annotations

import math
import operator
import threading
import weakref
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

UNBOUNDED = 1 << 40
"""The upper bound of a size about which nothing more is known."""

_Node = TypeVar("_Node", bound="Expr")
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Expr:
    """An integer with `lo <= value <= hi` that depends on `vars`. `==` compares structure."""

    __slots__ = ("__weakref__", "args", "hi", "lo", "op", "text", "vars")
    op: str
    args: tuple[Any, ...]
    lo: int
    hi: int
    text: str
    vars: frozenset[Var]

    if TYPE_CHECKING:  # It may be a Const, which equals its int.

        def __eq__(self, other: object) -> bool: ...

        def __hash__(self) -> int: ...

    def __repr__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        raise TypeError(f"`{self}` has no truth value; compare it with TRUE or FALSE")

    def __deepcopy__(self, memo: object) -> Expr:
        return self

    def __add__(self, other: Expr | int) -> Expr:
        return algebra.add(self, expr(other))

    def __sub__(self, other: Expr | int) -> Expr:
        return algebra.add(self, -expr(other))

    def __rsub__(self, other: int) -> Expr:
        return algebra.add(expr(other), -self)

    def __neg__(self) -> Expr:
        return algebra.multiply(self, const(-1))

    def __mul__(self, other: Expr | int) -> Expr:
        return algebra.multiply(self, expr(other))

    def __floordiv__(self, other: Expr | int) -> Expr:
        return algebra.divide(self, expr(other))[0]

    def __mod__(self, other: Expr | int) -> Expr:
        return algebra.divide(self, expr(other))[1]

    __radd__, __rmul__ = __add__, __mul__

    @property
    def terms(self) -> tuple[tuple[Expr, int], ...]:
        """The (monomial, coefficient) pairs whose sum this is."""
        if self.op == "const":
            return ((ONE, self.lo),) if self.lo else ()
        return self.args if self.op == "sum" else ((self, 1),)

    @property
    def atoms(self) -> tuple[Expr, ...]:
        """The factors of a monomial."""
        return () if self is ONE else self.args if self.op == "mul" else (self,)

    @property
    def divisor(self) -> int:
        """A number that surely divides the value; 0 if the value is 0."""
        return math.gcd(*(coefficient for _, coefficient in self.terms))


class Const(Expr):
    """A constant. It equals, and converts to, the Python int."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, int) and self.lo == other)

    def __hash__(self) -> int:
        return hash(self.lo)

    def __index__(self) -> int:
        return self.lo


class Var(Expr):
    """A named variable. One with an `extent` lies in [0, extent), which may be symbolic.

    A symbol is a variable that is fixed for a whole call; its `hint` is a typical value.
    """

    __slots__ = ("extent", "hint")
    extent: Expr | None
    hint: int | None

    @property
    def name(self) -> str:
        return self.text


def _intern(kind: type[_Node], key: tuple[Any, ...], **fields: Any) -> _Node:
    fresh = kind()
    for name, value in fields.items():
        setattr(fresh, name, value)
    if isinstance(fresh, Var):
        fresh.vars = frozenset([fresh])
    with _lock:
        interned: _Node = _interned.setdefault(key, fresh)
    return interned


def const(value: int) -> Const:
    key = ("const", value)
    found: Const | None = _interned.get(key)
    if found is not None:
        return found
    fields = {"op": "const", "args": (value,), "text": str(value), "vars": frozenset()}
    return _intern(Const, key, lo=value, hi=value, **fields)


def expr(value: Expr | SupportsIndex) -> Expr:
    return value if isinstance(value, Expr) else const(int(operator.index(value)))


def _var(name: str, lo: int, hi: int, extent: Expr | None, hint: int | None) -> Var:
    key = ("var", name, lo, hi, extent, hint)
    found: Var | None = _interned.get(key)
    if found is not None:
        return found
    return _intern(Var, key, op="var", args=(), text=name, lo=lo, hi=hi, extent=extent, hint=hint)


def loop_var(name: str, extent: Expr | int) -> Var:
    """A variable in [0, extent): an axis, a loop counter, a thread index."""
    extent = expr(extent)
    return _var(name, 0, max(extent.hi - 1, 0), extent, None)


def bounded(name: str, lo: int, hi: int) -> Var:
    """A variable in [lo, hi]."""
    return _var(name, lo, hi, None, None)


def symbol(name: str, lo: int = 1, hi: int = UNBOUNDED, hint: int | None = None) -> Var:
    """A size or stride known only at the call. One that 8 divides is spelled `8 * symbol`."""
    return _var(name, lo, hi, None, min(max(1024 if hint is None else hint, lo), hi))


def node(op: str, args: tuple[Any, ...], lo: int, hi: int) -> Expr:
    """The node `op(args)`, whose arguments are in normal form and whose range is [lo, hi]."""
    if lo == hi:
        return const(lo)
    found: Expr | None = _interned.get((op, args))
    if found is not None:
        return found
    children = [term for term, _ in args] if op == "sum" else args
    variables = frozenset().union(*(child.vars for child in children))
    text = _spell(op, args)
    return _intern(Expr, (op, args), op=op, args=args, lo=lo, hi=hi, vars=variables, text=text)


def _tight(e: Expr) -> str:
    return f"({e})" if e.op in ("sum", "mul", "floordiv", "mod") else e.text


def _spell_sum(terms: list[tuple[Expr, int]]) -> str:
    text = ""
    for term, coefficient in terms:
        if term is ONE:
            part = str(abs(coefficient))
        elif coefficient == 1 or (coefficient == -1 and text):
            part = term.text
        else:
            part = term.text if term.op == "mul" else _tight(term)
            part += f" * {abs(coefficient)}" if coefficient != -1 else ""
        sign = "-" if coefficient < 0 else "+"
        text += f" {sign} {part}" if text else sign.strip("+") + part
    return text or "0"


def _spell(op: str, args: tuple[Any, ...]) -> str:
    if op == "sum":
        return _spell_sum(list(args))
    if op == "mul":
        return " * ".join(map(_tight, args))
    if op in ("floordiv", "mod"):
        return f"{_tight(args[0])} {op} {_tight(args[1])}"
    if op in ("lt", "eq"):
        left = _spell_sum([(term, c) for term, c in args[0].terms if c > 0])
        right = _spell_sum([(term, -c) for term, c in args[0].terms if c < 0])
        return f"{left} {'<' if op == 'lt' else '=='} {right}"
    if op == "and":
        return " and ".join(condition.text for condition in args)
    return f"{op}({args[0]}, {args[1]})"


ZERO: Expr = const(0)
ONE: Expr = const(1)
FALSE, TRUE = ZERO, ONE

from fuser.dialects.index import algebra  # noqa: E402  (the operators above call into it)
