"""Adds the ops, dialects and passes of a user's Python file to those that fuser knows."""

from __future__ import annotations

import runpy
import traceback

from xdsl.ir import Dialect
from xdsl.passes import ModulePass

from fuser.dialects.errors import ArgumentError
from fuser.dialects.legacy import FORMER_PASSES
from fuser.dialects.module import context
from fuser.dialects.op import Op
from fuser.pipelines.registry import LOADED, PASSES, PIPELINES

_MODULE = "fuser_plugin"
_TAKEN = (*PASSES, *PIPELINES, *FORMER_PASSES)


def load(path: str) -> None:
    """Takes all that the file defines or imports. An import whose name is taken is left out."""
    try:
        found = runpy.run_path(path, run_name=_MODULE).values()
    except Exception as error:
        cause = "".join(traceback.format_exception_only(error)).strip()
        raise ArgumentError(f"cannot load {path}: {cause}") from error
    dialects = [value for value in found if isinstance(value, Dialect)]
    classes = [value for value in found if isinstance(value, type) and "name" in vars(value)]
    for kind in dict.fromkeys([*classes, *(op for d in dialects for op in d.operations)]):
        if issubclass(kind, Op) and context().get_optional_op(kind.name) is None:
            context().load_op(kind)
        elif issubclass(kind, ModulePass) and kind.name not in _TAKEN:
            LOADED[kind.name] = kind
        elif issubclass(kind, Op | ModulePass) and kind.__module__ == _MODULE:
            raise ArgumentError(f"{path} defines `{kind.name}`, but that name is taken; change it")
