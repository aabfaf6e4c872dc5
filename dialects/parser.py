"""xDSL's parser, made to give every op and every error a line, and to keep to fuser's limits."""

from __future__ import annotations

import bisect
import re
from collections import ChainMap
from collections.abc import Sequence
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import FileLineColLoc, ModuleOp
from xdsl.ir import Operation, Region
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError

from fuser.dialects.errors import IRError
from fuser.dialects.limits import MAX_NESTING, MAX_OPS, MAX_TEXT
from fuser.dialects.op import location

_LANDMARK = re.compile(
    r'//.*|"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"|(?P<quote>")'
    r"|(?P<open>[(\[{])|(?P<close>[)\]}])"
    r"|(?<![!#%@\w])(?P<op>tensor|iterdomain|kernel|scalar)\."
)


class IRParser(Parser):
    """Reads `text`, which starts at `first_line` of the file `name`."""

    def __init__(self, ctx: Context, text: str, name: str, first_line: int) -> None:
        self._name, self._first_line = name, first_line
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
            raise self._error(error.msg, error.span.start) from None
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
        raise IRError(f"write {op_type.name} in its own syntax, not the generic one")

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
