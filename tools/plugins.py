"""Adds the ops, dialects and passes of a user's Python file to those that fuser knows."""

from __future__ import annotations

import runpy
import traceback

from xdsl.ir import Dialect
from xdsl.passes import ModulePass

from fuser.dialects.errors import ArgumentError
from fuser.dialects.module import context
from fuser.dialects.op import Op
from fuser.pipelines.registry import LOADED, PASSES, PIPELINES


def load(path: str) -> None:
    """Takes all that the file defines or imports, unless its name is taken."""
    try:
        found = runpy.run_path(path).values()
    except Exception as error:
        cause = "".join(traceback.format_exception_only(error)).strip()
        raise ArgumentError(f"cannot load {path}: {cause}") from error
    dialects = [value for value in found if isinstance(value, Dialect)]
    classes = [value for value in found if isinstance(value, type) and "name" in vars(value)]
    for kind in [*classes, *(op for dialect in dialects for op in dialect.operations)]:
        if issubclass(kind, Op) and context().get_optional_op(kind.name) is None:
            context().load_op(kind)
        elif issubclass(kind, ModulePass) and kind.name not in (*PASSES, *PIPELINES):
            LOADED[kind.name] = kind
