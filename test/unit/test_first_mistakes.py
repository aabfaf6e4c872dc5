"""What a newcomer gets wrong first is answered with what to write instead."""

import numpy as np
import pytest
import torch

import fuser
from fuser.backend_cuda import print_module
from fuser.dialects.module import parse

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
        (lambda: parse(PROGRAM), "a closing `}` is missing"),
        (lambda: print_module(parse(PROGRAM + "}")), "add --default"),
    ],
)
def test_the_error_says_what_to_write(mistake, remedy):
    with pytest.raises(fuser.FuserError, match=remedy):
        mistake()


def test_a_closed_over_tensor_still_works_with_operators():
    weights = torch.arange(3.0)
    fused = fuser.jit(
        lambda x: weights * x - weights / x + (weights < x) + weights @ x, device="sim"
    )
    assert fused(torch.ones(3)).tolist() == [4, 3, 3]
