"""The kinds of property that an op can have, each with its text form."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Generic, TypeVar

import numpy as np
from xdsl.parser import Parser

from fuser.dialects.dtypes import BY_NAME, DType, Number
from fuser.dialects.index import FALSE, TRUE, Expr, Var, bounded, loop_var
from fuser.dialects.index.parse import declare, parse_condition, parse_expr, parse_var

T = TypeVar("T")


@dataclass(frozen=True)
class Kind(Generic[T]):
    """How a value is read and written. `role` says if it "uses" or "declares" index variables.

    The verifier asks `accepts` of each value, and quotes `wanted` if the answer is no.
    """

    parse: Callable[[Parser], T]
    spell: Callable[[T], str] = str
    role: str = ""
    accepts: Callable[[Any], bool] = lambda value: True
    wanted: str = ""

    def limited(self, accepts: Callable[[Any], bool], wanted: str) -> Kind[T]:
        """The same kind, but only for those of its values that pass a further test."""
        return replace(self, accepts=lambda x: self.accepts(x) and accepts(x), wanted=wanted)

    def of_type(self, cls: Any, wanted: str) -> Kind[T]:
        return self.limited(lambda value: isinstance(value, cls), wanted)


def many(kind: Kind[T]) -> Kind[tuple[T, ...]]:
    """`[a, b, c]`"""

    def parse(parser: Parser) -> tuple[T, ...]:
        square = parser.Delimiter.SQUARE
        return tuple(parser.parse_comma_separated_list(square, lambda: kind.parse(parser)))

    return Kind(
        parse,
        lambda values: f"[{', '.join(map(kind.spell, values))}]",
        kind.role,
        lambda values: isinstance(values, tuple) and all(map(kind.accepts, values)),
        f"a list, each item {kind.wanted or 'of its kind'}",
    )


def one_of(words: Collection[str]) -> Kind[str]:
    kind = Kind(lambda parser: parser.parse_keyword_in(words)).of_type(str, "a word")
    return kind.limited(words.__contains__, f"one of {', '.join(words)}")


def _spell_text(text: str) -> str:
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode())
    return f'"{"".join(escaped)}"'


def _parse_text(parser: Parser) -> str:
    raw = parser.parse_optional_bytes_literal()
    return parser.parse_str_literal() if raw is None else raw.decode(errors="replace")


def _parse_number(parser: Parser) -> Number:
    sign = -1 if parser.parse_optional_punctuation("-") else 1
    if word := parser.parse_optional_keyword_in(("inf", "nan")):
        return sign * float(word)
    truth = parser.parse_optional_boolean()
    return sign * parser.parse_number() if truth is None else truth


def _spell_number(value: Number) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, float):
        return json.dumps(value)
    text = repr(value)
    return text.replace("e", ".0e") if math.isfinite(value) and "." not in text else text


def _parse_declaration(parser: Parser) -> Var:
    name = parser.parse_identifier()
    if parser.parse_optional_keyword("in"):
        ends = INTS.parse(parser)
        if len(ends) != 2 or ends[0] > ends[1]:
            parser.raise_error("a range is [lowest, highest]")
        return declare(parser, bounded(name, *ends))
    parser.parse_punctuation("<")
    return declare(parser, loop_var(name, parse_expr(parser)))


def _spell_declaration(v: Var) -> str:
    return f"{v} in [{v.lo}, {v.hi}]" if v.extent is None else f"{v} < {v.extent}"


def _spell_condition(c: Expr) -> str:
    return "true" if c is TRUE else "false" if c is FALSE else c.text


INT: Kind[int] = Kind(lambda parser: parser.parse_integer(allow_boolean=False)).limited(
    lambda value: isinstance(value, Integral) and not isinstance(value, bool), "an integer"
)
COUNT = INT.limited(lambda value: value >= 0, "an integer from 0 up")
INTS = many(INT)
NUMBER: Kind[Number] = Kind(_parse_number, _spell_number).of_type(Real, "a number")
TEXT: Kind[str] = Kind(_parse_text, _spell_text).of_type(str, "a string")
WORD: Kind[str] = Kind(lambda parser: parser.parse_identifier()).of_type(str, "a word")
FLAG: Kind[bool] = Kind(lambda parser: True, lambda value: "").of_type(bool, "True or False")
DTYPE = Kind(lambda parser: BY_NAME[parser.parse_keyword_in(BY_NAME)]).of_type(DType, "a dtype")
EXPR: Kind[Expr] = Kind(parse_expr, role="uses").of_type(Expr, "an index expression")
EXPRS = many(EXPR)
CONDITION: Kind[Expr] = Kind(parse_condition, _spell_condition, "uses").limited(
    lambda c: isinstance(c, Expr) and 0 <= c.lo <= c.hi <= 1, "a condition"
)
VAR: Kind[Var] = Kind(parse_var, role="uses").of_type(Var, "a variable")
VARS = many(VAR)
DECLARATION = Kind(_parse_declaration, _spell_declaration, "declares").of_type(Var, "a variable")
