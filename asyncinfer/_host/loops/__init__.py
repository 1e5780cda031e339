"""Fitting into the application's own loop: frame marks, coroutines, waits and callbacks."""
