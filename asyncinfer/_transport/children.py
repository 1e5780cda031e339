"""Starts the worker and the planner as child processes, with a suitable Python interpreter."""

import importlib
import os
import socket
import subprocess
import sys
from typing import IO

from .._vocabulary.errors import UsageError
from . import greenlets, system

ROLE = "ASYNCINFER_CHILD"
"""Names the module that a child runs. A frozen application's start-up hook reads it."""
_MODULES = "asyncinfer._worker", "asyncinfer._planning"


def start(module: str, sock: socket.socket, log: IO[bytes] | None) -> subprocess.Popen[bytes]:
    """Run `module` in a new process that talks over `sock`, and close this end of it."""
    greenlets.check_can_start_children()
    env = os.environ | {
        ROLE: module,
        "ORT_DISABLE_TELEMETRY": "1",
        "OPENBLAS_NUM_THREADS": "1",  # numpy's own pool would only spin at start-up.
    }
    command = [sys.executable]
    if not getattr(sys, "frozen", False):
        # The child gets the host's import path, but without the script's folder and the working
        # directory. A user's file there could shadow a module that the child needs.
        home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        script_folder = os.path.dirname(os.path.realpath((sys.argv or [""])[0]))
        neighbours = script_folder, os.getcwd()
        paths = [p for p in map(os.path.abspath, map(str, sys.path)) if p not in neighbours]
        if home not in paths:
            # This package's folder goes last, unless another copy would then be found first.
            copies = (i for i, path in enumerate(paths) if os.path.isdir(f"{path}/asyncinfer"))
            paths.insert(next(copies, len(paths)), home)
        env["PYTHONPATH"] = os.pathsep.join(paths)
        command = [_interpreter(), "-P", "-m", module]
    # gevent starts a process with `os.fork`, and our fork hooks close every socket that a runtime
    # holds. So the child is given a duplicate, which those hooks do not know about.
    with sock, sock.dup() as copy:
        return system.start(command, env, copy, log)


def _interpreter() -> str:
    """The Python to run children with.

    A program that embeds Python may give its own path as `sys.executable`, as uWSGI does, or that
    of whichever Python is first on the PATH. Trying a file out could start a second server, so
    files are judged by their names.
    """
    if sys.orig_argv and _is_named_python(sys.executable):  # It was started from a command line.
        return sys.executable
    candidates = [*system.installed_pythons(), sys.executable]
    if spawn := sys.modules.get("multiprocessing.spawn"):
        chosen = os.fsdecode(spawn.get_executable() or "")
        if chosen != sys.executable and os.path.isfile(chosen):
            return chosen
    for path in candidates:
        if _is_named_python(path) and os.path.isfile(path):
            return path
    raise UsageError(
        f"this program embeds Python, and neither sys.executable ({sys.executable!r}) nor "
        f"{system.installed_pythons()[0]!r} is an interpreter; before making the Runtime, give "
        f"multiprocessing.set_executable() the path of a python{sys.version_info[0]}."
        f"{sys.version_info[1]}"
    )


def _is_named_python(path: str | None) -> bool:
    return os.path.basename(path or "").lower().startswith("python")


def take_over_if_child() -> None:
    """In a frozen application that was started as a child, run the child's module and exit.

    A frozen application is its own interpreter, so the child would otherwise run the application.
    """
    if getattr(sys, "frozen", False) and (module := os.environ.pop(ROLE, None)) in _MODULES:
        try:
            importlib.import_module(f"{module}.__main__").main()
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)
