"""`make mutants`: a small change to a kernel must fail a test, or be explained in mutants.txt.

A copy of the package is compiled once, with all its mutants behind a switch. The tests run on it
unmutated, which tells for each test the mutants that would have changed a value. Then a child is
forked for each mutant, and runs those tests until one fails, crashes or hangs.

Arguments choose mutants by how their names begin: `python -m tests.mutants ring.steps_ahead cut`.
"""

import ast
import collections
import copy
import functools
import gc
import itertools
import mmap
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import hypothesis
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
COPY = ROOT / "build" / "mutants"
KERNELS = "write", "ring", "eligible", "select", "sieve", "cut", "fold", "gather"
EDGES = "test_kernel_edges.py"  # where a test that kills a survivor goes
TESTS = [EDGES, "samplers", "test_state_machine.py::TestMachine"]
TESTS += [f"traces/test_{name}.py" for name in ("address", "episodes", "prioritized", "push")]
TESTS += [
    "traces/test_device.py::test_pushes_and_extends_store_and_warn_as_on_the_host",
    "integrations/gymnasium/test_record_simulators.py"
    "::test_after_a_lost_life_batches_have_the_stacks_that_the_environment_gave",
]
SECONDS = 8.0  # of the likeliest tests, after which a mutant has survived
SECONDS_IF_EXPLAINED = 0.5  # of tests, in search of one that proves the explanation wrong

BOUNDARIES = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
SIGNS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
CYCLES = "WRITES RESIZES", "RESETS UPDATES", "CLOSED OPEN FLAGGED JOINING", "FIRST JOINED"
CYCLES += "DROPPED GAP", "STEPS EPISODES", "GO_ON END JOIN", "NO_END SAME_STATE OTHER_STATE"
SWAPS = {a: b for x in map(str.split, CYCLES) for a, b in itertools.pairwise([*x, x[0]])}

# CELLS[0] is the mutant that is on, and CELLS[k] counts the values that mutant k would change.
SWITCH = """
import llvmlite.binding, numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from .jit import kernel

CELLS = np.zeros(4096, np.int64)
llvmlite.binding.add_symbol("mutant_cells", CELLS.ctypes.data)

@intrinsic
def pick(typing_context, k, mutated, original):
    def generate(context, builder, signature, args):
        k, mutated, original = args
        cells = builder.module.globals.get("mutant_cells")
        if cells is None:
            cells = ir.GlobalVariable(builder.module, ir.ArrayType(k.type, 4096), "mutant_cells")
        on, count = builder.gep(cells, [k.type(0)] * 2), builder.gep(cells, [k.type(0), k])
        compare = builder.fcmp_ordered if isinstance(kind, types.Float) else builder.icmp_signed
        differs = builder.zext(compare("!=", mutated, original), k.type)
        builder.store(builder.add(builder.load(count), differs), count)
        return builder.select(builder.icmp_signed("==", builder.load(on), k), mutated, original)

    kind = typing_context.unify_pairs(types.unliteral(mutated), types.unliteral(original))
    return kind(types.int64, kind, kind), generate

@kernel
def pick_min(k, a, b):
    return pick(k, max(a, b), min(a, b))

@kernel
def pick_max(k, a, b):
    return pick(k, min(a, b), max(a, b))
"""


def call(function, *arguments):
    nodes = [x if isinstance(x, ast.AST) else ast.Constant(x) for x in arguments]
    return ast.Call(ast.Name(function), nodes, [])


def only_fetches(node):
    if isinstance(node, ast.If | ast.For):
        return all(map(only_fetches, node.body + node.orelse))
    return isinstance(node, ast.Expr) and "fetch" in ast.unparse(node).partition("(")[0]


