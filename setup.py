"""Compiles the engine with mypyc. Without a C compiler the same source is installed to run interpreted.

With GCC it is compiled twice: the first build runs `engine/training.py` and counts branches, which guide the second.
`build_ext --inplace`, which the Makefile runs, compiles once and so takes half as long.
Set FLEETFIT_REQUIRE_COMPILED=1 to make a failed compilation, or a failed training run, an error.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from copy import copy
from pathlib import Path

from mypyc.build import mypycify
from setuptools import setup
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

ENGINE = Path("src/fleetfit/engine")
# Specs are dataclasses that must pickle and introspect, and no time is spent in any of these.
INTERPRETED = {"__init__.py", "spec.py", "training.py"}
# Fused multiply-adds would make results differ between processors.
UNIX_FLAGS = ["-ffp-contract=off"]
QUICK_FLAGS = ["-O2"]
COUNTING_FLAGS = ["-O2", "-fprofile-arcs"]
GUIDED_FLAGS = [
    "-O2",
    "-fbranch-probabilities",
    "-Wno-missing-profile",
    # Error paths make every generated function look too large to inline.
    "-finline-limit=3000",
    "--param=large-function-growth=1000",
]
# Over half of the generated C: what runs once at import, and wrappers and accessors for interpreted callers.
RARELY_RUN = re.compile(
    r"^(?=char CPyDef_\w+__top_level__|(static )?int CPyExec_|PyObject \*CPyInit"
    r"|PyObject \*CPyPy_|static (PyObject \*|int)\n\w+_[gs]et_)",
    re.MULTILINE,
)
# The destructor of an `acyclic` class, which is one that does not begin by leaving the garbage collector.
ACYCLIC_DEALLOC = re.compile(r"^\w+_dealloc\(.*\)\n\{\n(?! *PyObject_GC_UnTrack)(?:.+\n)+?\}$", re.MULTILINE)


def engine_extensions():
    # Generating the C takes a while. The Makefile compiles in a step of its own, and pip first asks twice for metadata.
    if os.environ.get("FLEETFIT_NO_ENGINE") or {"egg_info", "dist_info"} & {*sys.argv}:
        return []
    sources = [str(path) for path in ENGINE.rglob("*.py") if path.name not in INTERPRETED]
    # The packages that the rest of fleetfit imports are not installed while building.
    options = ["--config-file=", "--follow-imports=silent", "--ignore-missing-imports"]
    extensions = mypycify([*options, *sorted(sources)], group_name="fleetfit.engine.compiled", debug_level="0")
    for extension in extensions:
        flags = [flag for flag in extension.extra_compile_args if flag != "-Werror"]
        extension.extra_compile_args = flags if sys.platform == "win32" else flags + UNIX_FLAGS
    for source in extensions[0].sources:
        keep_acyclic_out_of_trashcan(Path(source))
    return extensions


def keep_acyclic_out_of_trashcan(source):
    """Past 50 nested frees, Python queues an object by its collector's header. Acyclic ones have none to write to."""
    text = source.read_text("utf-8")
    source.write_text(ACYCLIC_DEALLOC.sub(lambda found: re.sub(r" *CPy_TRASHCAN_.*\n", "", found[0]), text), "utf-8")


def leave_rarely_run_unoptimised(source):
    """This about halves the time that GCC takes."""
    attributes = '__attribute__((cold, optimize("O0"), no_profile_instrument_function)) '
    source.write_text(RARELY_RUN.sub(attributes, source.read_text("utf-8")), "utf-8")


class BuildAfresh(build):
    def run(self):
        # Whatever an earlier build left here would go into the wheel.
        shutil.rmtree(self.build_lib, ignore_errors=True)
        super().run()


class CompileAllOrNothing(build_ext):
    def run(self):
        # In a checkout, compiled modules would hide later edits to their source.
        if self.editable_mode:
            self.extensions = []
            return
        # Setuptools clears `inplace` while it compiles.
        self.with_profile = not self.inplace
        try:
            super().run()
        except (CCompilerError, ExecError, PlatformError, OSError) as error:
            if os.environ.get("FLEETFIT_REQUIRE_COMPILED"):
                raise
            self.warn(f"the engine will run interpreted, and much slower: {error}")
            for extension in self.extensions:
                Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
            self.extensions = []

    def build_extensions(self):
        if not self.extensions or not self.compiler_is_gcc():
            super().build_extensions()
            return
        # The first extension has all the code. The others, one a module, only import it.
        library, *others = self.extensions
        for extension in others:
            self.build_extension(extension)
        for source in library.sources:
            leave_rarely_run_unoptimised(Path(source))
        if not self.with_profile:
            self.rebuild(library, QUICK_FLAGS)
            return
        for stale_counts in Path(self.build_temp).rglob("*.gcda"):
            stale_counts.unlink()
        try:
            self.rebuild(library, COUNTING_FLAGS)
            self.train()
            self.rebuild(library, GUIDED_FLAGS)
        except (CCompilerError, ExecError, OSError, subprocess.SubprocessError) as error:
            if isinstance(error, subprocess.CalledProcessError) and os.environ.get("FLEETFIT_REQUIRE_COMPILED"):
                raise
            self.warn(f"compiling the engine without a profile, which makes it somewhat slower: {error}")
            self.rebuild(library, [])

    def compiler_is_gcc(self):
        if self.compiler.compiler_type != "unix":
            return False
        macros = subprocess.run([*self.compiler.compiler_so, "-dM", "-E", "-"], input=b"", capture_output=True).stdout
        return b"__GNUC__" in macros and b"__clang__" not in macros

    def rebuild(self, extension, flags):
        flagged = copy(extension)
        flagged.extra_compile_args = extension.extra_compile_args + flags
        flagged.extra_link_args = extension.extra_link_args + flags
        Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        self.build_extension(flagged)

    def train(self):
        """In a package that holds only the engine, as the rest needs what is not installed while building."""
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(ENGINE, Path(folder, "fleetfit/engine"))
            Path(folder, "fleetfit/__init__.py").touch()
            for extension in self.extensions:
                shutil.copy(self.get_ext_fullpath(extension.name), Path(folder, self.get_ext_filename(extension.name)))
            script = f"import sys; sys.path.insert(0, {folder!r}); from fleetfit.engine.training import train; train()"
            subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


setup(ext_modules=engine_extensions(), cmdclass={"build": BuildAfresh, "build_ext": CompileAllOrNothing})
