"""The only two ways to Ray. Nothing else imports it, since it reads its settings on import."""

import contextlib
import functools
import os
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..._util.extras import needs

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this selects the loopback address
    "RAY_ENABLE_AUTO_CONNECT": "0",  # a stray call afterwards raises, and starts no default cluster
}
_imported_here = False


@contextlib.contextmanager
def local_cluster() -> Iterator[None]:
    """Run a private Ray cluster on this machine's loopback address for the `with` block.

    A default `ray.init()` listens on the machine's outside address and probes cloud metadata
    addresses. This does neither. Ray's processes get a temporary home; the caller keeps its own.

    Raises:
        RuntimeError: if Ray was imported beforehand, which is too late, or is connected already.
    """
    global _imported_here
    if "ray" in sys.modules and not _imported_here:
        raise RuntimeError(
            "Ray has been imported already, so it is too late to keep it on loopback. "
            "Import it inside the `with local_cluster():` block."
        )
    kept = {  # what workers would otherwise look for in the new home
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache")),
    }
    home = _home().name
    # Without this file, Ray asks the metadata addresses which cloud it runs in.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    homes = {"HOME": home, "USERPROFILE": home}  # Windows reads the second
    with _environment(_PRIVATE | kept | homes):
        with needs("ray"):
            import ray
        _imported_here = True
        if ray.is_initialized():
            raise RuntimeError("this process is connected to a Ray cluster already.")
        ray.init(address="local", include_dashboard=False)
    try:
        yield
    finally:
        ray.shutdown(wait_for_processes=True)


def connected() -> Any:
    """The `ray` module, if it has a cluster. Without one, any call would start a default one."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        raise RuntimeError(
            "this process is not connected to a Ray cluster. Join yours with "
            "ray.init(address=...), or start a private one: `with local_cluster():`."
        )
    return ray


@functools.cache
def _home() -> tempfile.TemporaryDirectory[str]:
    """One for the process: Ray remembers the token that it wrote there for its first cluster."""
    return tempfile.TemporaryDirectory(prefix="ray-home-")


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