class Mutator(ast.NodeTransformer):
    """Puts `pick(k, mutated, original)` at each site. `names[k - 1]` is the mutant's name."""

    def __init__(self, module, names):
        self.module, self.names, self.function, self.texts = module, names, None, []

    def number(self, change, text=None):
        name = plain = f"{self.module}.{self.function}: {text or self.texts[-1]}  [{change}]"
        repeats = itertools.count(2)
        while name in self.names:
            name = f"{plain} #{next(repeats)}"
        self.names.append(name)
        return len(self.names)

    def visit(self, node):
        if isinstance(node, ast.FunctionDef):
            is_mutated = node.decorator_list and not node.name.startswith("_fetch")
            self.function = node.name if is_mutated else None
        elif isinstance(node, ast.Module):
            return self.generic_visit(node)
        elif getattr(node, "col_offset", None) == 0:
            return node
        if not self.function or only_fetches(node):
            return node
        self.texts.append(ast.unparse(node))
        before, node = copy.deepcopy(node), self.generic_visit(node)
        node = self.mutate(node, before)
        self.texts.pop()
        return node

    def mutate(self, node, before):
        """`node` has the mutants of its parts already, and `before` has none."""
        match node:
            case ast.Compare():
                for i, old in enumerate(map(type, before.ops)):
                    if new := BOUNDARIES.get(old):
                        mutated = copy.deepcopy(before)
                        mutated.ops[i] = new()
                        k = self.number(f"{SIGNS[old]} to {SIGNS[new]}")
                        node = call("pick", k, mutated, node)
            case ast.BinOp(op=ast.Add() | ast.Sub(), right=ast.Constant(1)):
                node.right = call("pick", self.number("1 to 0"), 0, 1)
            case ast.AugAssign(op=ast.Add() | ast.Sub(), value=ast.Constant(1)):
                node.value = call("pick", self.number("1 to 0"), 0, 1)
            case ast.BoolOp():  # only one of the two may be evaluated
                is_and = isinstance(node.op, ast.And)
                k = self.number("and to or" if is_and else "or to and")
                before.op = ast.Or() if is_and else ast.And()
                node = ast.IfExp(call("pick", k, True, False), before, node)
            case ast.Call(func=ast.Name("min" | "max" as name), args=[one, other]):
                if name == "min" and isinstance(other, ast.Name):
                    k = self.number(f"{other.id} to {other.id} - 1")
                    other = ast.BinOp(other, ast.Sub(), call("pick", k, 1, 0))
                k = self.number("min to max" if name == "min" else "max to min")
                node = call(f"pick_{name}", k, one, other)
            case ast.Name(name) if name in SWAPS:
                k = self.number(f"{name} to {SWAPS[name]}", self.texts[-2])
                node = call("pick", k, ast.Name(SWAPS[name]), node)
        return node


def write_the_copy():
    """Returns the mutants' names. Files keep their times, so that numba's cache stays good."""
    shutil.rmtree(COPY / "trajectories", ignore_errors=True)
    shutil.copytree(ROOT / "trajectories", COPY / "trajectories")
    folder, names = COPY / "trajectories" / "kernels", []
    (folder / "switch.py").write_text(SWITCH)
    for module in KERNELS:
        path = folder / f"{module}.py"
        tree, was = Mutator(module, names).visit(ast.parse(path.read_text())), path.stat()
        path.write_text(f"from .switch import *\nfrom .tables import *\n{ast.unparse(tree)}")
        os.utime(path, (was.st_atime, was.st_mtime))
    return names


def read_explained():
    """Each paragraph is some mutants' names, and then their reason, indented."""
    names = set()
    for paragraph in (ROOT / "tests" / "mutants.txt").read_text().strip().split("\n\n")[1:]:
        lines = paragraph.splitlines()
        assert lines[-1].startswith(" "), f"no reason is given for {lines[-1]}"
        names |= {line for line in lines if not line.startswith(" ")}
    return names


