"""The worker process, which runs the jobs that the host (the user's process) sends.

A job first goes to a source (`sources`, `language`), the object that looks after one kind of job.
The source describes one pass through the model as `Work`, which is queued as a `Run`.

The scheduling policy decides which run goes next and gives it a grant: permission to compute the
whole model, or some of the slices that a plan has cut the model into. The `Launcher` hands that
much of the run, a `Step`, to a lane. A lane is a pool of threads that compute at one priority, or
that feed a GPU. The result, a `Product`, goes back to the source, which answers the job or
describes more work.

The controller's thread owns all of this state. Lanes and other threads only do the tasks that the
controller hands them, and report back.
"""
