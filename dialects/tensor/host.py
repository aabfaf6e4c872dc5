"""The outline of a program: symbols, functions, and the host code that calls kernels.

A front end makes one `tensor.func` of pure ops. `segment` moves those into `tensor.kernel`s, and
leaves a `tensor.func` that only allocates, calls, frees and returns. Later passes lower kernels.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import OpTraits, SSAValue
from xdsl.parser import Parser
from xdsl.traits import IsolatedFromAbove, NoTerminator

from fuser.dialects.dtypes import ATOMIC_OPS, ATOMIC_TYPES, BOOL, combines
from fuser.dialects.errors import IRError
from fuser.dialects.fields import EXPRS, INT, INTS, TEXT, Kind, many, one_of
from fuser.dialects.index import Var, symbol
from fuser.dialects.index.parse import declare
from fuser.dialects.op import Body, Op, Operand, Operands, Prop, ops_in
from fuser.dialects.tensor.compute import check_indices
from fuser.dialects.types import Array, array_of


def _parse_symbol(parser: Parser) -> Var:
    name = parser.parse_identifier()
    if re.fullmatch(r"rank|[bt]id\.[xyz]", name):
        parser.raise_error(f"every kernel has a variable `{name}`; give the symbol another name")
    parser.parse_keyword("in")
    ends = INTS.parse(parser)
    if len(ends) != 2 or not 0 <= ends[0] <= ends[1]:
        parser.raise_error("a symbol's range is [lowest, highest], from 0 up")
    hint = INT.parse(parser) if parser.parse_optional_keyword("hint") else None
    return declare(parser, symbol(name, ends[0], ends[1], hint))


def _spell_name(name: str) -> str:
    return f"@{name}" if name.isascii() and name.isidentifier() else f"@{TEXT.spell(name)}"


NAME: Kind[str] = Kind(lambda parser: parser.parse_symbol_name().data, _spell_name).of_type(
    str, "a name"
)
SYMBOL: Kind[Var] = Kind(
    _parse_symbol, lambda v: f"{v} in [{v.lo}, {v.hi}] hint {v.hint}", "declares"
).of_type(Var, "a symbol")


class SymbolOp(Op):
    """Declares a size or stride that each call supplies, its range, and a typical value."""

    name = "tensor.symbol"
    syntax = "$var"
    var = Prop(SYMBOL)


class Function(Op):
    """What functions of all levels have: a name, and a body whose arguments are arrays."""

    traits = OpTraits(lambda: (NoTerminator(), IsolatedFromAbove()))  # Each names values afresh.
    syntax = "$sym_name$arguments $body"
    sym_name = Prop(NAME)
    body = Body()

    def verify_(self) -> None:
        self.check(isinstance(self.parent_op(), ModuleOp), "belongs directly in the module")
        for argument in self.body.args:
            memory = array_of(argument).memory
            self.check(memory in ("global", "value"), f"an argument cannot be in {memory} memory")


class FuncOp(Function):
    """The entry point. Reads see its arguments as they were at entry, whatever it writes."""

    name = "tensor.func"

    @property
    def terminator(self) -> ReturnOp:
        last = self.body.last_op
        if not isinstance(last, ReturnOp):
            raise IRError("tensor.func must end in tensor.return", self.where)
        return last

    def verify_(self) -> None:
        super().verify_()
        self.check(self.terminator.parent is self.body, "must end in tensor.return")
        freed: set[SSAValue] = set()
        for op in ops_in(self.body):
            op.check(freed.isdisjoint(op.operands), "uses an array after its tensor.free")
            if isinstance(op, FreeOp):
                freed.add(op.array)


class KernelOp(Function):
    """One fusion: pure ops, and `tensor.write`s of their results into arguments."""

    name = "tensor.kernel"


class WriteOp(Op):
    """Stores a value in an argument; with indices, element p goes to `target[i0[p], i1[p], ...]`.

    Indices are i64 arrays of the value's shape, and one out of range stores nothing. Where indices
    repeat, any one value is stored, unless `combine` merges all with the old one, in any order.
    """

    name = "tensor.write"
    syntax = "$value to $target{ at$indices}{ combine $combine}"
    value = Operand("array")
    target = Operand("array")
    indices = Operands("array")
    combine = Prop(one_of(ATOMIC_OPS), "")

    def verify_(self) -> None:
        value, target = array_of(self.value), array_of(self.target)
        self.check(self.target.owner is self.parent, "the target must be an argument")
        self.check(target.memory == "global", "the target must be in global memory")
        self.check(value.dtype is target.dtype, f"cannot store {value.dtype} in {target.dtype}")
        self.check(not self.combine or combines(self.combine, target.dtype), ATOMIC_TYPES)
        self.check(not self.combine or self.indices, "combines only at indices")
        if self.indices:
            check_indices(self, self.indices, target.rank, value.shape)
        else:
            self.check(value.shape == target.shape, f"cannot store <{value}> in <{target}>")


class ReturnOp(Op):
    """Returns values. `layouts` gives each one's strides; `[]` or none at all means row-major.

    The last values, one for each message in `checks`, are no results. They are arrays of bools, and
    the program fails with that message if an element is false.
    """

    name = "tensor.return"
    syntax = "$values{ strides $layouts}{ checks $checks}"
    values = Operands("array")
    layouts = Prop(dataclasses.replace(many(EXPRS), role=""), ())
    checks = Prop(many(TEXT), ())

    @property
    def conditions(self) -> tuple[SSAValue, ...]:
        """The values that belong to `checks`."""
        return self.values[len(self.values) - len(self.checks) :]

    def drop_checks(self, dropped: Collection[SSAValue]) -> None:
        """Removes the checks of these conditions."""
        first = len(self.values) - len(self.checks)
        kept = [i for i, value in enumerate(self.values) if i < first or value not in dropped]
        self.checks = tuple(self.checks[i - first] for i in kept[first:])
        self.layouts = self.layouts and tuple(self.layouts[i] for i in kept)
        self.operands = [self.values[i] for i in kept]

    def array(self, position: int) -> Array:
        """The type, with its layout, of what the caller gets."""
        value = array_of(self.values[position])
        strides = self.layouts[position] if self.layouts else ()
        return Array.of(value.shape, value.dtype, strides or None)

    def verify_(self) -> None:
        self.check(isinstance(self.parent_op(), FuncOp), "belongs in tensor.func")
        self.check(self.next_op is None, "must come last")
        self.check(len(self.layouts) in (0, len(self.values)), "needs strides for all or none")
        self.check(len(self.checks) <= len(self.values), "needs a value for each check")
        self.check(all(array_of(x).dtype is BOOL for x in self.conditions), "checks arrays of i1")
        for value, strides in zip(self.values, self.layouts, strict=False):
            self.check(len(strides) in (0, array_of(value).rank), "needs a stride for each axis")


class EmptyOp(Op):
    """Allocates an array, with the layout of its type."""

    name = "tensor.empty"
    syntax = ": $type"

    def verify_(self) -> None:
        self.check(array_of(self.result).memory == "global", "allocates global memory only")


class CallOp(Op):
    """Launches a kernel, which reads and writes the arrays that it is given."""

    name = "tensor.call"
    syntax = "$callee$args"
    callee = Prop(NAME)
    args = Operands("array")


class FreeOp(Op):
    """Releases an array after its last use."""

    name = "tensor.free"
    syntax = "$array"
    array = Operand("array")


def functions(module: ModuleOp) -> dict[str, Function]:
    return {op.sym_name: op for op in ops_in(module.body.block) if isinstance(op, Function)}


def entry_point(module: ModuleOp) -> FuncOp:
    found = [op for op in module.body.block.ops if isinstance(op, FuncOp)]
    if len(found) != 1:
        raise IRError(f"a program has one tensor.func, and this has {len(found)}")
    return found[0]


OPS: list[type[Op]] = [SymbolOp, FuncOp, KernelOp, WriteOp, ReturnOp, EmptyOp, CallOp, FreeOp]
