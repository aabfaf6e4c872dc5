"""`fuser-opt` and `fuser-run`, called as from a shell but in this process."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from fuser.tools import opt, run

EXAMPLES = Path(__file__).parents[2] / "examples"
NEGATE = """tensor.symbol n in [1, 99] hint 4
tensor.func @f(%x: !tensor.array<[n, 3], bf16, strides [1, n], align 2>) {
  %y = tensor.map neg(%x)
  tensor.return (%y)
}
"""
TAKEN = """from xdsl.passes import ModulePass
class Mine(ModulePass):
    name = "cse"
"""


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    """Runs a command line beside `f.mlir` and the examples; gives its status and all it printed."""
    monkeypatch.chdir(tmp_path)
    Path("f.mlir").write_text(NEGATE)
    for example in EXAMPLES.glob("*.mlir"):
        Path(example.name).write_text(example.read_text())
    Path("taken.py").write_text(TAKEN)
    Path("former.py").write_text(TAKEN.replace("cse", "overlap-mma"))
    np.save("x.npy", np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16))
    np.save("wide.npy", np.zeros((2, 4), ml_dtypes.bfloat16))
    np.save("double.npy", np.zeros((2, 3)))

    def call(line):
        monkeypatch.setattr(sys, "argv", line.split())
        status = {"fuser-opt": opt, "fuser-run": run}[sys.argv[0]].main()
        return status, "".join(capsys.readouterr())

    return call


def test_run_takes_and_saves_arrays(shell):
    status, printed = shell("fuser-run f.mlir -o y.npz x.npy")
    assert (status, printed.splitlines()[0]) == (0, "result0: [2, 3] of bf16")
    assert np.load("y.npz")["result0"].view(ml_dtypes.bfloat16).tolist() == [
        [0, -1, -2],
        [-3, -4, -5],
    ]


def test_run_saves_an_argument_of_any_name(shell):
    updates = NEGATE.replace("tensor.return (%y)", "tensor.write %y to %x tensor.return ()")
    Path("update.mlir").write_text(updates.replace("%x", "%file"))
    assert shell("fuser-run update.mlir -o y.npz")[0] == 0
    assert list(np.load("y.npz")) == ["file"]


@pytest.mark.parametrize("level", ["segment", "to-iterdomain", "to-kernel", "default"])
def test_run_takes_ir_of_any_level(shell, level):
    assert shell(f"fuser-opt softmax.mlir --{level} -o lower.mlir") == (0, "")
    status, printed = shell("fuser-run lower.mlir --against softmax.mlir --symbol n=5")
    assert status == 0 and "[5, 256]" in printed and "match the float64 reference" in printed


def test_run_fails_where_the_results_are_wrong(shell):
    Path("other.mlir").write_text(NEGATE.replace("neg", "abs"))
    status, printed = shell("fuser-run f.mlir x.npy --against other.mlir")
    assert status == 1 and "result 0: 5 of 6 elements are off; at [0, 1] is -1" in printed


def test_the_reference_reads_the_bits_of_the_declared_type(shell):
    Path("bits.mlir").write_text(NEGATE.replace("neg", "to_bits"))
    assert shell("fuser-run bits.mlir --check")[0] == 0


def test_opt_prints_ptx_for_an_architecture(shell):
    assert ".target sm_80" in shell("fuser-opt race.mlir -t ptx --arch sm_80")[1]


def test_opt_prints_the_generic_form_between_passes_too(shell):
    printed = shell("fuser-opt f.mlir --cse --print-op-generic --print-between-passes")[1]
    assert printed.count('"tensor.map"') == 2


def test_opt_replays_a_reproducer(shell):
    Path("saved.mlir").write_text("// pipeline: segment{whole=true}\n" + NEGATE)
    assert "tensor.kernel" in shell("fuser-opt saved.mlir")[1]


def test_opt_rewrites_a_file_in_place_only_if_all_goes_well(shell):
    assert shell("fuser-opt f.mlir --segment -o f.mlir") == (0, "")
    assert "tensor.kernel" in Path("f.mlir").read_text()
    Path("bad.mlir").write_text("nonsense")
    assert shell("fuser-opt bad.mlir -o bad.mlir")[0] == 1
    assert Path("bad.mlir").read_text() == "nonsense"


def test_line_ends_comments_and_a_byte_order_mark_change_nothing(shell):
    Path("saved.mlir").write_bytes(("\ufeff" + NEGATE.replace("\n", " // größe\r\n\r\n")).encode())
    assert shell("fuser-opt saved.mlir") == shell("fuser-opt f.mlir")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fuser-opt missing.mlir", "missing.mlir: error: No such file"),
        ("fuser-opt x.npy", "x.npy:1: error: the text is not UTF-8"),
        ("fuser-opt f.mlir -p cze", "fuser-opt: error: there is no pass or pipeline `cze`"),
        ("fuser-opt f.mlir --cse -t cuda", "has no kernel.func"),
        ("fuser-opt f.mlir --segment -t cuda", "add --default"),
        ("fuser-opt f.mlir --csee", "did you mean `--cse`"),
        ("fuser-opt f.mlir --segment{whole=true}", "write -p 'segment{whole=true}'"),
        ("fuser-opt f.mlir -p segment{whole}", "it takes `segment{whole=false"),
        ("fuser-opt taken.py", "this is Python, not IR"),
        ("fuser-opt f.mlir --load taken.py", "defines `cse`, but that name is taken"),
        ("fuser-opt f.mlir --load former.py", "defines `overlap-mma`, but that name is taken"),
        ("fuser-opt f.mlir -o no/such.mlir", "no/such.mlir: error: No such file"),
        ("fuser-run f.mlir f.mlir", "f.mlir is no .npy file"),
        ("fuser-run f.mlir double.npy", "double.npy holds [2, 3] of float64"),
        ("fuser-run f.mlir wide.npy", "has shape [2, 4], not [2, 3]"),
        ("fuser-run f.mlir x.npy x.npy", "takes 1 arrays, not 2"),
        ("fuser-run f.mlir --symbol m=1", "a name from ['n']"),
        ("fuser-run f.mlir --symbol n=100", "outside [1, 99]"),
        ("fuser-run f.mlir --device tpu", "not 'tpu'"),
        ("fuser-run f.mlir --device cuda --count", "are for the simulator"),
        ("fuser-run race.mlir --check", "only tensor IR is a reference"),
        ("fuser-run race.mlir --device sim", "race.mlir:7: error: in @reverse, kernel.load: race"),
    ],
)
def test_bad_input_gets_one_line(shell, line, message):
    status, printed = shell(line)
    assert status == 1 and message in printed and printed.count("\n") == 1, printed
