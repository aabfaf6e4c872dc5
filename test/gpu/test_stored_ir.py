"""What a release printed after any pass still gives its values. `test/stored/` has the archives."""

import zipfile
from pathlib import Path

import numpy as np
import pytest

import fuser
from fuser.dialects.tensor.host import entry_point
from fuser.dialects.types import array_of
from fuser.runtime.compile import compile_module
from fuser.runtime.reference import Reference

ARCHIVE = zipfile.Path(Path(__file__).parents[1] / "stored/format_1.zip")


def arguments(module):
    """Small integers, whose sums are exact in any order."""
    arrays = map(array_of, entry_point(module).body.args)
    draw = np.random.default_rng(0)
    return [draw.integers(-2, 3, [int(n) for n in x.shape]).astype(x.dtype.numpy) for x in arrays]


@pytest.mark.parametrize("program", [folder.name for folder in ARCHIVE.iterdir()])
def test_the_passes_that_were_left_give_the_values(program, device):
    folder = ARCHIVE / program
    passes = (folder / "passes.txt").read_text().split()
    source = fuser.parse((folder / "00.mlir").read_text())
    reference = Reference(source, arguments(source), {})
    for file in folder.iterdir():
        left = passes[int(file.stem) :] if file.suffix == ".mlir" else ["manual-schedule"]
        if "manual-schedule" in left:
            continue
        module, pipeline = fuser.parse(file.read_text()), fuser.Pipeline.parse(",".join(left))
        given = arguments(source)
        if program.startswith("racing") and "lower-tma" not in left:
            with pytest.raises(fuser.SanitizerError, match="missing proxy fence"):
                compile_module(module, "sim", pipeline)(*given)
        else:
            results = compile_module(module, device, pipeline)(*given)
            assert not reference.mismatch(given, results), file.name
