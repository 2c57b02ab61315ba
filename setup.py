"""Builds the kernels ahead of time when torch can be imported. Otherwise their first use builds them."""

import copy
import importlib.util
import os
import shutil
import sys
from pathlib import Path
from types import ModuleType

from setuptools import Extension, setup

STAGING = Path("build", "staged")
JOBS_PER_LIBRARY = 6
# setuptools passes on Python's own -fwrapv or -fno-strict-overflow, under which g++ does not vectorise our loops.
UNDO_PYTHON_FLAGS = ["-fno-wrapv", "-fstrict-overflow"]


def standalone(name: str) -> ModuleType:
    """A module of nerv_torch.extension, without the package and its dependencies."""
    folder = sys.modules.setdefault("nerv_extension", ModuleType("nerv_extension"))
    folder.__path__ = [str(Path("nerv_torch", "extension").absolute())]
    return importlib.import_module(f"nerv_extension.{name}")


def build_command() -> type:
    from torch.utils.cpp_extension import BuildExtension

    class BuildLibraries(BuildExtension.with_options(no_python_abi_suffix=True)):
        def build_extensions(self) -> None:
            # Most libraries have too few files to fill a large machine, so several share the jobs.
            jobs = int(os.environ.get("MAX_JOBS") or os.cpu_count() * 3 // 2)
            self.parallel = max(1, jobs // JOBS_PER_LIBRARY)
            os.environ["MAX_JOBS"] = str(jobs // self.parallel)
            everything = self.extensions
            for cores in True, False:
                self.extensions = [library for library in everything if (library.core is None) == cores]
                super().build_extensions()
            self.extensions = everything

        def build_extension(self, library: Extension) -> None:
            if library.core:
                library.extra_objects = [self.get_ext_fullpath(library.core)]
            alone = copy.copy(self)  # Each ninja needs a folder of its own.
            alone.build_temp = os.path.join(self.build_temp, library.name)
            BuildExtension.build_extension(alone, library)

    return BuildLibraries


def setup_with_kernels() -> None:
    import torch
    from torch.utils.cpp_extension import CppExtension, CUDAExtension

    sources, targets, toolchain = map(standalone, ["sources", "targets", "toolchain"])
    cuda_home = torch.version.cuda and toolchain.cuda_home()
    wanted = targets.all_cpu_targets()
    if cuda_home:
        wanted.insert(0, targets.wheel_target(toolchain.known_architectures(cuda_home)))
    shutil.rmtree(STAGING, ignore_errors=True)
    STAGING.mkdir(parents=True)

    with toolchain.activated(bool(cuda_home), STAGING.absolute(), wanted[0].architectures) as toolkit_flags:

        def extension(target, library: str) -> Extension:
            folder, is_core = STAGING / f"{target.kind}_{library}", library == sources.CORE
            flags = target.flags(is_core)
            made = (CUDAExtension if target.is_cuda else CppExtension)(
                f"nerv_torch.extension.{target.name(library)}",
                [str(path) for path in sources.stage(library, target.is_cuda, folder)],
                include_dirs=[str(folder.absolute())],
                extra_compile_args={"cxx": [], "nvcc": flags} if target.is_cuda else flags + UNDO_PYTHON_FLAGS,
                extra_link_args=target.link_flags(is_core) + toolkit_flags,
                py_limited_api=True,
            )
            made.core = None if is_core else f"nerv_torch.extension.{target.name(sources.CORE)}"
            return made

        # The slowest libraries start first.
        libraries = sorted(sources.library_names(), key=lambda library: -len(sources.sources(library, cuda=True)))
        setup(
            ext_modules=[extension(target, library) for target in wanted for library in libraries],
            cmdclass={"build_ext": build_command()},
            options={"bdist_wheel": {"py_limited_api": "cp311"}},
        )


# setuptools ships whatever an earlier build left here, such as a kernel source that has since been removed.
for earlier in Path("build").glob("lib*"):
    shutil.rmtree(earlier)

if importlib.util.find_spec("torch"):
    setup_with_kernels()
else:
    setup()
