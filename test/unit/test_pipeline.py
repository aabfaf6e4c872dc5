"""Building pipelines, and what becomes of a pass that fails."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from xdsl.passes import ModulePass

from fuser.dialects.errors import ArgumentError, IRError, ScheduleError
from fuser.dialects.module import FORMAT, parse, to_text
from fuser.dialects.op import walk
from fuser.dialects.tensor.compute import MapOp
from fuser.pipelines.pipeline import PassError, Pipeline
from fuser.pipelines.registry import pass_class

TEXT = """tensor.func @f(%x: !tensor.array<[4], f32>) {
  %a = tensor.map exp(%x)
  %b = tensor.map exp(%x)
  %c = tensor.map add(%a, %b)
  tensor.return (%c)
}"""


@dataclass(frozen=True)
class Rename(ModulePass):
    name = "rename"
    to: str

    def apply(self, ctx, op):
        walk(op, MapOp)[0].op = self.to


def test_a_pipeline_is_edited_and_printed():
    pipeline = Pipeline.parse("cse, segment{whole=true},cse")
    assert pipeline.passes[1].whole
    assert Pipeline.parse(str(pipeline)) == pipeline
    assert pipeline.without("cse").names == ["segment"]
    assert pipeline.insert_after("segment", Rename("log")).names[1:] == ["segment", "rename", "cse"]
    assert Pipeline.parse("to-kernel,finish") == Pipeline.default()


def test_a_pass_of_the_user_runs_in_its_place():
    module = Pipeline.parse("cse").insert_after("cse", Rename("log")).run(parse(TEXT))
    assert [op.op for op in walk(module, MapOp)] == ["log", "add"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pipeline.parse("segmnet"), "did you mean `segment`"),
        (lambda: Pipeline.parse("segment{"), "cannot read"),
        (lambda: Pipeline.parse("segment{half=true}"), "bad options"),
        (lambda: Pipeline.parse("segment{whole=3}"), "bad options"),
        (lambda: Pipeline.parse("default{x=1}"), "takes no options"),
        (lambda: Pipeline.parse("cse").without("segment"), "has no pass `segment`"),
        (lambda: Pipeline.parse("cse").insert_after("cse", Rename), "an instance of"),
    ],
)
def test_a_bad_pipeline_is_refused(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()


def test_a_crash_names_the_pass_and_is_replayed(monkeypatch):
    monkeypatch.setattr(pass_class("segment"), "apply", lambda *_: 1 / 0)
    with pytest.raises(
        PassError, match=r"ZeroDivisionError.*\nThe pass `segment` failed"
    ) as caught:
        Pipeline.parse("cse,segment{whole=true},cse").run(parse(TEXT))
    assert str(caught.value).endswith(f"fuser-opt {caught.value.reproducer}")
    saved = Path(caught.value.reproducer).read_text()
    assert saved.count("exp(") == 1
    assert Pipeline.of_reproducer(saved) == Pipeline.parse("segment{whole=true}")
    with pytest.raises(PassError, match="ZeroDivisionError"):
        Pipeline.of_reproducer(saved).run(parse(saved))


@pytest.mark.parametrize("verify_each", [False, True])
def test_invalid_ir_is_blamed_on_the_pass_that_left_it(verify_each):
    pipeline = Pipeline((Rename("not"), *Pipeline.parse("cse,segment").passes))
    with pytest.raises(PassError, match="The pass `rename` left invalid IR") as caught:
        pipeline.run(parse(TEXT, "f.mlir"), verify_each=verify_each)
    assert caught.value.where == "f.mlir:2"
    assert Path(caught.value.reproducer).read_text() == to_text(parse(TEXT))


def test_a_refused_schedule_is_no_failure_of_a_pass(monkeypatch):
    def refuse(*_):
        raise ScheduleError("no")

    monkeypatch.setattr(pass_class("cse"), "apply", refuse)
    with pytest.raises(ScheduleError, match=r"^no$"):
        Pipeline.parse("cse").run(parse(TEXT))


def test_text_of_a_later_format_is_refused():
    text = to_text(parse(TEXT))
    assert text.startswith(f"// fuser IR, format {FORMAT}\n")
    with pytest.raises(IRError, match=f"f.mlir:1: this IR has format {FORMAT + 1}"):
        parse(text.replace(f"format {FORMAT}", f"format {FORMAT + 1}"), "f.mlir")
