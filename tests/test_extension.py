"""The first-use build, on a small stand-in for csrc."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from nerv_torch import extension
from nerv_torch.extension import targets, toolchain

SOURCE = 'extern "C" __attribute__((visibility("default"))) const char* nerv_take_fault() { return "built"; }'
LOAD = """
import pathlib, sys
from nerv_torch import extension
extension.targets.CSRC = pathlib.Path(sys.argv[1])
extension.load("cpu")
print(extension.libraries["cpu"].nerv_take_fault().decode())
"""


@pytest.fixture
def start(tmp_path):
    for family, source in {"family": SOURCE, "other": ""}.items():  # Families may have files of the same name.
        (tmp_path / "csrc" / family).mkdir(parents=True)
        (tmp_path / "csrc" / family / "op.cpp").write_text(source)

    def start(**variables):
        env = os.environ | {"TORCH_EXTENSIONS_DIR": str(tmp_path / "cache")} | variables
        command = [sys.executable, "-c", LOAD, tmp_path / "csrc"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=env, text=True, start_new_session=True, **pipes)

    return start


def test_two_processes_share_one_build(start):
    outputs = [process.communicate(timeout=300) for process in [start(), start()]]
    assert [out for out, _ in outputs] == ["built\n"] * 2
    assert sum("building the" in err for _, err in outputs) == 1


def test_a_killed_build_does_not_hang_the_next(start, tmp_path):
    stuck = tmp_path / "stuck-c++"
    stuck.write_text(f'#!/bin/sh\ncase "$*" in *op.cpp*) touch {tmp_path}/compiling; exec sleep 20;; esac\nc++ "$@"\n')
    stuck.chmod(0o755)
    victim = start(CXX=str(stuck))
    while not (tmp_path / "compiling").exists():
        assert victim.poll() is None, victim.communicate()
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()

    assert start().communicate(timeout=300)[0] == "built\n"
    assert not list(tmp_path.glob("cache/*/*.build-*"))


@pytest.mark.parametrize(("kind", "patterns"), [("portable", ["*/*.cpp"]), ("cuda13", ["*/*.cpp", "*/*.cu"])])
def test_every_source_gets_an_object_of_its_own(kind, patterns, tmp_path):
    stems = {path.stem for path in targets.Target(kind).stage(tmp_path)}
    assert len(stems) == sum(len(list(targets.CSRC.glob(pattern))) for pattern in patterns)


@pytest.mark.parametrize(("compiler", "given"), [("true", True), ("false", False)])
def test_a_flag_of_gcc_goes_only_to_a_compiler_that_takes_it(compiler, given, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    assert ("-fno-tree-loop-distribute-patterns" in targets.Target("avx2").flags) == given


def test_a_missing_compiler_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(toolchain.BuildError, match=r"apt install g\+\+"), toolchain.activated(False, tmp_path):
        pass


def test_a_compiler_that_fails_is_named(start):
    message = start(CXX="false").communicate(timeout=300)[1]
    assert "BuildError" in message
    assert "did not build with the compiler" in message


def test_a_missing_nvcc_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    with pytest.raises(toolchain.BuildError, match="cuda extra"), toolchain.activated(True, tmp_path):
        pass


@pytest.mark.parametrize(("needed", "served"), [((90,), True), ((75, 86), True), ((100,), False), ((70,), False)])
def test_a_library_serves_the_gpus_that_can_run_its_code(needed, served, tmp_path):
    (tmp_path / f"{targets.Target('cuda13', (75, 80, 90)).name}.so").touch()
    assert bool(targets.Target("cuda13", needed).find(tmp_path)) == served
    assert not targets.Target("cuda12", needed).find(tmp_path)


def test_describe_builds_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(extension, "PREBUILT", tmp_path)
    assert "not built yet" in extension.describe()["CPU kernels"]
    assert not list(tmp_path.iterdir())


def test_importing_the_package_loads_nothing_heavy():
    heavy = {"click", "msgspec", "rich", "sklearn", "torch._dynamo", "torch.utils.cpp_extension"}
    script = (
        f"import sys, torch; before = set(sys.modules); import nerv_torch; print({heavy} & (set(sys.modules) - before))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
