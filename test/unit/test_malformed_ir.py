"""Bad IR text gives a diagnostic with file and line, quickly, and never another exception."""

import random
import re
import sys
from pathlib import Path

import pytest

from fuser.dialects import limits
from fuser.dialects.dtypes import F32
from fuser.dialects.errors import IRError
from fuser.dialects.module import parse, to_text, verify
from fuser.dialects.op import Op, Prop, walk
from fuser.dialects.tensor.builder import Builder
from fuser.dialects.types import Array
from fuser.pipelines.pipeline import Pipeline
from fuser.tools import opt

LIT = Path(__file__).parents[1] / "lit"
SOFTMAX = Path(__file__).parents[2] / "examples/softmax.mlir"
TOKEN = re.compile(r"[%@!#]?[\w.]+|\s+|.")
ODD = ["0", "-1", "99999999999999999999", "1.5", "nan", "true", '"', "\\", "\0", "é", "^bb0:", "{}"]


def corpus():
    """Each part of each dialect test, without its comments."""
    files = sorted((LIT / "dialects").rglob("*.mlir"))
    parts = [part for file in files for part in file.read_text().split("// -----")]
    return [re.sub(r" *//.*\n", "", part) for part in parts]


def mutate(rng, text):
    tokens = TOKEN.findall(text)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(tokens))
        alike = [token for token in tokens if token[:1] == tokens[at][:1] or token.isdigit()]
        repeated = "".join(tokens[at : at + rng.randrange(12)]) * 2
        tokens[at] = rng.choice(["", repeated, *map(rng.choice, (tokens, alike, alike, ODD))])
    return "".join(tokens[: rng.randrange(len(tokens))] if rng.random() < 0.05 else tokens)


def test_mutated_text_is_refused_with_a_line_or_survives_a_round_trip(examples):
    texts = corpus()
    for seed in examples(300):
        rng = random.Random(seed)
        text = mutate(rng, *rng.choices(texts, [len(text) ** 0.5 for text in texts]))
        try:
            printed = to_text(parse(text, "m.mlir"))
        except IRError as error:
            file, _, line = error.where.partition(":")
            assert file == "m.mlir" and 1 <= int(line) <= text.count("\n") + 1, (seed, error)
        else:
            assert to_text(parse(printed)) == printed, seed


@pytest.mark.parametrize("level", ["clean-up", "to-iterdomain", "to-kernel"])
def test_mutated_programs_compile_or_get_a_diagnostic(
    level, examples, tmp_path, monkeypatch, capsys
):
    """Only numbers change, so that most get past the parser and into the passes."""
    text = to_text(Pipeline.parse(level).run(parse(SOFTMAX.read_text())))
    numbers, file = list(re.finditer(r"(?<![\w%])\d+\b", text)), tmp_path / "m.mlir"
    monkeypatch.setattr(sys, "argv", ["fuser-opt", str(file), "-t", "cuda"])
    for seed in examples(10):
        rng = random.Random(seed)
        old, new = rng.choice(numbers), rng.choice(["0", "1", "3", "100000", "4294967296"])
        file.write_text(text[: old.start()] + new + text[old.end() :])
        status, (out, err) = opt.main(), capsys.readouterr()
        assert re.match(r".*m.mlir:\d+: error: ", err) if status else "__global__" in out, seed


@pytest.mark.parametrize(
    "fault",
    [
        "%y = tensor.map neg(%nothing)",
        "%y = tensor.reshape %x to [5]",
        "%y = tensor.constant nan : !tensor.array<[], i32>",
        "%y = tensor.cast %x to f33",
        "%y = tensor.map neg(%x) $",
    ],
)
def test_an_error_names_the_line_of_the_op(fault):
    text = (
        f"tensor.kernel @f(%x: !tensor.array<[4], f32>) {{\n\n{fault}\n\n\ntensor.write %x to %x }}"
    )
    with pytest.raises(IRError) as caught:
        parse(text, "f.mlir", first_line=10)
    assert caught.value.where == "f.mlir:12"


