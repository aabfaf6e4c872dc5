"""Machines that lack something: CUDA's packages, a working driver, multiprocessors or a home."""

import dataclasses
import logging
import subprocess
import sys
import types

import numpy as np
import pytest
from cuda.bindings import driver as cuda
from support import randn

import fuser
from fuser.backend_cuda import driver, nvrtc
from fuser.runtime import disk


def test_the_simulator_and_the_tools_need_no_package_of_cudas():
    script = """if True:
        import sys
        sys.modules["cuda"] = None
        import numpy as np, fuser, fuser.tools.opt, fuser.tools.run
        f = fuser.jit(lambda x: x.sum())
        assert f(np.arange(9)) == 36 and "__global__" in f.lower(np.arange(9)).cuda
        f.lower(np.arange(9)).kernels[0].cubin
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "FuserError: building and running CUDA needs the package cuda-bindings" in done.stderr


@pytest.fixture
def fake_driver(monkeypatch):
    """Installs a driver with one GPU, which answers as it is told."""

    def install(status=0, version=13000, capability=(8, 0)):
        ok = cuda.CUresult.CUDA_SUCCESS
        answers = {"MAJOR": capability[0], "MINOR": capability[1]}
        fake = types.SimpleNamespace(
            CUresult=cuda.CUresult,
            CUdevice_attribute=cuda.CUdevice_attribute,
            cuInit=lambda flags: (cuda.CUresult(status),),
            cuDeviceGetCount=lambda: (ok, 1),
            cuCtxGetDevice=lambda: (ok, 0),
            cuDeviceGet=lambda index: (ok, index),
            cuDeviceGetName=lambda length, handle: (ok, b"Old GPU"),
            cuDriverGetVersion=lambda: (ok, version),
            cuDeviceGetAttribute=lambda which, handle: (ok, answers[which.name[-5:]]),
        )
        monkeypatch.setattr(driver, "cuda", fake)
        monkeypatch.setattr(driver, "_start", driver._start.__wrapped__)
        monkeypatch.setattr(driver, "_device", driver.Device)

    return install


def test_a_driver_that_does_not_start_is_named(fake_driver, caplog):
    fake_driver(status=803)
    with caplog.at_level(logging.WARNING):
        assert fuser.jit(np.sum)(np.arange(4)) == 6
    assert "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in caplog.text
    with pytest.raises(fuser.FuserError, match="SYSTEM_DRIVER_MISMATCH"):
        fuser.jit(np.sum, device="cuda")(np.arange(4))


@pytest.mark.parametrize(
    ("fault", "message"), [({"version": 11080}, "CUDA 11"), ({"capability": (7, 5)}, "sm_75")]
)
def test_a_gpu_or_driver_that_is_too_old(fake_driver, fault, message):
    fake_driver(**fault)
    f = fuser.jit(np.negative)
    assert "__global__" in f.lower(randn(4)).cuda
    with pytest.raises(fuser.FuserError, match=f'{message}.*device="sim"'):
        f(randn(4))


def test_an_older_nvrtc_gets_only_the_options_that_it_knows(monkeypatch):
    seen, compile_program = [], nvrtc.nvrtc.nvrtcCompileProgram

    def spy(program, count, options):
        seen.extend(options)
        return compile_program(program, count, options)

    monkeypatch.setattr(nvrtc, "release", lambda: (12, 8))
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcCompileProgram", spy)
    assert "nothing" in nvrtc.to_ptx('extern "C" __global__ void nothing() {}', "sm_90")
    assert b"--minimal" in seen and b"--no-cache" not in seen


@pytest.mark.parametrize("limit", [{"multiprocessors": 4}, {"cluster": 2}, {"cluster": 1}])
def test_clusters_fit_a_small_device(limit):
    simulator, x = fuser.Simulator(), randn(2, 1 << 17)
    simulator.target = dataclasses.replace(simulator.target, **limit)
    f = fuser.jit(lambda x: x - x.max(1, keepdims=True), device=simulator)
    assert max(kernel.cluster for kernel in f.lower(x).kernels) <= min(limit.values())
    np.testing.assert_array_equal(f(x), x - x.max(1, keepdims=True))


def test_with_no_home_there_is_no_cache(monkeypatch, tmp_path, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr("os.path.expanduser", lambda path: path)
    disk.write("key", b"content")
    assert disk.read("key") is None and not list(tmp_path.iterdir())
    assert caplog.text.count("no home folder") == 1


def test_a_folder_that_others_may_write_to_is_not_read(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    disk.write("key", b"content")
    assert disk.read("key") == b"content"
    (tmp_path / "fuser").chmod(0o777)
    assert disk.read("key") is disk.read("key") is None
    assert caplog.text.count("others may write") == 1
