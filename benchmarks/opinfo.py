"""Run PyTorch's own OpInfo samples through the backend, and count the outcomes.

    python opinfo.py [--processes 16] [--samples 3] [--seconds 100] [--backward] [--only NAME,...]

A GPU is used if there is one, else the simulator. One sample of every op and type comes first, then
a second and so on, until the time is up. Every other one has a column-major input. A sample is

- `right` or `wrong` if fuser ran some of it. Values, strides, arguments and, with `--backward`,
  gradients must be eager's. A float may also be as close to eager's float64 result as eager is,
  within a factor of 2;
- `left` if fuser took no op of it. Then the op's other samples of that type are skipped;
- `failed` if it raised, and does not with PyTorch's `aot_eager` backend; else `untraceable`.

Random ops and those that return unwritten memory are left out. This needs `expecttest`.
"""

from __future__ import annotations

import argparse
import copy
import functools
import json
import random
import subprocess
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

TYPES = "float32,bfloat16,int64,bool"
UNCOMPARABLE = ("empty", "resize", "jiterator", "sparse", "linalg.", "fft.", "_refs")


def is_close(got, want, exact) -> bool:
    import torch

    if not torch.is_tensor(want):
        return got == want or (got != got and want != want)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    got, want = got.to_dense(), want.to_dense()
    if want.is_complex():
        return is_close(*(torch.view_as_real(x.resolve_conj()) for x in (got, want)), lambda: None)
    if not want.is_floating_point():
        return torch.equal(got, want)
    tolerance = max(2 * torch.finfo(want.dtype).eps, 2e-5 if want.itemsize < 8 else 1e-9)
    got, want = got.double(), want.double()
    finite = want.nan_to_num(0, 0, 0).abs()
    slack = tolerance * (finite + finite.mean() + 1e-4)  # Terms near 1 may cancel to nearly 0.
    close = ((got - want).abs() <= slack) | (got == want) | (got.isnan() & want.isnan())
    if not close.all() and (wide := exact()) is not None and wide.shape == want.shape:
        error = (want - wide).nan_to_num(0, 0, 0).abs().max()
        close |= (got - wide).abs() <= 2 * error + slack
    return bool(close.all())


def strides(x) -> list[int]:
    dense = hasattr(x, "stride") and not x.is_sparse and x.numel()
    return [step for step, n in zip(x.stride(), x.shape, strict=True) if n > 1] if dense else []


def judge(op, sample, backward: bool, device: str, transposed: bool = False) -> tuple[str, str]:
    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only

    from fuser.torch_backend import backend, report

    def outcome(run: Callable, widen: bool = False) -> list:
        def fresh(x):
            y = copy.deepcopy(x.detach())
            return (y.double() if widen and y.is_floating_point() else y).requires_grad_(
                x.requires_grad
            )

        first = sample.input
        if transposed and torch.is_tensor(first) and first.ndim > 1 and not first.is_sparse:
            first = first.detach().mT.contiguous().mT.requires_grad_(first.requires_grad)
        args, kwargs = tree_map_only(torch.Tensor, fresh, ((first, *sample.args), sample.kwargs))
        results = tree_leaves(run(*args, **kwargs))
        inputs = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        losses = [x for x in results if getattr(x, "requires_grad", False)]
        if backward and losses:
            ramps = [torch.arange(x.numel(), device=x.device) % 11 / 4 - 1.125 for x in losses]
            torch.autograd.backward(
                losses, [r.view(x.shape).to(x.dtype) for r, x in zip(ramps, losses, strict=True)]
            )
        gradients = [
            torch.zeros_like(x) if x.grad is None else x.grad for x in inputs if x.requires_grad
        ]
        return [*results, *inputs, *(x.contiguous() for x in gradients)]

    def compiled(**choice) -> Callable:
        torch.compiler.reset()
        return torch.compile(
            lambda *args, **kwargs: op.op(*args, **kwargs), dynamic=False, **choice
        )

    def exact(i: int):
        try:
            return outcome(op.op, widen=True)[i].double()
        except Exception:
            return None

    try:
        want = outcome(op.op)
    except Exception:
        return "untraceable", ""
    try:
        with report() as seen:
            got = outcome(compiled(backend=backend, options={"device": device}))
    except Exception as error:
        try:
            outcome(compiled(backend="aot_eager_decomp_partition"))
        except Exception:
            return "untraceable", ""
        return "failed", f"{error!r:.300}"
    if not seen.fused:
        return "left", ""
    for i, (a, b) in enumerate(zip(got, want, strict=True)):
        if not is_close(a, b, lambda i=i: exact(i)):
            return "wrong", f"value {i}: {a!r:.150} instead of {b!r:.150}"
        if strides(a) != strides(b):
            return "wrong", f"value {i}: strides {a.stride()} instead of {b.stride()}"
    return "right", ""


