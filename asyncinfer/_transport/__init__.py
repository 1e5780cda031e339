"""Moves messages, tensors and frame marks between processes without making the host wait.

This folder also starts the child processes, and holds the code that differs by operating system.
"""
