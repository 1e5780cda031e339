"""Choosing which nodes of a model to quantise to int8, while keeping the error within a bound.

`search` leads the work. `floats` prepares the float model, `harm` estimates the error that each
node would add, and `forms` calls ONNX Runtime's (ORT's) tools to do the quantising. `measuring` and
`channels` measure the error and speed of the result.
"""
