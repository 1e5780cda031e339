"""Starting the worker and the planner."""

import importlib
import os
import socket
import subprocess
import sys
from typing import IO

from . import system

ROLE = "ASYNCINFER_CHILD"
"""Names the module that a child runs. A frozen application's start-up hook reads it."""
_MODULES = "asyncinfer._worker", "asyncinfer._planning"


def start(module: str, sock: socket.socket, log: IO[bytes] | None) -> subprocess.Popen[bytes]:
    """Run `module` in a new process that talks over `sock`, and close this end of it."""
    env = os.environ | {
        ROLE: module,
        "ORT_DISABLE_TELEMETRY": "1",
        "OPENBLAS_NUM_THREADS": "1",  # numpy's own pool would only spin at start-up.
    }
    command = [sys.executable]
    if not getattr(sys, "frozen", False):
        # The child finds what the host finds, but a script's neighbours must not shadow it.
        home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        script_folder = os.path.dirname(os.path.realpath((sys.argv or [""])[0]))
        paths = [p for p in map(str, sys.path) if p not in ("", script_folder, os.getcwd())]
        if home not in paths:  # It goes last, unless another copy of the package would be found.
            copies = (i for i, path in enumerate(paths) if os.path.isdir(f"{path}/asyncinfer"))
            paths.insert(next(copies, len(paths)), home)
        env["PYTHONPATH"] = os.pathsep.join(paths)
        command += ["-P", "-m", module]
    with sock:
        return system.start(command, env, sock, log)


def take_over_if_child() -> None:
    """A frozen application is its own interpreter. Started as a child, it must not run itself."""
    if getattr(sys, "frozen", False) and (module := os.environ.pop(ROLE, None)) in _MODULES:
        try:
            importlib.import_module(f"{module}.__main__").main()
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)
