"""The first-use build, on a small stand-in for csrc."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from nerv_torch import extension
from nerv_torch.extension import loader, sources, targets, toolchain

EXPORTED = 'extern "C" __attribute__((visibility("default")))'
FILES = {
    "common/count.h": "int count();",
    "common/op.cpp": f"""int count() {{ static int calls; return ++calls; }}
        {EXPORTED} const char* nerv_take_fault() {{ return "built"; }}""",
    "loops/op.cpp": "",  # Folders may have files of the same name.
    "first/op.cpp": f'#include "common/count.h"\n{EXPORTED} int run() {{ return count(); }}',
    "second/op.cpp": f'#include "common/count.h"\n{EXPORTED} int run() {{ return count(); }}',
}
LOAD = """
import pathlib, sys
from concurrent.futures import ThreadPoolExecutor
from nerv_torch import extension
extension.sources.CSRC = pathlib.Path(sys.argv[1])
loaded = list(ThreadPoolExecutor().map(lambda library: extension.load("cpu", library), sys.argv[2:]))
print(extension.load("cpu").nerv_take_fault().decode(), *(library.run() for library in loaded))
"""


@pytest.fixture
def start(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "csrc" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "csrc" / name).write_text(text)

    def start(*libraries, **variables):
        env = os.environ | {"TORCH_EXTENSIONS_DIR": str(tmp_path / "my cache")} | variables
        command = [sys.executable, "-c", LOAD, tmp_path / "csrc", *libraries]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=env, text=True, start_new_session=True, **pipes)

    return start


def test_two_processes_share_one_build(start):
    outputs = [process.communicate(timeout=300) for process in [start(), start()]]
    assert [out for out, _ in outputs] == ["built\n"] * 2
    assert sum("building the" in err for _, err in outputs) == 1


def test_libraries_share_one_core_and_only_those_that_are_used_and_changed_are_built(start, tmp_path):
    def run(*libraries):
        out, err = start(*libraries).communicate(timeout=300)
        return out, re.findall(r"building the (\w+) kernels", err)

    assert run("first", "first") == ("built 1 2\n", ["core", "first"])
    assert run("first", "second") == ("built 1 2\n", ["second"])
    (tmp_path / "csrc/first/op.cpp").write_text(FILES["first/op.cpp"].replace("count()", "10 * count()"))
    assert run("first", "second") == ("built 10 2\n", ["first"])


@pytest.mark.parametrize(
    ("edited", "changed"),
    [
        ("trellis/ctc_loss.cpp", {"trellis"}),
        ("recurrent/generated.h", {"recurrent"}),  # which only a generated cell includes
        ("common/fault.cpp", {"core"}),
        ("common/scalar.h", set(sources.library_names())),
    ],
)
def test_an_edit_renames_the_libraries_that_it_reaches(edited, changed, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "CSRC", shutil.copytree(sources.CSRC, tmp_path / "csrc"))
    name = targets.Target("avx2").name
    before = {library: name(library) for library in sources.library_names()}
    with open(sources.CSRC / edited, "a") as file:
        file.write("// more\n")
    assert {library for library in before if name(library) != before[library]} == changed


def test_every_kernel_is_found_in_the_library_that_has_it():
    for library in sources.library_names():
        text = "".join(path.read_text() for path in sources.sources(library, cuda=True))
        assert {sources.library_with(kernel) for kernel in re.findall(r"NERV_OP\((\w+)\);", text)} == {library}


def test_an_lstm_loads_only_the_core_and_the_recurrent_library(device):
    script = f"""
import torch, nerv_torch as nt
from nerv_torch.extension import loader
used, find = set(), loader.find
loader.find = lambda target, library: used.add(library) or find(target, library)
lstm, x = nt.nn.LSTM(4, 8, 2, dropout=0.1, bidirectional=True).to("{device}"), torch.randn(5, 2, 4, device="{device}")
lstm(x)[0].sum().backward()
lstm(x, lengths=torch.tensor([5, 3], device="{device}"))[0].sum().backward()
lstm(torch.nn.utils.rnn.pack_sequence([x[:3, 0], x[:, 1]], enforce_sorted=False))[0].data.sum().backward()
print(*sorted(used))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "core recurrent\n"


