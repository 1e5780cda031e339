"""Runs ahead of a frozen application's own script, which a worker or planner must never reach."""

import os

if "ASYNCINFER_CHILD" in os.environ:
    import asyncinfer  # noqa: F401  It takes over the process.
