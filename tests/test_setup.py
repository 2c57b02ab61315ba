"""The ahead-of-time build, on a one-file stand-in for csrc."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

from nerv_torch.extension import targets

ROOT = Path(__file__).parents[1]
# The compiler makes this a constant exactly when it may assume that counters do not wrap, as it must to vectorise.
SOURCE = 'extern "C" __attribute__((visibility("default"))) int grows(int i) { return i + 1 > i; }'


def test_a_build_has_every_cpu_library_vectorisable_and_no_leftovers(tmp_path):
    for name in "setup.py", "nerv_torch/extension/targets.py", "nerv_torch/extension/toolchain.py":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    with open(tmp_path / "nerv_torch/extension/toolchain.py", "a") as toolchain:
        toolchain.write("cuda_home = lambda: None\n")
    for name, text in ("nerv_torch/csrc/family/op.cpp", SOURCE), ("build/lib/removed.cpp", ""):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)

    command = [sys.executable, "setup.py", "--quiet", "build_ext"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | {"CXXFLAGS": "-fwrapv"}, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()

    built = {path.name.split("_")[1]: path for path in tmp_path.glob("build/lib*/**/*.so")}
    assert built.keys() == {target.kind for target in targets.all_cpu_targets()}
    assert ctypes.CDLL(str(built["portable"])).grows(2**31 - 1) == 1
    assert not (tmp_path / "build/lib/removed.cpp").exists()
