"""Starting the worker process, talking to it, and ending it."""
