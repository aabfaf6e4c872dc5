"""What a user of xDSL expects: the generic form, its own passes, and plugins."""

import subprocess
import sys

import numpy as np
import pytest
from support.attention import attend, distance, operands, scores
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination
from xdsl.transforms.dead_code_elimination import DeadCodeElimination

import fuser
from fuser.dialects.module import context, to_text
from fuser.runtime.compile import compile_module

ARGS = operands(np.random.default_rng(0), 1, 1, 1, 300, 300, 16, 16)


def causal(q, k, v):
    s = scores(q, k)
    return attend(np.where(distance(s) >= 0, s, -np.inf), v)


@pytest.fixture(scope="module")
def lowered():
    return fuser.jit(causal, device="sim").lower(*ARGS)


@pytest.mark.parametrize("level", ["tensor", "iterdomain", "kernel"])
def test_the_generic_form_round_trips(level, lowered):
    module = fuser.parse(lowered.ir(level))
    generic = to_text(module, generic=True)
    assert '"tensor.func"(' in generic and to_text(fuser.parse(generic)) == to_text(module)


@pytest.mark.parametrize("level", ["tensor", "iterdomain", "kernel"])
def test_its_cse_and_dce_keep_the_values(level, lowered):
    module = fuser.parse(lowered.ir(level))
    CommonSubexpressionElimination().apply(context(), module)
    DeadCodeElimination().apply(context(), module)
    rest = {"tensor": "default", "iterdomain": "lower-to-kernel,finish", "kernel": ""}[level]
    (got,) = compile_module(module, "sim", fuser.Pipeline.parse(rest))(*ARGS)
    np.testing.assert_array_equal(got, fuser.jit(causal, device="sim")(*ARGS))


def test_a_loaded_file_adds_ops_and_passes(tmp_path):
    (tmp_path / "mine.py").write_text(
        """
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination
from xdsl.transforms.dead_code_elimination import DeadCodeElimination
from fuser.dialects.op import Op, Operand

class Shout(Op):
    name = "mine.shout"
    syntax = "$value"
    value = Operand()

class Merge(CommonSubexpressionElimination):
    name = "merge"
"""
    )
    text = """tensor.func @f(%x: !tensor.array<[4], f32>) {
      %a = tensor.map exp(%x)
      %b = tensor.map exp(%x)
      %unused = tensor.map sin(%x)
      mine.shout %b
      tensor.return (%a)
    }"""
    command = [
        sys.executable,
        "-m",
        "fuser.tools.opt",
        "--load",
        tmp_path / "mine.py",
        "-p",
        "merge,dce",
    ]
    printed = subprocess.run(command, input=text, text=True, capture_output=True, check=True).stdout
    assert printed.count("tensor.map") == 1 and "mine.shout %a" in printed
