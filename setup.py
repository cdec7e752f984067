"""Compiles the engine with mypyc. Without a C compiler the same source is installed to run interpreted.

Set FLEETFIT_REQUIRE_COMPILED=1 to make a failed compilation an error.
"""

import os
import re
import shutil
import sys
from pathlib import Path

from mypyc.build import mypycify
from setuptools import setup
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

# Specs are dataclasses that must pickle and introspect, and no time is spent in them.
INTERPRETED = {"__init__.py", "spec.py"}
UNIX_FLAGS = [
    # Fused multiply-adds would make results differ between processors.
    "-ffp-contract=off",
    # Error paths make every generated function look too large to inline. Clang ignores these.
    "-finline-limit=3000",
    "--param=inline-unit-growth=100",
    "--param=large-function-growth=400",
    # The branches that mypyc marks as unlikely are those that raise.
    "--param=builtin-expect-probability=100",
]
# In the generated C: the entry points for interpreted callers, and what runs once at import.
RARELY_RUN = re.compile(r"^(?=PyObject \*CPyPy_|char CPyDef_\w+__top_level__|int CPyExec_)", re.MULTILINE)


def engine_extensions():
    sources = [str(path) for path in Path("src/fleetfit/engine").rglob("*.py") if path.name not in INTERPRETED]
    # The packages that the rest of fleetfit imports are not installed while building.
    options = ["--config-file=", "--follow-imports=silent", "--ignore-missing-imports"]
    extensions = mypycify([*options, *sorted(sources)], group_name="fleetfit.engine.compiled", debug_level="0")
    for extension in extensions:
        flags = [flag for flag in extension.extra_compile_args if flag != "-Werror"]
        extension.extra_compile_args = flags if sys.platform == "win32" else flags + UNIX_FLAGS
        if sys.platform != "win32":
            for source in extension.sources:
                mark_rarely_run(Path(source))
    return extensions


def mark_rarely_run(source):
    """Otherwise the compiler spends its time, and its allowance for inlining, on a second copy of every method."""
    if source.name.startswith("__native"):
        source.write_text(RARELY_RUN.sub("__attribute__((cold)) ", source.read_text("utf-8")), "utf-8")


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
        try:
            super().run()
        except (CCompilerError, ExecError, PlatformError, OSError) as error:
            if os.environ.get("FLEETFIT_REQUIRE_COMPILED"):
                raise
            self.warn(f"the engine will run interpreted, and much slower: {error}")
            for extension in self.extensions:
                Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
            self.extensions = []


setup(ext_modules=engine_extensions(), cmdclass={"build": BuildAfresh, "build_ext": CompileAllOrNothing})
