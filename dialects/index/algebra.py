"""Arithmetic on index expressions. Each rewrite rule states the signs and ranges that it needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from fuser.dialects.index.expr import ONE, ZERO, Const, Expr, Var, const, expr, node

Terms = dict[Expr, int]
cached = functools.lru_cache(maxsize=1 << 15)


def _monomial(atoms: Iterable[Expr]) -> Expr:
    ordered = tuple(sorted(atoms, key=lambda atom: atom.text))
    if len(ordered) < 2:
        return ordered[0] if ordered else ONE
    lo = hi = 1
    for atom in ordered:
        corners = (lo * atom.lo, lo * atom.hi, hi * atom.lo, hi * atom.hi)
        lo, hi = min(corners), max(corners)
    return node("mul", ordered, lo, hi)


def _accumulate(terms: Terms, more: Iterable[tuple[Expr, int]], scale: int = 1) -> Terms:
    for term, coefficient in more:
        if isinstance(term, Const):
            term, coefficient = ONE, coefficient * term.lo
        terms[term] = terms.get(term, 0) + coefficient * scale
        if not terms[term]:
            del terms[term]
    return terms


def from_terms(pairs: Iterable[tuple[Expr, int]]) -> Expr:
    return _sum(tuple(pairs))


@cached
def _sum(pairs: tuple[tuple[Expr, int], ...]) -> Expr:
    terms = _accumulate({}, pairs)
    while len(terms) > 1 and _recombine(terms):
        pass
    if list(terms.values()) == [1]:
        return next(iter(terms))
    ordered = sorted(terms.items(), key=lambda t: (t[0] is ONE, t[1] < 0, -abs(t[1]), t[0].text))
    lo = sum(c * (term.lo if c > 0 else term.hi) for term, c in ordered)
    hi = sum(c * (term.hi if c > 0 else term.lo) for term, c in ordered)
    return node("sum", tuple(ordered), lo, hi)


def _recombine(terms: Terms) -> bool:
    """Undoes one split, in place. For any x:

    (x // b) * b + x % b = x        ((x // b) % k) * b + x % b = x % (b * k)
    """
    mods = [(term, atom) for term in terms for atom in term.atoms if atom.op == "mod"]
    for term, low in mods:
        x, b = low.args
        rest = list(term.atoms)
        rest.remove(low)
        scale = _monomial(rest) * terms[term]
        moduli = [m.args[1] for _, m in mods if m is not low and m.args[0] is x // b]
        for k in (None, *moduli):
            high = (scale * b * (x // b if k is None else x // b % k)).terms
            if high and all(t is not term and terms.get(t) == c for t, c in high):
                del terms[term]
                _accumulate(terms, high, -1)
                _accumulate(terms, (scale * (x if k is None else x % (b * k))).terms)
                return True
    return False


@cached
def add(a: Expr, b: Expr) -> Expr:
    return from_terms(a.terms + b.terms)


@cached
def multiply(a: Expr, b: Expr) -> Expr:
    return from_terms((_monomial(s.atoms + t.atoms), c * d) for s, c in a.terms for t, d in b.terms)


def total(values: Iterable[Expr | int]) -> Expr:
    return from_terms(term for value in values for term in expr(value).terms)


def product(values: Iterable[Expr | int]) -> Expr:
    return functools.reduce(multiply, map(expr, values), expr(1))


def ceildiv(a: Expr | int, b: Expr | int) -> Expr:
    return (expr(a) + b - 1) // b


def divides(b: Expr | int, a: Expr) -> bool:
    """Whether `a` is proved to be a multiple of `b`."""
    return a % b is ZERO


@cached
def bounds(e: Expr, over: frozenset[Var], tight: bool) -> tuple[Expr, Expr]:
    """Expressions, free of the variables `over`, between which `e` lies whatever their values.

    A `tight` bound of a remainder follows its dividend; a loose one is easier to reason about.
    """
    if not e.vars & over:
        return e, e
    if isinstance(e, Var) and e.extent is not None:
        return ZERO, bounds(e.extent - 1, over, tight)[1]
    if e.op == "sum":
        parts = [(bounds(term, over, tight), c) for term, c in e.args]
        return total(b[c < 0] * c for b, c in parts), total(b[c > 0] * c for b, c in parts)
    inner = [bounds(arg, over, tight) for arg in e.args]
    if e.op == "mul" and all(low.lo >= 0 for low, _ in inner):
        return product(low for low, _ in inner), product(high for _, high in inner)
    if e.op in ("min", "max"):
        pick = minimum if e.op == "min" else maximum
        return pick(inner[0][0], inner[1][0]), pick(inner[0][1], inner[1][1])
    if e.op in ("floordiv", "mod") and not e.args[1].vars & over:
        (low, high), b = inner[0], e.args[1]
        if e.op == "floordiv":
            return low // b, high // b
        # x = low + d with 0 <= d <= high - low, and (low + d) % b <= low % b + d.
        return ZERO, minimum(low % b + high - low, b - 1) if tight else b - 1
    return const(e.lo), const(e.hi)


def is_negative(e: Expr) -> bool:
    """Whether `e < 0` is proved, by numeric ranges or by symbolic extents."""
    if e.hi < 0 or e.lo >= 0:
        return e.hi < 0
    over = frozenset(v for v in e.vars if v.hint is None)
    symbolic = len(over) < len(e.vars) or any(v.extent is not None and v.extent.vars for v in over)
    return bool(symbolic and over and bounds(e, over, False)[1].hi < 0)


def factor(e: Expr, within: int = 0) -> tuple[int, Expr, Expr] | None:
    """The largest g > 1 dividing `within`, with e = g * high + low and 0 <= low < g."""
    variable = sorted((t for t in e.terms if t[0] is not ONE), key=lambda t: -abs(t[1]))
    g = within
    for _, coefficient in variable:
        g = math.gcd(g, coefficient)
        if g == 1:
            break
        low = from_terms((term, c) for term, c in e.terms if c % g)
        if low.lo // g == low.hi // g:
            carry = low.lo // g
            high = from_terms((term, c // g) for term, c in e.terms if not c % g)
            return g, high + carry, low - carry * g
    return None


def _exact_part(a: Expr, b: Expr) -> Expr:
    """A quotient q that takes whole multiples of `b` out of `a`. Any q keeps a = q * b + r."""
    lead, size = max(b.terms, key=lambda t: len(t[0].atoms))
    quotient = []
    for term, coefficient in a.terms:
        rest = list(term.atoms)
        if term is not ONE and all(rest.count(x) >= lead.atoms.count(x) for x in lead.atoms):
            for atom in lead.atoms:
                rest.remove(atom)
            whole = abs(coefficient) // abs(size)
            quotient.append((_monomial(rest), whole if coefficient * size > 0 else -whole))
    q = from_terms(quotient)
    return q if len(b.terms) == 1 or (a - q * b).lo >= min(a.lo, 0) else ZERO


def _exact_extreme(a: Expr, b: Expr) -> Expr | None:
    """`a // b`, if `a` is c * min(x, y) or c * max(x, y), and b divides c * x and c * y."""
    if len(a.terms) != 1:
        return None
    term, c = a.terms[0]
    if term.op not in ("min", "max") or c < 0 or divides(b, const(c)):
        return None
    are_whole = all(divides(b, x * c) for x in term.args)
    return _extreme(term.op, *(x * c // b for x in term.args)) if are_whole else None


@cached
def divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """`divmod(a, b)`, rounding down. `b` must be positive."""
    if b.hi < 1:
        raise ZeroDivisionError(f"the divisor `{b}` is not positive")
    if b is ONE:
        return a, ZERO
    if a is b:
        return ONE, ZERO
    if (whole := _exact_extreme(a, b)) is not None:
        return whole, ZERO
    q = _exact_part(a, b)
    r = a - q * b
    if isinstance(b, Const):  # Move r to start in [0, b), so that its division needs no sign.
        q, r = q + r.lo // b.lo, r - r.lo // b.lo * b.lo
    quotients = [x // y for x in (r.lo, r.hi) for y in (max(b.lo, 1), b.hi)]
    if min(quotients) == max(quotients):
        return q + quotients[0], r - b * quotients[0]
    if r.lo >= 0 and is_negative(r - b):
        return q, r
    if factored := factor(r, b.divisor):  # (g * h + l) // (g * c) = h // c, if 0 <= l < g
        g, high, low = factored
        inner, rest = divide(high, from_terms((term, c // g) for term, c in b.terms))
        return q + inner, rest * g + low
    if r.op == "floordiv":  # (x // c) // b = x // (c * b)
        inner = r.args[0] // (r.args[1] * b)
    elif r.op == "mod" and divides(b, r.args[1]):  # (x % (b * k)) // b = (x // b) % k
        inner = r.args[0] // b % (r.args[1] // b)
    else:
        inner = node("floordiv", (r, b), min(quotients), max(quotients))
    return q + inner, _remainder(r, b)


def _remainder(r: Expr, b: Expr) -> Expr:
    """`r % b`, using (c * (x % m) + y) % b = (c * x + y) % b where b divides c * m."""
    for term, c in r.terms:
        if term.op == "mod" and divides(b, term.args[1] * c):
            others = [(t, d) for t, d in r.terms if t is not term]
            return from_terms([*others, *(term.args[0] * c).terms]) % b
    return node("mod", (r, b), 0, min(r.hi, b.hi - 1) if r.lo >= 0 else b.hi - 1)


def _extreme(op: str, a: Expr, b: Expr) -> Expr:
    for small, large in ((a, b), (b, a)):
        if is_negative(small - large - 1):
            return small if op == "min" else large
    pick = min if op == "min" else max
    ordered = tuple(sorted((a, b), key=lambda e: e.text))
    return node(op, ordered, pick(a.lo, b.lo), pick(a.hi, b.hi))


def minimum(a: Expr | int, b: Expr | int) -> Expr:
    return _extreme("min", expr(a), expr(b))


def maximum(a: Expr | int, b: Expr | int) -> Expr:
    return _extreme("max", expr(a), expr(b))


def xor(a: Expr, b: Expr) -> Expr:
    """Bitwise exclusive or of two values that are not negative where it is used."""
    if isinstance(a, Const) and isinstance(b, Const):
        return const(a.lo ^ b.lo)
    if a is ZERO or b is ZERO:
        return a + b
    if a is b:
        return ZERO
    if a.op == "xor" and b in a.args:  # (x ^ b) ^ b = x
        undone: Expr = a.args[a.args[0] is b]
        return undone
    top = 1 << max(abs(x).bit_length() for x in (a.lo, a.hi, b.lo, b.hi))
    return node("xor", (a, b), 0 if min(a.lo, b.lo) >= 0 else -top, top - 1)
