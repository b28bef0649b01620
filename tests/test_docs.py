"""Every code block of the manual and every notebook runs as written."""

import contextlib
import importlib
import io
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import trajectories as tj
from trajectories.__main__ import main

from .helpers import ROOT, python
from .integrations import robots
from .test_package import PUBLIC

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
APART = ("README", "index", "recipes", "robots")  # these have tests of their own
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def check_command(line):
    """These set the tests up, or have tests of their own, so here they need only be understood."""
    program, *words = shlex.split(line, comments=True)
    if program == "make":
        [target] = words
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        return
    assert [program, *words[:2]] == ["python", "-m", "trajectories"]
    command = mock.patch(f"trajectories.commands.{words[2]}.run")
    with command as called, mock.patch("sys.argv", words[1:]):
        main()
    called.assert_called_once()


def run(page):
    """Run a page from top to bottom, and return what it defined.

    A `text` block is what the code before it prints. So is a `console` block, but for its numbers.
    """
    namespace, printed = {"__name__": "__main__"}, io.StringIO()
    for language, code in blocks(page):
        if language == "sh":
            for line in code.splitlines():
                check_command(line)
        elif language == "dockerfile":
            [line] = re.findall(r"^RUN (.*)", code, re.MULTILINE)
            check_command(line)
        elif language == "text":
            assert printed.getvalue() == code
        elif language == "console":
            assert re.sub(r"\d+", "0", printed.getvalue()) == re.sub(r"\d+", "0", code)
        elif "import multiprocessing" in code:  # whose processes import the script
            Path("script.py").write_text(code, encoding="utf-8")
            python("-W", "error::UserWarning", "script.py", cwd=Path.cwd())
        elif "ShardedReplay(" not in code:  # which runs with the other tests that need a cluster
            assert language == "python"
            with contextlib.redirect_stdout(printed := io.StringIO()):
                exec(compile(code, page.name, "exec"), namespace)
    return namespace


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) and page.stem not in APART],
    ids=lambda page: page.name,
)
def test_a_pages_code_runs_and_prints_what_it_shows(page):
    run(page)


def test_the_page_on_robots_runs_on_tiny_datasets(tmp_path):
    robots.write_lerobot(tmp_path / "pick_cube")
    robots.write_robomimic(tmp_path / "lift.hdf5")
    robots.write_zarr(tmp_path / "pusht.zarr")
    pusht = run(DOCS / "robots.md")["pusht"]
    assert pusht.episodes().steps.tolist() == list(robots.LENGTHS)
    assert robots.counted(pusht["state"]["image"]) == pusht["action"][:, 0].tolist() == [*range(27)]


def test_the_readme_gets_to_a_dqn_batch_a_verdict_two_actors_and_action_chunks(tmp_path):
    robots.write_lerobot(tmp_path / "pick_cube")
    defined = run(ROOT / "README.md")
    assert (defined["trajectory"].controller.sampled, defined["target"].shape) == (1001, (64,))
    assert defined["actions"].shape[:2] == defined["mask"].shape == (sum(robots.LENGTHS), 16)


def test_the_tutorials_agent_learns():
    returns = run(DOCS / "index.md")["returns"]
    assert sum(returns[:10]) / 10 < 40
    assert sum(returns[-10:]) / 10 > 80


@pytest.mark.parametrize("index", range(len(blocks(DOCS / "recipes.md"))))
def test_each_recipe_runs_on_its_own(index):
    language, code = blocks(DOCS / "recipes.md")[index]
    assert (language, "assert " in code) == ("python", True)
    assert len(code.splitlines()) < 15
    exec(compile(code, "recipes.md", "exec"), {"np": np, "tj": tj})


def test_each_algorithms_sampler_draws_a_batch():
    table = (DOCS / "samplers.md").read_text(encoding="utf-8").split("\n## ")[1]
    names = {"tj": tj, "compute_reward": lambda achieved, desired, steps: achieved == desired}
    traces, state = tj.CircularTraces(200), {"achieved_goal": 0, "desired_goal": 1}
    for _ in range(200):
        traces.push(state=state, action=0, reward=0, memory=0, latent=0, next_state=state)
    made = [eval(call, names) for call in re.findall(r"`(tj\..*?)`", table)]
    batches = [each.sample(traces) for each in made if hasattr(each, "sample")]
    assert len(batches) == table.count("\n|") - 2


@pytest.mark.parametrize("module", PUBLIC)
def test_the_list_of_names_has_every_public_one_and_no_other(module):
    page = (DOCS / "api.md").read_text(encoding="utf-8")
    top, others = page.split("\n## Other modules\n")
    sections = {"trajectories": top}
    for rows in others.split("\n| [`")[1:]:
        sections[f"trajectories.{rows.split('`')[0]}"] = rows
    listed = re.findall(r"\| `(\w+)` \| \w", sections[module])
    assert sorted(listed) == sorted(importlib.import_module(module).__all__)
    assert f"::: {module}\n" in (DOCS / "reference.md").read_text(encoding="utf-8")


def test_the_changelog_begins_with_this_version():
    newest = re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.M)[1]
    assert tj.__version__.startswith(f"{newest}.")


@pytest.mark.parametrize(("lacks", "test_runs"), [("nothing", 2), ("tqdm", 1), ("hypothesis", 0)])
def test_make_gpu_checks_and_tests_first_and_installs_nothing(lacks, test_runs, tmp_path):
    stand_in = tmp_path / "python"  # it fails to import one package, and says what else it is given
    stand_in.write_text(f'case "$*" in -c*{lacks}*) exit 1;; -c*) ;; *) echo "ran $*";; esac\n')
    command = ["make", "-s", "-C", ROOT, "gpu", f"PYTHON=sh {stand_in}"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert re.findall(r"^ran -m (\S+)", printed, re.MULTILINE) == [
        "trajectories",
        *["pytest"] * test_runs,
        "benchmarks.device",
        "benchmarks.device_traces",
    ]
    assert printed.count("Skipped") == 2 - test_runs


def test_the_script_draws_the_pictures_that_the_pages_show(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pictures.py", str(tmp_path)])
    runpy.run_path(str(DOCS / "pictures.py"), run_name="__main__")
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    shown = set(re.findall(r"(\w+\.png)\)", text)) - {"speed.png"}
    assert {path.name for path in tmp_path.iterdir()} == shown


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.name)
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    monkeypatch.setenv("SHORT_RUN", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300).execute(cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
