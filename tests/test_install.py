"""What is distributed, and what running it leaves on the disk."""

import os
import shutil
import tarfile

import pytest

import trajectories as tj

from .helpers import ROOT, python

#: It compiles one small kernel, and one function of the user's own.
PROGRAM = """
import numba, trajectories as tj
assert len(tj.CircularTraces(4, {"state": tj.Trace()})) == 0
numba.njit(lambda: 0, cache=True)()
"""


def copy_into(folder, *names):
    for name in names:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))


def test_the_source_distribution_has_the_version_and_no_part_of_the_tests(tmp_path):
    copy_into(tmp_path, "trajectories", "tests")
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.cfg", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    python("-c", "from setuptools.build_meta import *; build_sdist('dist')", cwd=tmp_path)
    with tarfile.open(tmp_path / f"dist/trajectories-{tj.__version__}.tar.gz") as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert not [name for name in names if name.startswith("tests")]
    sources = [*ROOT.glob("trajectories/**/*.py"), ROOT / "trajectories/py.typed"]
    assert {source.relative_to(ROOT).as_posix() for source in sources} <= names


def test_kernels_are_cached_outside_the_package_and_the_users_own_where_numba_likes(tmp_path):
    def cached_by_running(checkout, numbas=""):
        before = set(tmp_path.rglob("*.nbi"))
        folders = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": numbas}
        python(tmp_path / checkout / "program.py", **folders)
        new = set(tmp_path.rglob("*.nbi")) - before
        return {x.name.split(".")[0]: x.relative_to(tmp_path).parts[:2] for x in new}

    for checkout in ("one", "two"):
        copy_into(tmp_path / checkout, "trajectories")
        (tmp_path / checkout / "program.py").write_text(PROGRAM)
        assert cached_by_running(checkout) == {
            "select": ("cache", "trajectories"),
            "program": (checkout, "__pycache__"),
        }
    assert cached_by_running("one", str(tmp_path / "chosen"))["select"][0] == "chosen"


def test_numba_without_its_compiler_is_explained():
    code = "import trajectories as tj; tj.CircularTraces(4).push(state=0, next_state=1)"
    result = python("-c", code, check=False, NUMBA_DISABLE_JIT="1")
    assert "RuntimeError: NUMBA_DISABLE_JIT is set" in result.stderr


AFTER_COMPILE = """
import runpy, sys
from numba.core import event
from trajectories.kernels import jit

def run(*arguments):
    sys.argv[1:] = arguments
    runpy.run_module("trajectories", run_name="__main__")

run("compile")
built = len(jit.BUILDERS)
with event.install_recorder("numba:compile") as recorder:
    run("check", "--device", "cpu")
assert not recorder.buffer, recorder.buffer[0][1].data
assert len(jit.BUILDERS) == built
"""


def test_after_the_compile_command_no_call_compiles():
    """It has the suite's own cache, and so builds only what no other test has."""
    assert " kernels are in " in python("-c", AFTER_COMPILE).stdout
    elsewhere = [x for x in ROOT.glob("trajectories/**/*.py") if x.parent.name != "kernels"]
    assert not [x for x in elsewhere if "@entry" in x.read_text() or "njit" in x.read_text()]


#: It builds one small kernel, and prints whether that was compiled. Root may write anywhere.
ONE_KERNEL = """
import os, pty, sys, trajectories as tj
from numba.core import event

if "terminal" in sys.argv:
    screen, terminal = pty.openpty()
    sys.stderr = open(terminal, "w")
if "read-only" in sys.argv:
    def refuse(name, arguments):
        if name == "open" and str(arguments[0]).startswith(os.environ["NUMBA_CACHE_DIR"]):
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                raise PermissionError(arguments[0])
    sys.addaudithook(refuse)
with event.install_recorder("numba:compile") as recorder:
    len(tj.CircularTraces(4, {"state": tj.Trace()}))
print("compiled" if recorder.buffer else "loaded")
if "terminal" in sys.argv:
    print("end", file=sys.stderr, flush=True)
    print(*iter(open(screen).readline, "end\\n"), sep="", end="")
"""


@pytest.mark.skipif(os.name == "nt", reason="it needs a pseudo-terminal")
def test_only_a_terminal_is_told_of_compiling_and_a_read_only_cache_spares_it(tmp_path):
    def run(cache, *arguments):
        folders = {"NUMBA_CACHE_DIR": str(tmp_path / cache), "TMPDIR": str(tmp_path / "temporary")}
        result = python("-c", ONE_KERNEL, *arguments, **folders)
        return (result.stdout + result.stderr).splitlines()

    (tmp_path / "temporary").mkdir()
    assert run("one") == ["compiled"]
    assert run("one", "terminal", "read-only") == ["loaded"]
    outcome, notice = run("two", "terminal", "read-only")
    assert outcome == "compiled"
    assert "python -m trajectories compile" in notice
    assert not [*(tmp_path / "two").iterdir(), *(tmp_path / "temporary").iterdir()]
