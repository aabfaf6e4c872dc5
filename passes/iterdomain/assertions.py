"""The last step of `lower-to-kernel`: an array that is only checked is asserted, and not stored.

Up to here a check is an ordinary result, so it is fused and guarded like one.

    kernel.store %v to %ok[i]                           kernel.assert %v else "out of range"
    tensor.return (%y, %ok) checks ["out of range"]     tensor.return (%y)
"""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fuser.dialects.kernel.control import AssertOp, FuncOp
from fuser.dialects.kernel.memory import StoreOp
from fuser.dialects.navigation import block_of, users
from fuser.dialects.op import walk
from fuser.dialects.tensor import host


def assert_checks(module: ModuleOp) -> None:
    for returned in walk(module, host.ReturnOp):
        checked = dict(zip(returned.conditions, returned.checks, strict=True))
        if not checked:
            continue
        returned.drop_checks(checked)
        made: dict[tuple[str, object, object], str] = {}
        for call in walk(module, host.CallOp):
            messages = {at: checked[x] for at, x in enumerate(call.args) if x in checked}
            if not messages:
                continue
            private = tuple(at for at in messages if users(call.args[at]) == [call])
            key = (call.callee, tuple(messages.items()), private)
            if key not in made:
                made[key] = _asserting_copy(module, call.callee, messages, private)
            call.callee = made[key]
            call.operands = [x for at, x in enumerate(call.args) if at not in private]
        _free_or_drop(list(checked), returned)
        called = {call.callee for call in walk(module, host.CallOp)}
        for name, *_ in made:
            if name not in called and (unused := host.functions(module).get(name)):
                block_of(unused).erase_op(unused)


def _asserting_copy(
    module: ModuleOp, name: str, messages: dict[int, str], private: tuple[int, ...]
) -> str:
    """Adds a kernel that asserts what it stores in the arguments of `messages`, and names it.

    It lacks the `private` ones, which nothing else uses.
    """
    functions = host.functions(module)
    kernel = functions[name].clone()
    assert isinstance(kernel, FuncOp)
    while kernel.sym_name in functions:
        kernel.sym_name += "_checked"
    block_of(functions[name]).insert_op_after(kernel, functions[name])
    for at, message in sorted(messages.items(), reverse=True):
        argument = kernel.body.args[at]
        for store in users(argument):
            if isinstance(store, StoreOp):
                block_of(store).insert_op_before(assertion := AssertOp(store.value, message), store)
                assertion.location = store.location
                if at in private:
                    block_of(store).erase_op(store)
        if at in private:
            kernel.body.erase_arg(argument)
    return kernel.sym_name


def _free_or_drop(buffers: list[SSAValue], returned: host.ReturnOp) -> None:
    for buffer in buffers:
        if isinstance(empty := buffer.owner, host.EmptyOp) and buffer not in returned.values:
            if buffer.first_use is None:
                block_of(empty).erase_op(empty)
            else:
                block_of(returned).insert_op_before(host.FreeOp(buffer), returned)
