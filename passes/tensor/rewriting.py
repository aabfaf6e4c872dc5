"""Applies a local rule to each op of a function, in one sweep."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from fuser.dialects.op import Op, ops_in
from fuser.dialects.tensor.builder import Builder
from fuser.dialects.tensor.compute import TensorOp
from fuser.dialects.tensor.host import FuncOp
from fuser.passes.tensor.graph import programs

_Op = TypeVar("_Op", bound=Op)
Replacement = SSAValue | Sequence[SSAValue] | None


class _Recorder(Builder):
    def __init__(self, before: Op) -> None:
        super().__init__(before)
        self.inserted: list[Op] = []

    def insert(self, op: _Op) -> _Op:
        self.inserted.append(op)
        return super().insert(op)


def rewrite(module: ModuleOp, kind: type[_Op], rule: Callable[[Builder, _Op], Replacement]) -> None:
    """Replaces each op of `kind` by what `rule` builds for it, unless that is None.

    Operands come before their users, and the rule also sees the ops that it has built.
    """
    for function in programs(module):
        pending = ops_in(function.body)[::-1]
        while pending:
            op = pending.pop()
            if isinstance(op, kind) and op.parent is not None:
                builder = _Recorder(op)
                if (new := rule(builder, op)) is not None:
                    replace(op, [new] if isinstance(new, SSAValue) else new)
                    _erase_if_unused(builder.inserted)
                    pending += reversed(builder.inserted)


def replace(op: Op, values: Sequence[SSAValue]) -> None:
    """Erases `op`, whose results become `values`, and the ops that only it used."""
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(new)
        if new.name_hint is None:
            new.name_hint = old.name_hint
    sources = [operand.owner for operand in op.operands]
    erase(op)
    _erase_if_unused(sources)


def erase(op: Operation) -> None:
    assert op.parent is not None
    op.parent.erase_op(op)


def erase_unused(function: FuncOp) -> None:
    _erase_if_unused(function.body.ops)


def _erase_if_unused(candidates: Iterable[object]) -> None:
    pending = list(candidates)
    while pending:
        op = pending.pop()
        if not isinstance(op, TensorOp) or op.parent is None:
            continue
        if all(result.first_use is None for result in op.results):
            pending += [operand.owner for operand in op.operands]
            erase(op)