class Hunt:
    """A pytest plugin, which runs the tests in its own way."""

    def __init__(self, names, cells):
        self.names, self.cells, self.tests = names, cells, []
        self.running = np.frombuffer(mmap.mmap(-1, 8), np.int64)  # children write their test here
        self.kills, self.sound, self.forked = collections.Counter(), set(), False

    def pytest_collection(self):
        unshrunk = hypothesis.settings(phases=["explicit", "generate"])
        hypothesis.settings.register_profile("mutants", unshrunk)
        hypothesis.settings.load_profile("mutants")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call):
        if self.forked and call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            os._exit(1)

    def pytest_runtestloop(self, session):
        for item in session.items:
            run = functools.partial(item.ihook.pytest_runtest_protocol, item=item, nextitem=None)
            if item.path.name == "test_state_machine.py":
                self.record_examples(item.module.Machine)
                run()
            else:
                self.begin()
                run()
                self.end(item.nodeid, run)
        if not session.testsfailed:
            gc.freeze()  # or each child would copy the whole heap
            session.testsfailed = self.report()
        return True

    def report(self):
        """Try the mutants. Returns how many things are wrong."""
        explained, counts = read_explained(), collections.Counter()
        for name in sorted(explained - set(self.names)):
            counts["stale"] += 1
            print(f"\nexplained, but there is no such mutant: {name}", end="")
        for k, name in enumerate(self.names, 1):
            if name.startswith(tuple(sys.argv[1:]) or ""):
                killer = self.killer(k, SECONDS_IF_EXPLAINED if name in explained else SECONDS)
                if name in explained:
                    outcome = "stale" if killer else "explained"
                else:
                    outcome = "killed" if killer else "survived"
                counts[outcome] += 1
                if outcome == "stale":
                    print(f"\nexplained, but killed by {killer}: {name}", end="", flush=True)
                elif outcome == "survived":
                    print(f"\nsurvived: {name}", end="", flush=True)
        print("\nmutants:", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
        return counts["stale"] + counts["survived"]

    def begin(self):
        self.cells[:], self.began = 0, time.thread_time()

    def end(self, name, run):
        self.tests.append((name, run, time.thread_time() - self.began, self.cells.copy()))

    def record_examples(self, machine):
        """Each example of the state machine becomes a test, which needs no Hypothesis."""
        steps, teardown = [], machine.teardown

        def recorded(function):
            @functools.wraps(function)
            def step(state, **arguments):
                if not steps:
                    self.begin()
                steps.append((function, arguments))
                function(state, **arguments)

            return step

        def replay(example):
            state = machine()
            for function, arguments in example:
                function(state, **arguments)
                state.agrees_with_the_model()
            teardown(state)

        def finish(state):
            teardown(state)
            if steps:
                self.end(f"example {len(self.tests)}", functools.partial(replay, steps.copy()))
            steps.clear()

        found = machine.setup_state()
        for rule in found.rules + found.initializers:
            rule.function = recorded(rule.function)
        machine.teardown = finish

    def first_failure(self, k, tests):
        """Which of these tests fails first in a child that has mutant `k` on, if any."""
        if pid := os.fork():
            return int(self.running[0]) if os.waitpid(pid, 0)[1] else None
        try:
            self.forked, self.cells[0] = True, k
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.dup2(1, 2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))  # some grow without end
            resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
            for self.running[0] in tests:
                _, run, seconds, _ = self.tests[self.running[0]]
                signal.setitimer(signal.ITIMER_PROF, 1 + 4 * seconds)
                signal.alarm(120)
                run()
            os._exit(0)
        finally:
            os._exit(1)

    def killer(self, k, budget):
        """The name of a test that mutant `k` fails, of those that fit in so many seconds."""
        function = self.names[k - 1].partition(":")[0]

        def promise(i):
            name, _, seconds, changed = self.tests[i]
            odds = 1 + 10 * self.kills[function, i] + 5 * (EDGES in name or "example" in name)
            return odds * np.log1p(changed[k]) / (seconds + 0.02)

        tests = sorted(filter(promise, range(len(self.tests))), key=promise, reverse=True)
        spent = itertools.accumulate((self.tests[i][2] + 0.005 for i in tests), initial=0)
        tests = [i for i, seconds in zip(tests, spent, strict=False) if seconds < budget]
        if (i := self.first_failure(k, tests)) is None:
            return None
        if i not in self.sound and self.first_failure(0, [i]) is not None:
            sys.exit(f"{self.tests[i][0]} fails in a child with no mutant on")
        self.sound.add(i)
        self.kills[function, i] += 1
        return self.tests[i][0]


def main():
    names = write_the_copy()
    # With bounds checks, a stray index fails every time. Optimizing more would only take longer.
    os.environ.update(NUMBA_CACHE_DIR=str(COPY / "cache"), NUMBA_BOUNDSCHECK="1", NUMBA_OPT="1")
    os.environ.update(OMP_NUM_THREADS="1")
    sys.path.insert(0, str(COPY))
    from trajectories.kernels.switch import CELLS

    from trajectories.commands import compile

    compile.run()  # now, so that no test's time includes it
    assert len(names) < len(CELLS)
    paths = [str(ROOT / "tests" / name) for name in TESTS]
    with tempfile.TemporaryDirectory() as tempfile.tempdir:  # killed children clear nothing away
        options = ["-qs", "-p", "no:faulthandler", "--disable-warnings"]
        return pytest.main([*options, *paths], [Hunt(names, CELLS)])


if __name__ == "__main__":
    sys.exit(main())
