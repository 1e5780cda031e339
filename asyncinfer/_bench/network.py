"""A network with the layers and sizes of YOLOv5s and seeded random weights. It detects nothing.

The benchmark runs this network when it is given no model, so that nothing has to be downloaded.
"""

import itertools
import math
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

_ANCHORS, _VALUES = 3, 85


class _Net:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.weights: list[Any] = []
        self.channels = {"images": 3}
        self._random = np.random.default_rng(5)
        self._names = (f"t{number}" for number in itertools.count())

    def constant(self, array: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(array, next(self._names)))
        return str(self.weights[-1].name)

    def op(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = next(self._names)
        self.nodes.append(helper.make_node(operator, inputs, [name], name=name, **attributes))
        self.channels[name] = self.channels[inputs[0]]
        return name

    def conv(self, x: str, out: int, size: int = 1, stride: int = 1, *, silu: bool = True) -> str:
        shape = out, self.channels[x], size, size
        weight = self._random.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))
        bias = self._random.standard_normal(out, np.float32) * 0.1
        window = {
            "kernel_shape": [size] * 2,
            "strides": [stride] * 2,
            "pads": [(size - 1) // 2] * 4,
        }
        y = self.op("Conv", x, self.constant(weight * 1.5), self.constant(bias), **window)
        self.channels[y] = out
        return self.op("Mul", y, self.op("Sigmoid", y)) if silu else y

    def concat(self, *inputs: str) -> str:
        y = self.op("Concat", *inputs, axis=1)
        self.channels[y] = sum(self.channels[x] for x in inputs)
        return y

    def c3(self, x: str, out: int, depth: int, *, shortcut: bool = True) -> str:
        y = self.conv(x, out // 2)
        for _ in range(depth):
            z = self.conv(self.conv(y, out // 2), out // 2, 3)
            y = self.op("Add", y, z) if shortcut else z
        return self.conv(self.concat(y, self.conv(x, out // 2)), out)

    def sppf(self, x: str) -> str:
        pools = [self.conv(x, 256)]
        for _ in range(3):
            pools.append(self.op("MaxPool", pools[-1], kernel_shape=[5, 5], pads=[2] * 4))
        return self.conv(self.concat(*pools), 512)

    def up(self, x: str) -> str:
        scales = self.constant(np.array([1, 1, 2, 2], np.float32))
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self.op("Resize", x, "", scales, **modes)

    def head(self, x: str, height: int, width: int) -> str:
        y = self.conv(x, _ANCHORS * _VALUES, silu=False)
        grid = (height, width) if height else (-1, 1)
        y = self.op("Reshape", y, self.constant(np.array([1, _ANCHORS, _VALUES, *grid])))
        y = self.op("Sigmoid", self.op("Transpose", y, perm=[0, 1, 3, 4, 2]))
        return self.op("Reshape", y, self.constant(np.array([1, -1, _VALUES])))


def detector(width: int = 640, height: int = 640) -> bytes:
    """Return the ONNX model for images of this size. Both sides must be multiples of 32.

    With 0 for both, the model takes images of any such size.
    """
    net = _Net()
    x = net.c3(net.conv(net.conv("images", 32, 6, 2), 64, 3, 2), 64, 1)
    p3 = net.c3(net.conv(x, 128, 3, 2), 128, 2)
    p4 = net.c3(net.conv(p3, 256, 3, 2), 256, 3)
    p5 = net.conv(net.sppf(net.c3(net.conv(p4, 512, 3, 2), 512, 1)), 256)
    p4 = net.conv(net.c3(net.concat(net.up(p5), p4), 256, 1, shortcut=False), 128)
    small = net.c3(net.concat(net.up(p4), p3), 128, 1, shortcut=False)
    medium = net.c3(net.concat(net.conv(small, 128, 3, 2), p4), 256, 1, shortcut=False)
    large = net.c3(net.concat(net.conv(medium, 256, 3, 2), p5), 512, 1, shortcut=False)
    levels = {8: small, 16: medium, 32: large}
    heads = [net.head(x, height // stride, width // stride) for stride, x in levels.items()]
    net.nodes.append(helper.make_node("Concat", heads, ["detections"], name="detections", axis=1))
    boxes = sum(_ANCHORS * (height // stride) * (width // stride) for stride in levels)
    declare = helper.make_tensor_value_info
    graph = helper.make_graph(
        net.nodes,
        "yolov5s-shaped",
        [declare("images", TensorProto.FLOAT, [1, 3, height or "height", width or "width"])],
        [declare("detections", TensorProto.FLOAT, [1, boxes or "boxes", _VALUES])],
        net.weights,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return bytes(model.SerializeToString())
