"""What a newcomer gets wrong first is answered with what to write instead."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import fuser
from fuser.backend_cuda import print_module
from fuser.dialects.module import parse, to_text

PROGRAM = """tensor.func @f(%x: !tensor.array<[4], f32>) {
  %y = tensor.map exp(%x)
  tensor.return (%y)
"""


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda: fuser.Simulator("sm_80"), r"Simulator\(arch='sm_80'\)"),
        (lambda: fuser.jit(np.exp, schedule=fuser.MatmulSchedule), r"write MatmulSchedule\(\)"),
        (lambda: fuser.jit(torch.relu, device="sim")(np.ones(2)), "use torch.compile"),
        (lambda: fuser.jit(np.dot, tf32=True, schedule=print), r"MatmulSchedule\(tf32=True\)"),
        (lambda: fuser.jit(lambda x: max(x, 0), device="sim")(np.ones(1)), "np.maximum"),
        (lambda: parse(PROGRAM), "a closing `}` is missing"),
        (lambda: fuser.Simulator(0, "sm_80"), r"Simulator\(arch='sm_80'\)"),
        (lambda: fuser.Simulator(seed=None), "the seed must be an int"),
        (lambda: fuser.Pipeline(["cse"]), "use Pipeline.parse"),
        (lambda: fuser.Pipeline.default().run(PROGRAM), "fuser.parse makes one"),
        (lambda: parse(Path("f.mlir")), "read_text"),
        (lambda: print_module(parse(PROGRAM + "}")), "add --default"),
    ],
)
def test_the_error_says_what_to_write(mistake, remedy):
    with pytest.raises(fuser.FuserError, match=remedy):
        mistake()


@pytest.mark.parametrize(
    ("old", "new", "remedy"),
    [
        ("(%y)", "%y", "at `%y`; the syntax is `tensor.return ($values)"),
        ("exp(%x)", "exp(%x) : f32", "expected an op, at `:`"),
        ("exp(%x)", "exp(%x) # why", "a comment starts with `//`"),
        ("exp", "expp", "did you mean `exp`"),
        ("tensor.map", "tensor.nap", "did you mean `tensor.map`"),
        ("map exp(%x)", "constant 1e-6 : f32", "needs a point, as in 1.0e-6"),
        ("%y", "%größe", "a name is ASCII"),
        ("[4]", "[n]", "tensor.symbol n in"),
        ("[4]", "[8 / 2]", "a floordiv b"),
        ("[4]", "[9 % 5]", "a mod b"),
        ("tensor.func", "tensor.symbol rank in [1, 9] tensor.func", "another name"),
        ("map exp(%x)", "iota 4 %z = tensor.pad %y before [1] after [0] with nan", "no integer"),
        (PROGRAM + "}", "// nothing", "the text holds no op"),
    ],
)
def test_an_error_in_ir_text_says_what_to_write(old, new, remedy):
    with pytest.raises(fuser.FuserError, match=re.escape(remedy)):
        parse((PROGRAM + "}").replace(old, new))


@pytest.mark.parametrize(
    "habit", [lambda x: x.size(0), lambda x: x.sum(dim=0), lambda x: x.astype(torch.half)]
)
def test_a_habit_from_pytorch_is_pointed_out(habit):
    with pytest.raises((TypeError, fuser.TraceError), match="is NumPy code"):
        fuser.jit(habit, device="sim")(np.ones(2))


def test_a_variable_may_have_the_name_of_a_function_of_indices():
    text = "tensor.symbol max in [1, 9]\n" + PROGRAM.replace("[4]", "[max(max, 4)]") + "}"
    assert "[max(4, max)]" in to_text(parse(text))


def test_a_closed_over_tensor_still_works_with_operators():
    weights = torch.arange(3.0)
    fused = fuser.jit(
        lambda x: weights * x - weights / x + (weights < x) + weights @ x, device="sim"
    )
    assert fused(torch.ones(3)).tolist() == [4, 3, 3]
