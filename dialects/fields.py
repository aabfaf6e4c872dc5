"""The kinds of property that an op can have, each with its text form."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Generic, TypeVar

from xdsl.parser import Parser

from fuser.dialects.dtypes import BY_NAME, DType, Number
from fuser.dialects.index import FALSE, TRUE, Expr, Var, bounded, loop_var
from fuser.dialects.index.parse import declare, parse_condition, parse_expr, parse_var

T = TypeVar("T")


@dataclass(frozen=True)
class Kind(Generic[T]):
    """How a value is read and written. `role` says if it "uses" or "declares" index variables."""

    parse: Callable[[Parser], T]
    spell: Callable[[T], str] = str
    role: str = ""


def many(kind: Kind[T]) -> Kind[tuple[T, ...]]:
    """`[a, b, c]`"""

    def parse(parser: Parser) -> tuple[T, ...]:
        square = parser.Delimiter.SQUARE
        return tuple(parser.parse_comma_separated_list(square, lambda: kind.parse(parser)))

    return Kind(parse, lambda values: f"[{', '.join(map(kind.spell, values))}]", kind.role)


def one_of(words: Collection[str]) -> Kind[str]:
    return Kind(lambda parser: parser.parse_keyword_in(words))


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


INT: Kind[int] = Kind(lambda parser: parser.parse_integer(allow_boolean=False))
INTS = many(INT)
NUMBER: Kind[Number] = Kind(_parse_number, _spell_number)
TEXT: Kind[str] = Kind(_parse_text, _spell_text)
WORD: Kind[str] = Kind(lambda parser: parser.parse_identifier())
FLAG: Kind[bool] = Kind(lambda parser: True, lambda value: "")
DTYPE: Kind[DType] = Kind(lambda parser: BY_NAME[parser.parse_keyword_in(BY_NAME)])
EXPR: Kind[Expr] = Kind(parse_expr, role="uses")
EXPRS = many(EXPR)
CONDITION: Kind[Expr] = Kind(
    parse_condition, lambda c: "true" if c is TRUE else "false" if c is FALSE else c.text, "uses"
)
VAR: Kind[Var] = Kind(parse_var, role="uses")
VARS = many(VAR)
DECLARATION: Kind[Var] = Kind(_parse_declaration, _spell_declaration, "declares")
