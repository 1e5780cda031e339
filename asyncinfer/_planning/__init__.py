"""The planner turns a model file into a plan, which says how to run the model in short slices.

Planning has two halves. `optimise` has ONNX Runtime (ORT) optimise the graph, and saves the result
in the cache. `planner` then times each node, splits the nodes that take too long, cuts the graph
into slices, and checks that the slices give the same answer as the whole model.

Planning runs in a process of its own. The worker imports only `cache`, which does not need the
`onnx` package.
"""
