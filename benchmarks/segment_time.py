"""Time the clean-up passes and `segment` on long programs, to show that both are about linear.

    python segment_time.py [--ops 500,5000]

Times are CPU time, and need no GPU. Each program is made of layers, as many as reach that many ops.
"""

import argparse
import time

import numpy as np

from fuser.dialects.dtypes import F32
from fuser.dialects.op import walk
from fuser.dialects.tensor.host import CallOp, KernelOp, entry_point
from fuser.dialects.types import Array
from fuser.pipelines.pipeline import Pipeline
from fuser.tracing import Spec, trace

ROWS, WIDTH = 4096, 1024


def chain(x, w, layers):
    """Elementwise ops only, each on the result of the last."""
    for i in range(layers):
        x = np.tanh(x * (i + 2) + w[0])
    return x


def blocks(x, w, layers):
    """The layers of a model: a norm, a matmul, a softmax and a residual."""
    for _ in range(layers):
        h = (x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)) @ w
        e = np.exp(h - h.max(-1, keepdims=True))
        x = x + e / e.sum(-1, keepdims=True)
    return x


def siblings(x, w, layers):
    """Many results from one array."""
    return [np.maximum(x, i).sum(i % 2) for i in range(layers)]


def unlike(x, w, layers):
    """Row and column reductions in turn, with no two layers of one shape."""
    for i in range(layers):
        x = (x - x.mean(i % 2, keepdims=True))[1:]
    return x


def program(fn, ops):
    def build(layers):
        specs = [Spec(Array.of([ROWS, WIDTH], F32)), Spec(Array.of([WIDTH, WIDTH], F32))]
        return trace(fn, [*specs, layers]).module

    return build(round(10 * ops / len(entry_point(build(10)).body.ops)))


def seconds(passes, module):
    pipeline = Pipeline.parse(passes)
    began = time.process_time()
    pipeline.run(module)
    return time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ops", default="500,5000", help="the sizes of the programs")
    sizes = [int(size) for size in parser.parse_args().ops.split(",")]
    print("program     ops  clean-up  segment  per op  launches  kernels")
    for fn in (chain, blocks, siblings, unlike):
        for size in sizes:
            module = program(fn, size)
            ops = len(entry_point(module).body.ops)
            clean_up, segment = seconds("clean-up", module), seconds("segment", module)
            print(
                f"{fn.__name__:9} {ops:5} {clean_up:7.2f} s {segment:6.2f} s "
                f"{segment / ops * 1e6:4.0f} us {len(walk(module, CallOp)):9} "
                f"{len(walk(module, KernelOp)):8}",
                flush=True,
            )


if __name__ == "__main__":
    main()
