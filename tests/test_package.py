"""What holds for the package as a whole."""

import ast
import graphlib
import importlib
import importlib.util
import inspect
import shutil
import sys

import pytest

from .helpers import ROOT, python

PACKAGE = ROOT / "trajectories"

#: Each part may import only those before it.
ORDER = """
kernels _util errors ragged batch checkpoints traces samplers transforms controllers pacing
trajectory loading plotting returns testing _legacy __init__ integrations examples commands __main__
""".split()  # noqa: SIM905

#: How parts talk to the rest of the package. docs/architecture.md says that these are no promise.
INNER = """
part_arguments inner_parts part_state load_part_state stream_entropy reseed_stream from_arguments
run_in_mode run_unrandom meet_sampler leaves_host allocator send_ahead run_part taught study
is_learning check_replaced owed eligible_mass select_starts
follow_clients show_stacks form draft_batch make_column random_stream tally
""".split()  # noqa: SIM905

PUBLIC = """
trajectories trajectories.returns trajectories.testing trajectories.integrations.gymnasium
trajectories.integrations.sb3 trajectories.integrations.minari trajectories.integrations.torch
trajectories.integrations.ray trajectories.integrations.d4rl trajectories.integrations.lerobot
trajectories.integrations.robomimic
""".split()  # noqa: SIM905


def imports(path, root):
    """The full name of everything that a file imports, in functions too."""
    package = ".".join(path.relative_to(root).parent.parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def module_graph(package):
    """For each module, the package's modules that it imports."""
    paths = {
        ".".join(x.relative_to(package.parent).with_suffix("").parts): x
        for x in package.rglob("*.py")
    }

    def module_of(name):
        while name not in paths and f"{name}.__init__" not in paths:
            name = name.rpartition(".")[0]
        return name if name in paths else f"{name}.__init__"

    return {
        module: {
            module_of(x) for x in imports(path, package.parent) if x.split(".")[0] == package.name
        }
        for module, path in paths.items()
    }


def check_imports(package):
    graph = module_graph(package)
    graphlib.TopologicalSorter(graph).prepare()
    for module, others in graph.items():
        _, part, *rest = module.split(".")
        for other in others:
            _, its_part, *its_rest = other.split(".")
            assert ORDER.index(its_part) <= ORDER.index(part), f"{module} imports {other}"
            if part == its_part == "integrations":
                shared = ("__init__", "_datasets", "_stacks")
                assert its_rest[0] in (rest[0], *shared), f"{module} imports {other}"
    for path in package.rglob("*.py"):
        tops = {name.split(".")[0] for name in imports(path, package.parent)}
        assert "numba" not in tops or "kernels" in path.parts, f"{path} imports numba"


def test_imports_point_one_way():
    check_imports(PACKAGE)


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("kernels/ring.py", "from .tree import refresh"),
        ("kernels/ring.py", "from ..errors import warn"),
        ("integrations/minari.py", "from .ray import Client"),
        ("returns.py", "def late():\n    import numba"),
    ],
)
def test_an_import_the_wrong_way_is_noticed(file, line, tmp_path):
    copy = shutil.copytree(
        PACKAGE, tmp_path / PACKAGE.name, ignore=shutil.ignore_patterns("__pyc*")
    )
    with (copy / file).open("a") as source:
        print(line, file=source)
    with pytest.raises((AssertionError, graphlib.CycleError)):
        check_imports(copy)


def test_the_integrations_reach_behind_the_traces_through_one_module():
    graph = module_graph(PACKAGE)
    used = {x for module in graph if ".integrations." in module for x in graph[module]}
    assert "trajectories.__init__" in used
    inner = {x for x in used if x.split(".")[1] in ("traces", "kernels")}
    assert inner <= {"trajectories.traces.backstage", "trajectories.traces.actors.rows"}


@pytest.mark.parametrize("path", sorted(PACKAGE.glob("examples/[a-z]*.py")), ids=lambda x: x.stem)
def test_an_example_imports_only_public_names(path):
    public = {f"{x}.{name}" for x in PUBLIC for name in importlib.import_module(x).__all__}
    ours = {name for name in imports(path, ROOT) if name.startswith("trajectories")}
    assert ours - public == {"trajectories"}


def test_an_actor_pushes_samples_and_saves_without_torch(tmp_path):
    code = """
import sys, trajectories as tj
trajectory = tj.Trajectory(tj.CircularTraces(4), tj.MultiStepSampler(n=2, batch_size=2))
trajectory.push(state=[0.5], next_state=[1.5])
trajectory.save("replay")
tj.load("replay").sample().padded()
print(*sys.modules)
"""
    loaded = set(python("-c", code, cwd=tmp_path).stdout.split())
    assert not loaded & {"torch", "gymnasium", "matplotlib", "tqdm", "ray", "hypothesis"}


def test_an_install_with_nowhere_to_cache_works(tmp_path):
    """Files stand where the cache folders would go, which stops root too."""
    shutil.copytree(
        PACKAGE, tmp_path / "trajectories", ignore=shutil.ignore_patterns("__pycache__")
    )
    blocked = tmp_path / "trajectories/kernels/__pycache__"
    blocked.touch()
    code = """
import trajectories as tj
traces = tj.CircularTraces(4)
traces.push(state=0, next_state=1)
print(tj.__file__, len(traces))
"""
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    printed = python("-c", code, cwd=tmp_path, **folders).stdout
    assert printed == f"{tmp_path / 'trajectories/__init__.py'} 1\n"


@pytest.mark.parametrize(
    ("module", "missing", "extra"),
    [
        ("integrations.gymnasium", "gymnasium", "gymnasium"),
        ("integrations.sb3", "stable_baselines3", "sb3"),
        ("integrations.minari", "minari", "minari"),
        ("integrations.lerobot", "av", "lerobot"),
        ("integrations.robomimic", "h5py", "robomimic"),
        ("testing", "hypothesis", "testing"),
    ],
)
def test_a_missing_extra_is_named(module, missing, extra, monkeypatch):
    for name in list(sys.modules):
        if name.startswith((f"trajectories.{module}", f"{missing}.")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "\.\[{extra}\]"'):
        importlib.import_module(f"trajectories.{module}")
    assert f"\n{extra} =" in (ROOT / "setup.cfg").read_text()


def signature(function):
    """Names, kinds and defaults, without annotations."""
    full = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in full.parameters.values()]
    return str(full.replace(parameters=parameters, return_annotation=full.empty))


def surface():
    for module in map(importlib.import_module, PUBLIC):
        for name in module.__all__:
            thing, title = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(thing):
                yield title + signature(thing)
            elif issubclass(thing, BaseException):
                yield f"{title}: {thing.__base__.__name__}"
            else:
                own = vars(thing).get("__init__")
                yield title + (signature(own).replace("self, ", "") if own else signature(thing))
                ours = [
                    kind for kind in thing.__mro__ if kind.__module__.startswith("trajectories")
                ]
                members = {m for kind in ours for m in vars(kind) if hasattr(kind, m)}
                members.update(*map(inspect.get_annotations, ours))
                for member in sorted(m for m in members if m[0] != "_" and m not in INNER):
                    value = getattr(thing, member, None)
                    yield f"{title}.{member}" + (
                        signature(value) if callable(value) and inspect.isroutine(value) else ""
                    )


def test_the_public_surface_is_what_was_promised():
    """Lines may be added to the file. Changing or removing one breaks users' programs."""
    assert list(surface()) == (ROOT / "tests/public_surface.txt").read_text().splitlines()
