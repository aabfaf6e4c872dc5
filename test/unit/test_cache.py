"""The disk cache: what its key covers, and that no state of its folder does harm."""

import os
import subprocess
import sys

import pytest
from xdsl.passes import ModulePass

import fuser
from fuser.backend_cuda import nvrtc
from fuser.dialects.dtypes import F32
from fuser.dialects.index import symbol
from fuser.dialects.target import TARGETS
from fuser.dialects.types import Array
from fuser.runtime import compile, disk
from fuser.runtime.memo import Memo
from fuser.tracing import Spec, trace


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("FUSER_CACHE_MB", raising=False)
    fuser.clear_cache()
    return tmp_path / "fuser"


def build(scale=2.0, align=16, arch="sm_90", pipeline=None):
    """Builds as a new process would, with nothing in memory."""
    compile._executables.clear()
    x = Spec(Array.of([symbol("n", hint=64) * 4], F32, align=align))
    executable = compile.build_module(
        trace(lambda x: x * scale, [x]).module, TARGETS[arch], pipeline
    )
    return executable.plan, executable.target, executable.sources, executable.binaries


def test_a_hit_runs_no_pass_and_no_nvrtc(monkeypatch):
    cold = build()
    monkeypatch.delattr(fuser.Pipeline, "run")
    monkeypatch.delattr(nvrtc, "_compile")
    nvrtc.build.cache_clear()
    assert build() == cold


def test_the_key_covers_all_that_shapes_the_code(folder, monkeypatch):
    build()
    build(scale=3.0)
    build(align=4)
    build(arch="sm_80")
    build(pipeline=fuser.Pipeline.default().without("vectorize"))
    monkeypatch.setattr(nvrtc, "version", lambda: "0.0")
    build()
    monkeypatch.setattr(disk, "_SOURCE", "edited")
    build()
    assert len(list(folder.iterdir())) == 7


def test_a_schedule_is_known_by_its_effect_not_by_its_name():
    def threads(count):
        def plan(s):
            s.outputs[0].split(0, count).parallelize(0, "BIDx").parallelize(1, "TIDx")

        (source,) = build(pipeline=fuser.Pipeline.default().with_schedule(plan))[2]
        return source.launch.threads

    assert [threads(count) for count in (32, 64, 32)] == [32, 64, 32]


def test_a_pass_of_the_user_runs_on_a_hit_too():
    runs = []

    class Count(ModulePass):
        name = "cse"

        def apply(self, ctx, op):
            runs.append(op)

    pipeline = fuser.Pipeline.default().insert_after("segment", Count())
    assert build(pipeline=pipeline) == build(pipeline=pipeline)
    assert len(runs) == 2


def test_a_damaged_entry_is_a_miss(folder):
    disk.write("a", b"first" * 20)
    disk.write("b", b"other" * 20)
    whole = (folder / "a").read_bytes()
    for damaged in (b"", whole[:10], whole[:-1], whole[:-1] + b"?", (folder / "b").read_bytes()):
        (folder / "a").write_bytes(damaged)
        assert disk.read("a") is None
    disk.write("a", b"again")
    assert disk.read("a") == b"again"


def test_a_folder_that_cannot_be_made_only_costs_time(folder):
    folder.write_text("a file is in the way")
    assert build() == build()


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def refuse(*paths):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", refuse)
    disk.write("a", b"content")
    assert disk.read("a") is None
    assert not list(folder.iterdir())


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_MB", "1")
    folder.mkdir()
    (folder / "tmp-left-by-a-kill").write_bytes(bytes(1000))
    os.utime(folder / "tmp-left-by-a-kill", (0, 0))
    for k in range(40):
        disk.write(str(k), bytes(50_000))
        os.utime(folder / str(k), (k, k))
        assert disk.read("0") is not None
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 1 << 20
    assert {"1", "39", "tmp-left-by-a-kill"} & {path.name for path in folder.iterdir()} == {"39"}
    fuser.clear_cache()
    assert not folder.exists()


def test_the_limit_can_turn_the_cache_off_and_must_be_a_number(folder, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_MB", "0")
    disk.write("a", b"content")
    assert not folder.exists()
    monkeypatch.setenv("FUSER_CACHE_MB", "1G")
    with pytest.raises(fuser.ArgumentError, match="whole number of megabytes, not '1G'"):
        disk.read("a")


HAMMER = """
import runpy, sys, types
sys.modules["fuser.dialects.errors"] = types.SimpleNamespace(ArgumentError=ValueError)
disk = types.SimpleNamespace(**runpy.run_path(sys.argv[1]))
print(flush=True)
for turn in range(int(sys.argv[2])):
    k = turn % 12
    assert disk.read(str(k)) in (None, bytes([k]) * 100_000)
    disk.write(str(k), bytes([k]) * 100_000)
"""


def test_eight_processes_share_a_folder_and_one_is_killed(monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_MB", "1")
    command = [sys.executable, "-S", "-c", HAMMER, disk.__file__]
    victim = subprocess.Popen([*command, "1000000"], stdout=subprocess.PIPE)
    others = [subprocess.Popen([*command, "40"], stdout=subprocess.DEVNULL) for _ in range(7)]
    with victim:
        victim.stdout.readline()
        statuses = [process.wait() for process in others]
        victim.kill()
    assert statuses == [0] * 7
    found = {k: content for k in range(12) if (content := disk.read(str(k)))}
    assert found
    assert all(content == bytes([k]) * 100_000 for k, content in found.items())


def test_a_memo_is_bounded():
    memo = Memo(3)
    for k in range(5):
        memo.put(k, k)
    assert list(memo) == [2, 3, 4]