@pytest.mark.gpu
def test_a_library_may_be_loaded_during_a_capture_and_raises_the_faults_of_another():
    script = """
import pytest, torch, nerv_torch as nt
x, graph = torch.randn(4, 6, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = nt.ops.softmax(x)
graph.replay()
torch.testing.assert_close(y, x.softmax(1))

lstm = nt.nn.LSTM(6, 8).cuda()
nt.ops.copy_rows_by_idx(x, torch.tensor([7], device="cuda"))
torch.cuda.synchronize()
with pytest.raises(RuntimeError, match="copy_rows_by_idx: .* 7 is outside"):
    nt.ops.recurrent_cudnn.is_faster = lambda *_: False
    lstm(x[:, None])
"""
    subprocess.run([sys.executable, "-c", script], check=True)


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
    assert not list(tmp_path.glob("my cache/*/*.build-*"))


@pytest.mark.parametrize(("cuda", "patterns"), [(False, ["*/*.cpp"]), (True, ["*/*.cpp", "*/*.cu"])])
def test_every_source_gets_one_object_of_its_own(cuda, patterns, tmp_path):
    stems = [path.stem for name in sources.library_names() for path in sources.stage(name, cuda, tmp_path / name)]
    assert len(stems) == len(set(stems)) == sum(len(list(sources.CSRC.glob(pattern))) for pattern in patterns)


