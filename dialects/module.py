"""Whole modules: reading them from text, printing them, and verifying what spans several ops."""

from __future__ import annotations

import functools
import io

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.printer import Printer

from fuser.dialects.errors import IRError
from fuser.dialects.index import Var
from fuser.dialects.iterdomain import IterDomain
from fuser.dialects.kernel import Kernel
from fuser.dialects.op import Op, walk
from fuser.dialects.parser import IRParser
from fuser.dialects.scalar import Scalar
from fuser.dialects.tensor import Tensor
from fuser.dialects.tensor.host import CallOp, functions
from fuser.dialects.types import ArrayType, array_of

DIALECTS = (Tensor, IterDomain, Kernel, Scalar)


@functools.cache
def context() -> Context:
    ctx = Context()
    for dialect in (Builtin, *DIALECTS):
        ctx.load_dialect(dialect)
    return ctx


def parse(text: str, name: str = "<text>", first_line: int = 1) -> ModuleOp:
    """Reads and verifies a module. For errors, `text` starts at `first_line` of file `name`."""
    module = IRParser(context(), text.removeprefix("\ufeff"), name, first_line).read()
    verify(module)
    return module


def to_text(module: ModuleOp) -> str:
    stream = io.StringIO()
    Printer(stream).print_op(module)
    return stream.getvalue() + "\n"


def verify(module: ModuleOp) -> None:
    """Checks each op, that values and index variables are in scope, and that calls fit."""
    _verify_block(module.body.block, set(), {})
    callees = functions(module)
    for call in walk(module, CallOp):
        call.check(call.callee in callees, f"there is no function @{call.callee}")
        wanted = callees[call.callee].body.args
        fits = [array_of(a) for a in call.args] == [array_of(a) for a in wanted]
        call.check(fits, f"the arguments do not have the types that @{call.callee} takes")


def _verify_block(block: Block, values: set[SSAValue], variables: dict[str, Var]) -> None:
    values, variables = values | set(block.args), dict(variables)
    for op in block.ops:
        if not isinstance(op, Op):
            raise IRError(f"{op.name} is not an op of fuser")
        try:
            op.verify_()
        except IRError as error:
            raise IRError(error.message, error.where or op.where) from None
        op.check(values.issuperset(op.operands), "uses a value that is not defined before it")
        declared = {v.name: v for v in op.declares()}
        arguments = [arg for region in op.regions for arg in region.block.args]
        arrays = [v.type.data for v in (*op.results, *arguments) if isinstance(v.type, ArrayType)]
        used = [*op.exprs(), *(v.extent for v in declared.values() if v.extent is not None)]
        for e in used + [e for array in arrays for e in (*array.shape, *array.strides)]:
            for v in e.vars:
                op.check(variables.get(v.name) is v, f"`{v}` is not in scope")
        for region in op.regions:
            _verify_block(region.block, values, variables | declared)
        if not op.regions:
            variables |= declared
        values.update(op.results)
