"""xDSL's parser, made to give every op and every error a line, and to keep to fuser's limits."""

from __future__ import annotations

import bisect
import re
from collections import ChainMap
from collections.abc import Sequence
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import FileLineColLoc, ModuleOp
from xdsl.ir import Attribute, Operation, Region
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError

from fuser.dialects.errors import IRError
from fuser.dialects.limits import MAX_NESTING, MAX_OPS, MAX_TEXT
from fuser.dialects.op import Op, Prop, Property, location

_LANDMARK = re.compile(
    r'//.*|"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"|(?P<quote>")'
    r"|(?P<open>[(\[{])|(?P<close>[)\]}])"
    r"|(?<![!#%@\w])(?P<op>tensor|iterdomain|kernel|scalar)\."
)


class IRParser(Parser):
    """Reads `text`, which starts at `first_line` of the file `name`."""

    def __init__(self, ctx: Context, text: str, name: str, first_line: int) -> None:
        self._name, self._first_line = name, first_line
        self._generic: list[type[Operation]] = []
        if len(text) > MAX_TEXT:
            raise IRError(f"IR text holds at most {MAX_TEXT} bytes", f"{name}:{first_line}")
        self._newlines = [match.start() for match in re.finditer("\n", text.rstrip())]
        self._check_size(text)
        try:
            super().__init__(ctx, text, name)
        except ParseError as error:
            raise self._error(error.msg, error.span.start) from None
        scopes: Any = ChainMap()
        self.ssa_values = self._scopes = scopes

    def read(self) -> ModuleOp:
        """The module, not yet verified. Whatever is wrong with the text raises IRError."""
        try:
            return self.parse_module()
        except ParseError as error:
            is_cut_off = error.span.start >= len(self.lexer.input.content.rstrip())
            unclosed = is_cut_off and "in block definition" in error.msg
            message = (
                "the text ends inside a block; a closing `}` is missing" if unclosed else error.msg
            )
            raise self._error(message, error.span.start) from None
        except IRError as error:
            raise error if error.where else self._error(error.message, self.pos) from None
        except RecursionError:
            raise self._error("the text is nested too deeply", self.pos) from None
        except Exception as error:  # xDSL's own attributes refuse bad text with errors of any kind.
            raise self._error(str(error).partition("\n")[0] or "malformed IR", self.pos) from None

    def parse_operation(self) -> Operation:
        start = self.pos
        try:
            op = super().parse_operation()
        except IRError as error:
            raise error if error.where else self._error(error.message, start) from None
        if not isinstance(op.location, FileLineColLoc):
            op.location = location(self._name, self._line(start))
        return op

    def _parse_generic_operation(self, op_type: type[Operation]) -> Operation:
        self._generic.append(op_type)
        op = super()._parse_generic_operation(op_type)
        self._generic.pop()
        if isinstance(op, Op):
            op.verify_fields()
            op.after_parsing(self)
        return op

    def parse_optional_properties_dict(self) -> dict[str, Attribute]:
        """The op's own fields say how its properties are read."""
        if not issubclass(op_type := self._generic[-1], Op):
            return super().parse_optional_properties_dict()
        if not self.parse_optional_punctuation("<"):
            return {}

        def entry() -> tuple[str, Attribute]:
            field = op_type.fields.get(name := self.parse_identifier())
            if not isinstance(field, Prop):
                self.raise_error(f"{op_type.name} has no property `{name}`")
            self.parse_punctuation("=")
            self.parse_characters(f"#{Property.name}")
            with self.in_angle_brackets():
                return name, Property.of(field, field.kind.parse(self))

        properties = dict(self.parse_comma_separated_list(self.Delimiter.BRACES, entry))
        self.parse_punctuation(">")
        return properties

    def parse_optional_region(
        self, arguments: Sequence[Parser.Argument] | None = None
    ) -> Region | None:
        """xDSL copies all names in scope for each region; a chain of scopes keeps time linear."""
        outer = self._scopes
        self.ssa_values = self._scopes = outer.new_child()
        region = super().parse_optional_region(arguments)
        self.ssa_values = self._scopes = outer
        return region

    def _check_size(self, text: str) -> None:
        """A scan that takes a hundredth of the time of parsing."""
        ops = depth = 0
        for match in _LANDMARK.finditer(text):
            ops += match.lastgroup == "op"
            depth += (match.lastgroup == "open") - (match.lastgroup == "close")
            if match.lastgroup == "quote":  # xDSL takes exponential time to refuse this.
                raise self._error("a string is not closed, or has a bad escape", match.start())
            if ops > MAX_OPS:
                raise self._error(f"a module holds at most {MAX_OPS} ops", match.start())
            if depth > MAX_NESTING:
                raise self._error(f"brackets nest at most {MAX_NESTING} deep", match.start())

    def _line(self, position: int) -> int:
        return self._first_line + bisect.bisect_left(self._newlines, position)

    def _error(self, message: str, position: int) -> IRError:
        return IRError(message, f"{self._name}:{self._line(position)}")