@pytest.mark.parametrize(("compiler", "given"), [("true", True), ("false", False)])
def test_a_flag_of_gcc_goes_only_to_a_compiler_that_takes_it(compiler, given, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    assert ("-fno-tree-loop-distribute-patterns" in targets.Target("avx2").flags()) == given


def test_a_missing_compiler_says_what_to_install(start):
    assert re.search(r"NoCompiler: .*apt install g\+\+", start(CXX="no-such-compiler").communicate(timeout=300)[1])


def test_with_built_kernels_and_no_compiler_only_a_new_cell_is_refused(monkeypatch):
    extension.load("cpu", "recurrent")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", os.devnull)  # no folder can be made there
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(extension.NoCompiler):
        extension.load_cell("// never built", torch.device("cpu"), 4)


def test_a_compiler_that_fails_is_named(start):
    message = start(CXX="false").communicate(timeout=300)[1]
    assert "BuildError" in message
    assert "did not build with the compiler" in message


def test_a_missing_nvcc_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    with pytest.raises(toolchain.BuildError, match="cuda extra"), toolchain.activated(True, tmp_path):
        pass


@pytest.mark.parametrize(
    ("ptx", "needed", "served"),
    [
        ((), (90,), True),
        ((), (75, 86), True),
        ((), (100,), False),
        ((), (70,), False),
        ((90,), (100, 121), True),
        ((120,), (110,), False),
    ],
)
def test_a_library_serves_the_gpus_that_can_run_its_code(ptx, needed, served, tmp_path):
    (tmp_path / f"{targets.Target('cuda13', (75, 80, 90), ptx).name('core')}.so").touch()
    assert bool(targets.Target("cuda13", needed).find(tmp_path)) == served
    assert not targets.Target("cuda12", needed).find(tmp_path)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Pretends that GPUs of the given architectures are visible, that nothing is built, and sets variables."""
    monkeypatch.setattr(loader, "PREBUILT", tmp_path / "package")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "card")

    def machine(*architectures, listed="", emulate=""):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(architectures))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: divmod(architectures[index], 10))
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
        monkeypatch.setenv("NERV_TORCH_EMULATE", emulate)

    return machine


def gencodes(target):
    """Such as "86:sm_90", for machine code for sm_90 that is made from compute_86."""
    flags = [flag.removeprefix("-gencode=arch=compute_") for flag in target.flags() if flag.startswith("-gencode")]
    return " ".join(flags).replace(",code=", ":")


def first_use():
    return targets.first_use_target(targets.cuda_target())


def pretend_built(target, folder):
    folder.mkdir(exist_ok=True)
    (folder / f"{target.name('core')}.so").touch()


def is_built():
    return bool(loader.find(loader.choose(targets.cuda_target()), "core"))


@pytest.mark.parametrize(
    ("gpus", "variables", "expected"),
    [
        ((90, 61, 86, 90), {}, "86:sm_86 90a:sm_90a"),
        ((120,), {"listed": "native"}, "120:sm_120"),
        ((86,), {"listed": "Ampere"}, "80:sm_80 86:sm_86 86:compute_86"),
        ((100,), {"listed": "6.0 7.0+PTX;9.0a+PTX"}, "90a:sm_90a 90:compute_90"),
        ((100,), {"listed": "9.0 9.0a 10.0a"}, "90a:sm_90a 100:sm_100"),
        ((90,), {"emulate": "sm_75", "listed": "9.0"}, "75:sm_90"),
        ((90,), {"emulate": "sm_89"}, "86:sm_90"),
        ((90,), {"emulate": "sm_120"}, "90:sm_90"),
    ],
)
def test_what_a_first_use_builds(gpus, variables, expected, machine):
    machine(*gpus, **variables)
    assert gencodes(first_use()) == expected


@pytest.mark.parametrize(
    ("gpus", "variables", "message"),
    [
        ((61, 70), {}, "sm_75 .* found sm_61, sm_70"),
        ((90,), {"listed": "Ampre"}, "TORCH_CUDA_ARCH_LIST='Ampre'"),
        ((90,), {"listed": "Pascal"}, "names no GPU of sm_75"),
        ((90,), {"listed": "8.6"}, "does not serve this machine's sm_90"),
        ((90,), {"emulate": "86"}, "must be one of sm_75, .* got '86'"),
        ((80, 90), {"emulate": "sm_86"}, "needs a GPU of sm_86 or later, and one of sm_80"),
    ],
)
def test_what_cannot_be_built_says_why(gpus, variables, message, machine):
    machine(*gpus, **variables)
    with pytest.raises(ValueError, match=message):
        first_use()


def test_a_default_wheel_has_what_the_toolkit_knows_and_ptx(machine):
    machine(86, emulate="sm_75")
    before_blackwell = "75:sm_75 80:sm_80 86:sm_86 90a:sm_90a"
    assert gencodes(targets.wheel_target(range(91))) == f"{before_blackwell} 90:compute_90"
    assert gencodes(targets.wheel_target(range(122))) == f"{before_blackwell} 100:sm_100 120:sm_120 90:compute_90"


@pytest.mark.parametrize("built", ["", "sm_80", "sm_86", "sm_100"])
def test_emulated_and_native_libraries_are_kept_apart(built, machine):
    machine(90, emulate=built)
    pretend_built(first_use(), loader.cache_folder())
    for asked in "", "sm_80", "sm_86", "sm_100":
        machine(90, emulate=asked)
        assert is_built() == (asked == built)


def test_older_ptx_is_used_only_where_it_was_asked_for_or_installed(machine):
    machine(90, listed="Turing")
    turing = first_use()
    pretend_built(turing, loader.cache_folder())
    assert is_built()
    machine(90)
    assert not is_built()
    machine(90, listed="8.0 9.0")
    pretend_built(turing, loader.PREBUILT)
    assert is_built()


def test_every_library_is_built_for_the_target_of_the_narrowest_core_that_serves(machine):
    for gpus in (80, 90), (90,):
        machine(*gpus)
        pretend_built(first_use(), loader.cache_folder())
        machine(90)
        assert loader.choose(targets.cuda_target()).architectures == gpus


def test_a_toolkit_that_is_too_old_is_named(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\necho sm_80 sm_90\n")
    (tmp_path / "bin/nvcc").chmod(0o755)
    monkeypatch.setattr(toolchain, "cuda_home", lambda: tmp_path)
    message = f"{tmp_path} cannot compile for sm_120, which needs CUDA 12.8"
    with pytest.raises(toolchain.BuildError, match=message), toolchain.activated(True, tmp_path, (90, 120)):
        pass


def test_describe_says_what_is_emulated_or_why_not(machine):
    machine(90, emulate="sm_86")
    facts = extension.describe()
    assert facts["emulating"].startswith("sm_86")
    assert "sm_90, with compute_86's instructions" in facts["CUDA kernels"]
    machine(75, emulate="sm_86")
    assert "needs a GPU of sm_86" in extension.describe()["CUDA kernels"]


@pytest.mark.gpu
def test_the_library_knows_its_gpu():
    facts, real = extension.gpu(), torch.cuda.get_device_properties()
    assert facts is extension.gpu("cuda") is extension.gpu(torch.device("cuda", torch.cuda.current_device()))
    assert f"sm_{facts.architecture}" == (extension.emulated_card() or f"sm_{real.major}{real.minor}")
    assert facts.has_mma == (facts.architecture >= 80)
    assert facts.has_clusters == (facts.architecture >= 90)
    assert facts.has_wgmma == (facts.architecture == 90)
    assert 0 < facts.sm_count <= real.multi_processor_count
    assert f"{facts.sm_count} SMs" in extension.describe()[f"GPU {torch.cuda.current_device()}"]


def test_describe_builds_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(loader, "PREBUILT", tmp_path)
    assert "not built yet" in extension.describe()["CPU kernels"]
    assert not list(tmp_path.iterdir())


def test_importing_the_package_loads_nothing_heavy():
    heavy = {"click", "msgspec", "rich", "sklearn", "torch._dynamo", "torch.utils.cpp_extension"}
    script = (
        f"import sys, torch; before = set(sys.modules); import nerv_torch; print({heavy} & (set(sys.modules) - before))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
