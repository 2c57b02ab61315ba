"""Builds the kernels ahead of time when torch can be imported. Otherwise their first use builds them."""

import importlib.util
import shutil
import sys
from pathlib import Path
from types import ModuleType

from setuptools import Extension, setup

STAGING = Path("build", "staged")
# setuptools passes on Python's own -fwrapv or -fno-strict-overflow, under which g++ does not vectorise our loops.
UNDO_PYTHON_FLAGS = ["-fno-wrapv", "-fstrict-overflow"]


def standalone(name: str) -> ModuleType:
    """A module of nerv_torch.extension, without the package and its dependencies."""
    spec = importlib.util.spec_from_file_location(name, Path("nerv_torch", "extension", f"{name}.py").absolute())
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def setup_with_kernels() -> None:
    import torch
    from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

    targets, toolchain = standalone("targets"), standalone("toolchain")
    cuda_home = torch.version.cuda and toolchain.cuda_home()
    wanted = targets.all_cpu_targets()
    if cuda_home:
        wanted.append(targets.wheel_target(toolchain.known_architectures(cuda_home)))
    shutil.rmtree(STAGING, ignore_errors=True)
    STAGING.mkdir(parents=True)

    with toolchain.activated(bool(cuda_home), STAGING.absolute(), wanted[-1].architectures) as link_flags:

        def extension(target) -> Extension:
            flags = {"cxx": [], "nvcc": target.flags} if target.is_cuda else target.flags + UNDO_PYTHON_FLAGS
            return (CUDAExtension if target.is_cuda else CppExtension)(
                f"nerv_torch.extension.{target.name}",
                [str(path) for path in target.stage(STAGING / target.kind)],
                include_dirs=[str((STAGING / target.kind).absolute())],
                extra_compile_args=flags,
                extra_link_args=link_flags,
                py_limited_api=True,
            )

        setup(
            ext_modules=[extension(target) for target in wanted],
            cmdclass={"build_ext": BuildExtension.with_options(no_python_abi_suffix=True)},
            options={"bdist_wheel": {"py_limited_api": "cp311"}},
        )


# setuptools ships whatever an earlier build left here, such as a kernel source that has since been removed.
for earlier in Path("build").glob("lib*"):
    shutil.rmtree(earlier)

if importlib.util.find_spec("torch"):
    setup_with_kernels()
else:
    setup()
