"""Builds `uqkernels.ops._C`. The rest of the project's metadata is in pyproject.toml."""

import os
import platform
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

FLAGS = ["-std=c++17", "-O2", "-ftree-vectorize", "-g0", "-fvisibility=hidden", "-fno-math-errno"]

# csrc/kernels.cpp is compiled once for each set, and csrc/module.cpp picks one when it is imported.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
SETS: dict[str, dict[str, list[str]]] = {
    "x86_64": {"avx512": [*AVX2, "-mavx512f"], "avx2": AVX2, "portable": []},
    "aarch64": {"neon": []},
    "arm64": {"neon": []},
}

# A universal Python would have each set compiled for both of Apple's architectures.
if sys.platform == "darwin":
    os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")


class BuildKernels(build_ext):
    def thread_flags(self) -> list[str]:
        """OpenMP where it works, since it shares PyTorch's threads; otherwise the kernels start their own."""
        # On macOS PyTorch brings its own OpenMP runtime, which aborts the process when it meets a second.
        if sys.platform == "darwin":
            return ["-pthread"]
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.cpp")
            probe.write_text("#include <omp.h>\nint main() { return omp_get_max_threads() < 1; }\n")
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_executable(objects, "probe", folder, extra_postargs=["-fopenmp"])
            except CCompilerError:
                return ["-pthread"]
        return ["-fopenmp"]

    def build_extension(self, ext: Extension) -> None:
        threads = self.thread_flags()
        ext.extra_compile_args, ext.extra_link_args = [*FLAGS, *threads], threads

        def compile_set(name: str, flags: list[str]) -> str:
            return self.compiler.compile(
                ["csrc/kernels.cpp"],
                os.path.join(self.build_temp, name),
                macros=[("UQ_SET", name), (f"UQ_{name.upper()}", "1")],
                extra_postargs=[*ext.extra_compile_args, *flags],
            )[0]

        sets = SETS.get(platform.machine(), {"portable": []})
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            ext.extra_objects = list(pool.map(compile_set, sets, sets.values()))
        self.force = True
        super().build_extension(ext)

    def copy_file(self, infile: Any, outfile: Any, *_args: Any, **_kwargs: Any) -> tuple[Any, bool]:
        """Replace the library in one step, so that a process that imports it meanwhile gets a whole one."""
        os.replace(shutil.copy(infile, f"{outfile}.new"), outfile)
        return outfile, True


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        Extension(
            "uqkernels.ops._C",
            ["csrc/module.cpp"],
            include_dirs=[pybind11.get_include()],
            language="c++",
            # With no compiler the package still installs, and runs on the reference.
            optional=True,
        )
    ],
)
