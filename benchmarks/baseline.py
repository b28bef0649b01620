"""Another checkout of the package as a contender, in a process that waits for its turns.

That process has the other checkout's package, with this one's benchmarks and harness. So whatever
it runs must use only public names, and inner ones that the last release has too.
"""

import functools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def checkout(folder: Path) -> Path:
    if not (folder / "trajectories/__init__.py").is_file():
        raise SystemExit(f"--baseline takes a checkout of this project, but {folder} is none.")
    return folder.resolve()


class Baseline:
    def __init__(self, folder: Path) -> None:
        command = [sys.executable, "-m", __name__, checkout(folder)]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, cwd=ROOT, **pipes)

    def ask(self, *request: Any) -> Any:
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        try:
            return pickle.load(self.process.stdout)
        except EOFError:
            raise SystemExit("the baseline's process failed.") from None

    def timers(self, make: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """Call `make` there, for a dict of timers. Those that an earlier call made are dropped."""
        module = sys.modules[make.__module__].__spec__.name  # which is never "__main__"
        names = self.ask("make", module, make.__name__, arguments)
        return {name: functools.partial(self.ask, "time", name) for name in names}


def serve(folder: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that is printed lands among the answers
    sys.path.insert(0, folder)
    import trajectories.commands

    sys.path.remove(folder)
    trajectories.commands.__path__.insert(0, str(ROOT / "trajectories/commands"))
    timers: dict[str, Any] = {}
    while sys.stdin.buffer.peek():
        match pickle.load(sys.stdin.buffer):
            case "make", module, name, arguments:
                timers.clear()
                timers = getattr(__import__(module, fromlist=[name]), name)(*arguments)
                answer = list(timers)
            case "time", name, calls:
                answer = timers[name](calls)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