def in_kernel(body):
    return f"kernel.func @f() grid [9, 9, 9] block [8, 8, 8] {{\n{body}\n}}"


def index(text):
    return in_kernel(f"%i = scalar.index {text}")


TOO_BIG = {
    "at most 16777216 bytes": lambda: " " * (limits.MAX_TEXT + 1),
    "at most 100000 ops": lambda: in_kernel("kernel.barrier block\n" * limits.MAX_OPS),
    "at most 64 axes": lambda: f"tensor.kernel @f(%x: !tensor.array<{[1] * 65}, f32>) {{}}",
    "nest at most 64 deep": lambda: in_kernel("kernel.if true {" * 5000),
    "an index has 64 bits": lambda: index("tid.x * 4294967296 * 4294967296"),
    "a string is not closed": lambda: in_kernel('kernel.require true else "' + "long " * 99),
    "1 to 256 stages": lambda: in_kernel(
        "%s = kernel.alloc : !tensor.array<[1], f32, shared> stages 99999"
    ),
    "brackets nest": lambda: index("(" * 5000),
    "nested too deeply": lambda: index("- " * 5000 + "1"),
    "at most 64 factors": lambda: index("tid.x * " * 5000 + "1"),
    "at most 1024 terms": lambda: index("(tid.x + tid.y + tid.z + bid.x + bid.y) * " * 60 + "1"),
    "1024 terms": lambda: index("tid.x + " * 50000 + "1"),
}


@pytest.mark.parametrize("message", TOO_BIG)
def test_text_past_a_limit_is_refused(message):
    with pytest.raises(IRError, match=rf"^big:\d+: .*{message}"):
        parse(TOO_BIG[message](), "big")


def test_text_at_the_nesting_limit_is_read_and_printed():
    depth = limits.MAX_NESTING - 2
    text = to_text(parse(in_kernel("kernel.if tid.x < 3 {" * depth + "}" * depth)))
    assert to_text(parse(text)).count("kernel.if") == depth


def test_a_program_is_refused_while_it_is_built(monkeypatch):
    with pytest.raises(IRError, match="at most 64 axes"):
        Array.of([1] * 65, F32)
    monkeypatch.setattr("fuser.dialects.tensor.builder.MAX_OPS", 10)
    builder = Builder()
    with pytest.raises(IRError, match="at most 10 ops"):
        for _ in range(11):
            builder.constant(0, F32)


def with_buffer(body):
    buffer = "%x: !tensor.array<[64], f32>"
    return f"kernel.func @k({buffer}) grid [1, 1, 1] block [64, 1, 1] {{ {body} }}"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%v = kernel.shuffle %x xor 1", "`value` must be a scalar"),
        ("kernel.barrier block threads -32", "`threads` must be an integer from 0 up"),
        ("kernel.barrier block id 1 threads 128", "the block has 64"),
        ("kernel.barrier cluster threads 32", "no id or threads"),
        ("kernel.store %x to %x[0]", "`value` must be a scalar"),
        ("%v = scalar.constant nan : i32", "nan is no integer"),
        ("%r = kernel.alloc : !tensor.array<[4], f32, local> at 16", "only shared memory"),
    ],
)
def test_an_operand_or_a_property_that_makes_no_sense(body, message):
    with pytest.raises(IRError, match=message):
        parse(with_buffer(body))


def test_every_property_that_python_sets_is_verified():
    """No kind of property takes this object, so each op must refuse it in each of its own."""
    tried = set()
    for text in corpus():
        try:
            module = parse(text)
        except IRError:
            continue
        for op in walk(module, Op):
            for name, field in op.fields.items():
                if isinstance(field, Prop) and (type(op), name) not in tried:
                    tried.add((type(op), name))
                    old = getattr(op, name)
                    setattr(op, name, "grid" if name == "scope" else object())
                    with pytest.raises(IRError, match=f"`{name}` must be"):
                        verify(module)
                    setattr(op, name, old)
    assert len(tried) > 100
