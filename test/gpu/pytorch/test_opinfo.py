"""A few of PyTorch's OpInfo samples for each of a few ops: values, strides and gradients.

`--examples N` takes N ops. `benchmarks/opinfo.py` runs them all, in many processes.
"""

import random
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "benchmarks/opinfo.py"
OPS = """copysign clamp index_put slice_scatter index_copy scatter gather where var_mean cumsum
nn.functional.nll_loss nn.functional.layer_norm masked_fill atan2 lerp addcmul amax roll"""


def test_samples_are_eagers(examples):
    names = OPS.split()
    chosen = ",".join(random.Random(0).sample(names, min(len(examples(3)), len(names))))
    options = ["--only", chosen, "--samples", "3", "--types", "float32", "--backward"]
    done = subprocess.run([sys.executable, SCRIPT, *options], capture_output=True, text=True)
    assert done.returncode == 0 and not done.stdout.startswith("0 right"), done.stdout + done.stderr
