"""Time matmul schedules against eager PyTorch, which is cuBLAS and separate kernels for the rest.

    python matmul_sweep.py [CASE [PLAN ...] ...]

A case is a matmul workload's name, or FUNCTION:MxNxK such as matmul_tn:4096x64x16384. It may be
followed by plans: `nt_4096 'tile=(128,128,64),stages=5'`. Each case is run with the heuristic's
plan and with those given. Two plans are special: `arch="sm_80"` runs the code for that GPU, and
`manual="by_hand"` takes that schedule from docs/matmul.md.

The method is that of compare.py. Other processes compile the plans side by side, and leave them in
the disk cache.
"""

from __future__ import annotations

import argparse
import ast
import multiprocessing
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import compare
import numpy_workloads
import torch
import workloads
from xdsl.passes import ModulePass

import fuser
from fuser.dialects.target import TARGETS, Target, set_target
from fuser.runtime.compile import find_device

NAMED = {w.name: w for w in workloads.WORKLOADS if w.family == "matmul"}


def workload(case: str) -> workloads.Workload:
    if case in NAMED:
        return NAMED[case]
    name, _, sizes = case.partition(":")
    m, n, k = map(int, sizes.split("x"))
    extra = {"linear_gelu": [workloads.t(n)], "linear_residual": [workloads.t(m, n)]}
    return workloads._matmul(case, getattr(workloads, name), m, n, k, *extra.get(name, ()))


@dataclass(frozen=True)
class Retarget(ModulePass):
    name = "retarget"
    target: Target

    def apply(self, ctx, module) -> None:
        set_target(module, self.target)


def from_the_manual(name: str):
    page = (Path(__file__).parents[1] / "docs" / "matmul.md").read_text()
    exec(re.search(rf"^def {name}\(.*?\n\n\n", page, re.DOTALL | re.MULTILINE)[0], found := {})
    return found[name]


def jitted(case: str, plan: str):
    keywords = ast.parse(f"plan({plan})", mode="eval").body.keywords
    fields = {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
    fn = getattr(numpy_workloads, workload(case).fn.__name__)
    if "arch" in fields:
        own = find_device("cuda").target
        other = replace(TARGETS[fields["arch"]], multiprocessors=own.multiprocessors)
        passes = Retarget(other), *fuser.Pipeline.default().passes, Retarget(own)
        return fuser.jit(fn, pipeline=fuser.Pipeline(passes))
    if "manual" in fields:
        return fuser.jit(fn, schedule=from_the_manual(fields["manual"]))
    return fuser.jit(fn, schedule=fuser.MatmulSchedule(**fields) if plan else None)


def build(case: str, plan: str) -> str:
    """Compiles a plan and runs it once. Returns what went wrong, if anything did."""
    try:
        jitted(case, plan)(*(arg.make("cuda") for arg in workload(case).args))
        torch.cuda.synchronize()
    except fuser.FuserError as error:
        return str(error)
    return ""


def measure(case: str, plans: list[str]) -> None:
    work = workload(case)
    inputs = [arg.make("cuda") for arg in work.args]
    want = work.fn(*(x.float() for x in inputs))
    more = max(2, min(compare.COLD_BYTES // sum(x.nbytes for x in inputs), 20))
    input_sets = [inputs] + [[arg.make("cuda") for arg in work.args] for _ in range(more)]
    functions = {"eager": work.fn} | {plan: jitted(case, plan) for plan in plans}
    right = {name: compare.is_right(fn(*inputs), want) for name, fn in functions.items()}
    captured = {name: compare.capture(fn, input_sets) for name, fn in functions.items()}
    times = compare.replay_us({name: pair[0] for name, pair in captured.items()}, len(input_sets))
    print(case)
    for name, us in times.items():
        figures = f"{us:8.1f} us {work.flops / us / 1e6:4.0f} TFLOP/s {times['eager'] / us:5.2f}x"
        print(f"  {figures}  {name or 'heuristic'}{'' if right[name] else '  WRONG'}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", default=list(NAMED), metavar="CASE|PLAN")
    jobs: list[tuple[str, str]] = []
    for word in parser.parse_args().words:
        jobs.append((jobs[-1][0], word) if "=" in word else (word, ""))
    with multiprocessing.get_context("fork").Pool(min(os.cpu_count(), len(jobs), 16)) as pool:
        problems = pool.starmap(build, jobs, chunksize=1)
    print(torch.cuda.get_device_name())
    plans: dict[str, list[str]] = {}
    for (case, plan), problem in zip(jobs, problems, strict=True):
        if problem:
            print(f"{case} {plan}: {problem}")
        else:
            plans.setdefault(case, []).append(plan)
    for case, good in plans.items():
        measure(case, good)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
