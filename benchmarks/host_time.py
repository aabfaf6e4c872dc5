"""What fuser costs the host: a warm call, a first call, and a cold compile against a cache hit.

    python benchmarks/host_time.py

The function is an RMS norm of [16, 4096] in bfloat16. Calls are timed in short bursts that never
fill the GPU's queue, in alternation with `torch.add`. Each compile runs in a new process, with a
cache folder that the first finds empty. Without a GPU, only the compiles are timed.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

import fuser

SHAPE = (16, 4096)
BURST, ROUNDS = 200, 50


def rmsnorm(x, w):
    h = x.astype(np.float32)
    return (h / np.sqrt((h * h).mean(-1, keepdims=True) + 1e-6) * w).astype(x.dtype)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def compiles() -> dict[str, float]:
    """Seconds to import fuser, and to get binaries for a first program and for a second one."""
    began = time.perf_counter()
    from fuser.dialects.dtypes import BF16
    from fuser.dialects.target import DEFAULT_TARGET
    from fuser.dialects.types import Array
    from fuser.runtime.compile import build_module
    from fuser.tracing import Spec, trace

    def build(rows: int, length: int) -> object:
        specs = [Spec(Array.of(shape, BF16)) for shape in ((rows, length), (length,))]
        return build_module(trace(rmsnorm, specs).module, DEFAULT_TARGET).binaries

    return {
        "import": time.perf_counter() - began,
        "first program": seconds(lambda: build(*SHAPE)),
        "next program": seconds(lambda: build(4096, 1024)),
    }


def compare_compiles() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command, env = (
            [sys.executable, __file__, "--compile"],
            os.environ | {"XDG_CACHE_HOME": folder},
        )
        cold, hit = (json.loads(subprocess.check_output(command, env=env)) for _ in range(2))
    for name in cold:
        times = f"cold {cold[name] * 1e3:7.1f} ms, hit {hit[name] * 1e3:7.1f} ms"
        print(f"{name:14} {times}, {cold[name] / hit[name]:.0f}x")


def compare_calls() -> None:
    import torch

    x, w = (torch.randn(s, dtype=torch.bfloat16, device="cuda") for s in (SHAPE, SHAPE[1:]))
    fused = fuser.jit(rmsnorm)
    print(f"{'first call':14} {seconds(lambda: fused(x, w)) * 1e3:.0f} ms")

    def burst(fn: Callable) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(BURST):
            fn(x, w)
        return (time.perf_counter() - began) / BURST * 1e6

    for name, stream in (("warm call", None), ("on a stream", torch.cuda.Stream())):
        with torch.cuda.stream(stream):
            rounds = [(burst(fused), burst(torch.add)) for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:14} fuser {ours:.1f} us, torch.add {theirs:.1f} us, {ours / theirs:.2f}x")


def main() -> None:
    if sys.argv[1:] == ["--compile"]:
        print(json.dumps(compiles()))
        return
    from fuser.backend_cuda import driver

    compare_compiles()
    if driver.device_count():
        print(driver.device().name)
        with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
            compare_calls()


if __name__ == "__main__":
    main()
