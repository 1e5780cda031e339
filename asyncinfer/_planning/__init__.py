"""Model in, plan out: optimise, time each node, split the long ones, cut, and check.

This runs in a process of its own. The worker imports only `cache`, which does without `onnx`.
"""
