"""The NumPy spelling of each benchmark computes what its PyTorch original does."""

import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_close
from support.interpreting import Interpreted

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
WORKLOADS = runpy.run_path(str(BENCHMARKS / "workloads.py"))["WORKLOADS"]
NUMPY = runpy.run_path(str(BENCHMARKS / "numpy_workloads.py"))


def small(extent):
    """Keeps the parity, and the 32 groups of the group norm's 512 channels."""
    return extent if extent <= 2 else 64 if extent == 512 else 4 + 2 * (extent % 7) + extent % 2


def to_numpy(tensor):
    return tensor.double().numpy().astype(str(tensor.dtype).removeprefix("torch."))


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_it_matches_the_original(workload):
    torch.manual_seed(0)
    tensors = [
        dataclasses.replace(a, shape=tuple(map(small, a.shape)), below=small(a.below)).make("cpu")
        for a in workload.args
    ]
    arrays = [to_numpy(tensor) for tensor in tensors]
    results = as_tuple(Interpreted(NUMPY[workload.fn.__name__], *arrays)(*arrays))
    for actual, original in zip(results, as_tuple(workload.fn(*tensors)), strict=True):
        expected = to_numpy(original)
        assert actual.dtype == expected.dtype
        assert_close(actual, expected.astype(np.float64), reduction=64)
