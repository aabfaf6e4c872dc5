"""Index expressions as C. Each part is an `int` if its range allows, and else a `long long`.

Sums and products are signed, which lets NVRTC fold constants into addresses. Division is unsigned
where it can be, which is cheaper.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fuser.dialects.index import ONE, Const, Expr, Var

FLOOR_DIV = """template <typename T>
__device__ __forceinline__ T fuser_floor_div(T a, T b) { return a / b - (a % b < 0); }"""
FLOOR_MOD = """template <typename T>
__device__ __forceinline__ T fuser_floor_mod(T a, T b) { return a % b + (a % b < 0 ? b : 0); }"""

ATOM, PRODUCT, SUM, LOOSE = range(4)
"""How loosely the outermost operator of some C text binds."""


@dataclass(frozen=True)
class Code:
    """A C expression of type `long long` if it is `wide`, and else `int`."""

    text: str
    wide: bool
    binding: int = ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding <= binding else f"({self.text})"

    def cast(self, wide: bool) -> Code:
        return self if wide == self.wide else Code(f"({c_type(wide)}){self.within(ATOM)}", wide)


def is_wide(lo: int, hi: int) -> bool:
    return lo <= -(2**31) or hi >= 2**31


def c_type(wide: bool) -> str:
    return "long long" if wide else "int"


def _literal(value: int) -> Code:
    wide = is_wide(value, value)
    text = "-9223372036854775807LL - 1" if value == -(2**63) else f"{value}{'LL' * wide}"
    return Code(text, wide, SUM if value < 0 else ATOM)


def _operate(a: Code, sign: str, b: Code, wide: bool) -> Code:
    """`a sign b`, computed in 64 bits if the result is `wide` or an operand is."""
    if wide and not b.wide:
        a = a.cast(True)
    binding = PRODUCT if sign == "*" else SUM
    text = f"{a.within(binding)} {sign} {b.within(binding - 1)}"
    return Code(text, a.wide or b.wide, binding)


@dataclass(frozen=True)
class IndexPrinter:
    """`variable` gives the C for a variable. `helper` hears of each function that is called."""

    variable: Callable[[Var], Code]
    helper: Callable[[str], None]

    def condition(self, e: Expr) -> str:
        if e.op == "and":
            return " && ".join(map(self.condition, e.args))
        if e.op not in ("lt", "eq"):
            return "true" if e is ONE else "false"
        left = self._sum([(term, c) for term, c in e.args[0].terms if c > 0])
        right = self._sum([(term, -c) for term, c in e.args[0].terms if c < 0])
        return f"{left.within(SUM)} {'<' if e.op == 'lt' else '=='} {right.within(SUM)}"

    def value(self, e: Expr) -> Code:
        if isinstance(e, Const):
            return _literal(e.lo)
        if isinstance(e, Var):
            return self.variable(e)
        code = self._compute(e)
        return code if is_wide(e.lo, e.hi) else code.cast(False)

    def _compute(self, e: Expr) -> Code:
        if e.op == "sum":
            return self._sum(e.args)
        if e.op == "mul":
            return self._product(e.args)
        if e.op in ("floordiv", "mod"):
            return self._division(e)
        if e.op in ("lt", "eq", "and"):
            return Code(f"(int)({self.condition(e)})", False)
        a, b = map(self.value, e.args)
        wide = a.wide or b.wide
        if e.op == "xor":
            return Code(f"{a.within(ATOM)} ^ {b.within(ATOM)}", wide, LOOSE)
        return Code(f"{e.op}({a.cast(wide).text}, {b.cast(wide).text})", wide)

    def _product(self, atoms: Sequence[Expr]) -> Code:
        code, most = self.value(atoms[0]), max(-atoms[0].lo, atoms[0].hi)
        for atom in atoms[1:]:
            most *= max(-atom.lo, atom.hi)
            code = _operate(code, "*", self.value(atom), is_wide(0, most))
        return code

    def _sum(self, terms: Sequence[tuple[Expr, int]]) -> Code:
        """The terms that can be added in 32 bits are; the rest are added in 64."""
        narrow: list[tuple[Code, int]] = []
        wide: list[tuple[Code, int]] = []
        lo = hi = 0
        for term, c in sorted(terms, key=lambda t: max(-t[0].lo, t[0].hi) * abs(t[1])):
            code = self._scaled(term, abs(c))
            low, high = sorted((term.lo * c, term.hi * c))
            low, high = lo + min(low, 0), hi + max(high, 0)  # These bound every partial sum.
            if code.wide or is_wide(low, high):
                wide.append((code, c))
            else:
                narrow.append((code, c))
                lo, hi = low, high
        small = _add(narrow[::-1], False)
        if not wide:
            return small
        return _add(wide[::-1] + [(small, 1)] * bool(narrow), True)

    def _scaled(self, term: Expr, c: int) -> Code:
        if term is ONE or c == 1:
            return _literal(c) if term is ONE else self.value(term)
        return _operate(self.value(term), "*", _literal(c), is_wide(term.lo * c, term.hi * c))

    def _division(self, e: Expr) -> Code:
        dividend, divisor = e.args
        a, b = self.value(dividend), self.value(divisor)
        wide, quotient = a.wide or b.wide, e.op == "floordiv"
        if isinstance(divisor, Const) and divisor.lo.bit_count() == 1:  # Right for any sign.
            shift, mask = divisor.lo.bit_length() - 1, _literal(divisor.lo - 1).text
            operation = f">> {shift}" if quotient else f"& {mask}"
            return Code(f"{a.cast(wide).within(ATOM)} {operation}", wide, LOOSE)
        if dividend.lo < 0:
            self.helper(FLOOR_DIV if quotient else FLOOR_MOD)
            name = "fuser_floor_div" if quotient else "fuser_floor_mod"
            return Code(f"{name}<{c_type(wide)}>({a.text}, {b.text})", wide)
        unsigned = "unsigned" if max(dividend.hi, divisor.hi) < 2**32 else "unsigned long long"
        x, y = (f"({unsigned}){operand.within(ATOM)}" for operand in (a, b))
        y = f"{divisor}u" if isinstance(divisor, Const) else y
        wide = is_wide(e.lo, e.hi)
        return Code(f"({c_type(wide)})({x} {'/' if quotient else '%'} {y})", wide)


def _add(terms: Sequence[tuple[Code, int]], wide: bool) -> Code:
    """Adds or subtracts each term, by the sign that comes with it."""
    ordered = sorted(terms, key=lambda term: term[1] < 0)
    total = ordered.pop(0)[0] if ordered and ordered[0][1] > 0 else _literal(0)
    for code, sign in ordered:
        total = _operate(total, "+" if sign > 0 else "-", code, wide)
    return total
