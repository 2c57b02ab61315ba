"""The ahead-of-time build, on a small stand-in for csrc."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from nerv_torch.extension import targets

ROOT = Path(__file__).parents[1]
# The compiler makes this a constant exactly when it may assume that counters do not wrap, as it must to vectorise.
SOURCE = 'int one(); extern "C" __attribute__((visibility("default"))) int grows(int i) { return (i + 1 > i) * one(); }'
FILES = {
    "nerv_torch/csrc/common/one.cpp": "int one() { return 1; }",
    "nerv_torch/csrc/family/op.cpp": SOURCE,
    "build/lib/removed.cpp": "",
}


def test_a_build_has_every_cpu_library_vectorisable_and_no_leftovers(tmp_path):
    shutil.copy(ROOT / "setup.py", tmp_path)
    shutil.copytree(ROOT / "nerv_torch/extension", tmp_path / "nerv_torch/extension")
    with open(tmp_path / "nerv_torch/extension/toolchain.py", "a") as toolchain:
        toolchain.write("cuda_home = lambda: None\n")
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)

    command = [sys.executable, "setup.py", "--quiet", "build_ext"]
    variables = {"CXXFLAGS": "-fwrapv", "MAX_JOBS": "18"}  # enough jobs for three libraries at a time
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()

    built = {tuple(path.name.split("_")[1:3]): path for path in tmp_path.glob("build/lib*/**/*.so")}
    assert built.keys() == {(cpu.kind, name) for cpu in targets.all_cpu_targets() for name in ("core", "family")}
    script = "import ctypes, sys, torch; print([*map(ctypes.CDLL, sys.argv[1:])][1].grows(2**31 - 1))"
    command = [sys.executable, "-c", script, built["portable", "core"], built["portable", "family"]]
    assert subprocess.check_output(command, text=True) == "1\n"
    assert not (tmp_path / "build/lib/removed.cpp").exists()
