"""Waiting for a job, from a thread or from a task, and taking its result."""

import copy
from typing import Any

from ..._vocabulary.errors import UnfinishedError
from .. import options
from ..process.connection import Connection
from ..state.states import WITHDRAWN, JobState
from .signals import block_until, current_loop


def block_for(connection: Connection, job: JobState, timeout: float | None) -> Any:
    seconds = options.timeout(timeout)
    if job.phase < WITHDRAWN:
        try:
            connection.before_waiting(job, blocking=True)
            if not block_until(job, seconds):
                raise UnfinishedError(f"the job did not finish within {timeout} s; it goes on")
        finally:
            connection.after_waiting(job)
    return result_of(job)


async def wait_for(connection: Connection, job: JobState) -> Any:
    try:
        if job.phase < WITHDRAWN:
            connection.before_waiting(job, blocking=False)
        await current_loop().until(job)
    finally:
        connection.after_waiting(job)
    return result_of(job)


def result_of(job: JobState) -> Any:
    if job.phase < WITHDRAWN:
        raise UnfinishedError("the job has not finished; check done(), or await or wait() first")
    job.is_collected = True
    if job.outcome == "done":
        return job.value
    raise copy.copy(job.value)  # One error may serve many jobs, and raising alters it.
