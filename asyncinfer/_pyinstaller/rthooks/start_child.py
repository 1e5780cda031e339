"""Runs ahead of a frozen application's own script, which a worker or planner must never reach."""

import os

if "ASYNCINFER_CHILD" in os.environ:
    from asyncinfer._transport.children import take_over_if_child

    take_over_if_child()
