"""Inputs on their way to the worker, and results on their way back."""
