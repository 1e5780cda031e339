"""Random small graphs, with odd sizes, branches, loops and lengths that depend on the data."""

import numpy as np

from .helpers import build

_UNARY = (
    "Relu", "Sigmoid", "Tanh", "Elu", "Selu", "Celu", "Sin", "Cos", "Softplus", "Mish", "Erf", "Abs",
    "Neg", "HardSigmoid", "HardSwish", "LeakyRelu", "Softsign", "Round", "Sign",
)  # fmt: skip
_BINARY = "Add", "Sub", "Mul", "Max", "Min", "Sum", "PRelu"
_REDUCTIONS = "ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2", "ReduceLogSumExp"


class RandomGraph:
    """Its values are images. Those of one `size` have the same height and width."""

    def __init__(self, seed):
        self.dice = np.random.default_rng(seed)
        self._lines, self._weights, self._count = [], {}, 0
        channels = self._pick(1, 3, 5, 8, 16, 19, 32)
        self.shape = self._pick(1, 1, 2), channels, *map(int, self.dice.integers(9, 40, 2))
        self.is_static = self._pick(False, False, True)
        self._values = [("x", channels, 0)]
        steps = self._unary, self._binary, self._convolve, self._convolve, self._pool, self._reduce
        steps += self._normalise, self._join, self._enlarge, self._branch, self._loop, self._mix
        for _ in range(self.dice.integers(3, 12)):
            self._values.append(self._pick(*steps)(*self._pick(*self._values[-3:])))
        last, other = self._values[-1], self._pick(*self._values[1:])
        head = self._pick(self._dense, self._four_bits, self._eight_bits, self._select)(*other)
        outputs = ", ".join(dict.fromkeys([last[0], head, other[0]][: self._pick(1, 2, 2, 3)]))
        declared = list(self.shape) if self.is_static else f"[N, {channels}, H, W]"
        self.text = f"g (float{declared} x) => ({outputs}) {{\n" + "\n".join(self._lines) + "}"
        self.model = build(self.text, **self._weights)

    def feeds(self, *, same_shape=True):
        shape = self.shape
        if not same_shape and not self.is_static:
            shape = self._pick(1, 2, 3), shape[1], *self.dice.integers(1, 50, 2)
        return {"x": self._floats(*shape) * np.float32(self._pick(0.01, 1, 1, 30))}

    def _pick(self, *choices):
        return choices[self.dice.integers(len(choices))]

    def _floats(self, *shape):
        return self.dice.standard_normal(shape, np.float32)

    def _name(self):
        self._count += 1
        return f"v{self._count}"

    def _constant(self, array):
        self._weights[name := self._name()] = np.asarray(array)
        return name

    def _add(self, call):
        self._lines.append(f"{(name := self._name())} = {call}")
        return name

    def _unary(self, x, channels, size):
        return self._add(f"{self._pick(*_UNARY)}({x})"), channels, size

    def _binary(self, x, channels, size):
        alike = [name for name, *kind in self._values if kind == [channels, size]]
        other = self._pick(*alike, self._constant(self._floats(self._pick(1, channels), 1, 1)))
        return self._add(f"{self._pick(*_BINARY)}({x}, {other})"), channels, size

    def _convolve(self, x, channels, size):
        side, stride, step = self._pick(1, 1, 3, 3, 5), self._pick(1, 1, 2), self._pick(1, 1, 2)
        group = self._pick(1, 1, channels)
        made = channels if group > 1 else self._pick(channels, 4, 16, 21, 32)
        kernel = self._floats(made, channels // group, side, side) / (side * channels**0.5)
        window = (
            f"pads = {[side // 2 * step] * 4}, strides = {[stride] * 2}, dilations = {[step] * 2}"
        )
        inputs = f"{x}, {self._constant(kernel)}, {self._constant(self._floats(made))}"
        name = self._add(f"Conv<group = {group}, {window}>({inputs})")
        return name, made, size if stride == 1 else name

    def _pool(self, x, channels, size):
        stride, operator = self._pick(1, 2), self._pick("MaxPool", "AveragePool")
        window = f"kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = {[stride] * 2}"
        name = self._add(f"{operator}<{window}>({x})")
        return name, channels, size if stride == 1 else name

    def _reduce(self, x, channels, size):
        axes = self._constant(self._pick([1], [2], [3], [2, 3], [0]))
        reduced = self._add(f"{self._pick(*_REDUCTIONS)}({x}, {axes})")
        return self._add(f"Sub({x}, {reduced})"), channels, size

    def _normalise(self, x, channels, size):
        scale, shift = (self._constant(self._floats(channels)) for _ in range(2))
        softmax = f"{self._pick('Softmax', 'LogSoftmax')}<axis = {self._pick(1, 2, 3)}>({x})"
        return (
            self._add(self._pick(softmax, f"InstanceNormalization({x}, {scale}, {shift})")),
            channels,
            size,
        )

    def _join(self, x, channels, size):
        other, more, _ = self._pick(*(value for value in self._values if value[2] == size))
        if more == channels and self._pick(False, True):
            name = self._add(f"Concat<axis = 2>({x}, {other})")
            return name, channels, name
        return self._add(f"Concat<axis = 1>({x}, {other})"), channels + more, size

    def _enlarge(self, x, channels, _):
        scales = self._constant(np.float32([1, 1, 2, self._pick(1, 2)]))
        mode = self._pick('"linear"', '"nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"')  # fmt: skip
        name = self._add(f'Resize<mode = {mode}>({x}, "", {scales})')
        return name, channels, name

    def _branch(self, x, channels, size):
        total = self._add("ReduceSum<keepdims = 0>(x)")
        test = self._add(f"Greater({total}, {self._constant(np.float32(0))})")
        sides = [
            f"{side}_branch = b () => ({name}) {{ {name} = {self._pick(*_UNARY)}({x}) }}"
            for side, name in (("then", self._name()), ("else", self._name()))
        ]
        return self._add(f"If({test}) <{', '.join(sides)}>"), channels, size

    def _loop(self, x, channels, size):
        i, c, d, v, t, w = (self._name() for _ in range(6))
        body = f"{{ {d} = Identity({c}) {t} = Tanh({v}) {w} = Add({t}, {x}) }}"
        head = f"b (int64 {i}, bool {c}, {v}) => (bool {d}, {w})"
        times = self._constant(self._pick(0, 1, 3))
        return self._add(f'Loop({times}, "", {x}) <body = {head} {body}>'), channels, size

    def _mix(self, x, channels, size):
        turned, made = self._add(f"Transpose<perm = [0, 2, 3, 1]>({x})"), self._pick(3, 16, 37)
        product = self._add(f"MatMul({turned}, {self._constant(self._floats(channels, made))})")
        normal = self._add(f"LayerNormalization({product}, {self._constant(self._floats(made))})")
        return self._add(f"Transpose<perm = [0, 3, 1, 2]>({normal})"), made, size

    def _rows(self, x):
        """Gives a few rows of `x`'s channels, and a width for weights of several blocks."""
        axes = self._constant(self._pick([2, 3], [3]))
        turned = self._add(f"ReduceMean<keepdims = 1>({x}, {axes})")
        rows = self._add(f"Transpose<perm = [0, 3, 2, 1]>({turned})")
        return rows, int(self.dice.integers(257, 900))

    def _dense(self, x, channels, _):
        rows, width = self._rows(x)
        product = self._add(f"MatMul({rows}, {self._constant(self._floats(channels, width))})")
        return self._pick(
            product, self._add(f"Add({product}, {self._constant(self._floats(width))})")
        )

    def _four_bits(self, x, channels, _):
        (rows, width), blocks = self._rows(x), -(-channels // 16)
        weights = self._constant(self.dice.integers(0, 256, (width, blocks, 8), np.uint8))
        scales = self._constant(self._floats(*self._pick((width, blocks), (width * blocks,))))
        zeros = self._constant(self.dice.integers(0, 256, width * -(-blocks // 2), np.uint8))
        sizes = f"K = {channels}, N = {width}, bits = 4, block_size = 16, accuracy_level = {self._pick(0, 4)}"
        inputs = ", ".join([rows, weights, scales, zeros][: self._pick(3, 4)])
        return self._add(f"com.microsoft.MatMulNBits<{sizes}>({inputs})")

    def _eight_bits(self, x, channels, _):
        rows, width = self._rows(x)
        weights = self._constant(self.dice.integers(-64, 64, (channels, width), np.int8))
        scales = self._constant(self._floats(self._pick(1, width)))
        return self._add(f"com.microsoft.DynamicQuantizeMatMul({rows}, {weights}, {scales})")

    def _select(self, x, *_):
        flat = self._add(f"Reshape({x}, {self._constant([-1])})")
        kept = self._add(f"Greater({flat}, {self._constant(np.float32(0.5))})")
        return self._add(f"Sigmoid({self._add(f'Compress<axis = 0>({flat}, {kept})')})")