def sweep(options: argparse.Namespace, deadline: float) -> Iterator[tuple[str, str, str]]:
    import torch

    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # The next import freezes such flags.
    from torch.testing._internal.common_methods_invocations import op_db

    device = "cuda" if torch.cuda.is_available() else "cpu"
    only = set(filter(None, options.only.split(",")))
    ops = [
        op
        for op in op_db
        if not any(part in op.name for part in UNCOMPARABLE) or "norm" in op.name
        if "wrapper_set_seed" not in getattr(getattr(op.op, "__code__", None), "co_names", ())
        if not only or op.name in only
    ]
    types = [getattr(torch, name) for name in options.types.split(",")]
    cases = [(op, dtype) for dtype in types for op in ops if op.supports_dtype(dtype, device)]
    cases = cases[options.shard :: options.processes]
    for turn in range(options.samples):
        for op, dtype in list(cases):
            if time.time() > deadline:
                return
            torch.manual_seed(0)
            grad = options.backward and dtype in op.supported_backward_dtypes(device)
            samples = list(
                op.sample_inputs(device, dtype, requires_grad=grad and op.supports_autograd)
            )
            order = random.Random(options.seed).sample(range(len(samples)), len(samples))
            if turn < len(order):
                place = "cuda" if device == "cuda" else "sim"
                transposed = (turn + options.seed) % 2 == 1
                verdict, detail = judge(op, samples[order[turn]], grad, place, transposed)
                yield verdict, op.full_name, f"{dtype} sample {order[turn]}: {detail}"
            if turn + 1 >= len(order) or verdict == "left":
                cases.remove((op, dtype))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--samples", type=int, default=3, help="for each op and type")
    parser.add_argument("--seconds", type=float, default=1e9)
    parser.add_argument("--types", default=TYPES)
    parser.add_argument("--only", default="")
    parser.add_argument("--seed", type=int, default=0, help="chooses among an op's samples")
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--shard", type=int, help="run one share, and print a line for each sample")
    options = parser.parse_args()
    if options.shard is not None:
        warnings.simplefilter("ignore")
        for line in sweep(options, time.time() + options.seconds):
            print(json.dumps(line), flush=True)
        return 0
    commands = ([sys.executable, *sys.argv, "--shard", str(i)] for i in range(options.processes))
    start = functools.partial(subprocess.run, stdout=subprocess.PIPE, text=True)
    with ThreadPoolExecutor(options.processes) as pool:
        workers = list(pool.map(start, commands))
    crashed = sum(worker.returncode != 0 for worker in workers)
    lines = [json.loads(x) for w in workers for x in w.stdout.splitlines() if x.startswith('["')]
    for verdict, name, detail in lines:
        if verdict in ("wrong", "failed"):
            print(f"{verdict.upper()} {name} {detail}")
    counts = Counter(verdict for verdict, *_ in lines)
    taken = {name for verdict, name, _ in lines if verdict in ("right", "wrong")}
    kinds = ("right", "wrong", "failed", "left", "untraceable")
    print(", ".join(f"{counts[kind]} {kind}" for kind in kinds), end="; ")
    print(f"fuser ran samples of {len(taken)} ops; {crashed} processes crashed")
    return int(counts["wrong"] + counts["failed"] + crashed > 0)


if __name__ == "__main__":
    sys.exit(main())
