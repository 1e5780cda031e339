"""What the window examples share: a model that needs no download, and a scene for it to look at."""

import functools

import moderngl
import numpy as np
import onnx.parser
from onnx import numpy_helper

SIZE = 640, 360


def edge_finder(layers=12):
    """A real, if wasteful, network: it spreads an image over 32 channels, blurs it, and finds edges."""
    convolutions = " ".join(
        f"t{i + 1} = Conv<pads = [1, 1, 1, 1]>(t{i}, blur)" for i in range(layers)
    )
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        edges (float[1, 3, 108, 192] image) => (float[1, 1, 106, 190] edges) {{
            t0 = Conv(image, spread) {convolutions}
            slopes = Conv(t{layers}, sobel) size = Abs(slopes) edges = ReduceMax<axes = [1]>(size) }}""")
    sobel = np.array([[1, 2, 1], [0, 0, 0], [-1, -2, -1]])
    weights = {
        "spread": np.full((32, 3, 1, 1), 1 / 3),
        "blur": np.tile([[0, 0.01, 0], [0.01, 0.96, 0.01], [0, 0.01, 0]], (32, 32, 1, 1)) / 32,
        "sobel": np.tile([[sobel], [sobel.T]], (1, 32, 1, 1)) / 32,
    }
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), name))
    return model.SerializeToString()


class Painter:
    """Draws blue discs, and a texture's red channel over them in yellow, in the current context."""

    def __init__(self):
        self.gl = moderngl.create_context()
        self.gl.enable(moderngl.BLEND)
        self._scene = self.screen_pass("""
            uniform float time;
            void main() {
                colour = vec4(0.05, 0.06, 0.12, 1);
                for (float i = 0; i < 5; i++) {
                    vec2 centre = 0.5 + 0.36 * sin(time * vec2(0.5, 0.35) + i * vec2(1.3, 2.4));
                    if (length((uv - centre) * vec2(16, 9)) < 0.9) colour = vec4(0.2, 0.5, 1, 1);
                }
            }""")
        self._overlay = self.screen_pass("""
            uniform sampler2D result;
            void main() { colour = vec4(1, 0.9, 0, texture(result, uv).r); }""")

    def draw_scene(self, seconds):
        self._scene.program["time"] = seconds
        self._scene.render(vertices=3)

    def draw_overlay(self, texture):
        self.use(texture)
        self._overlay.render(vertices=3)

    def use(self, texture, unit=0):
        """Bind a texture that is known by its GL name, as an `Upload`'s is."""
        self._wrap(texture).use(unit)

    def screen_pass(self, fragment):
        """`uv` runs from the top left, as the rows of an uploaded image do."""
        program = self.gl.program(
            """#version 330
            out vec2 uv;
            void main() {
                uv = vec2(gl_VertexID & 1, gl_VertexID >> 1) * 2;
                gl_Position = vec4(uv.x * 2 - 1, 1 - uv.y * 2, 0, 1);
            }""",
            "#version 330\nin vec2 uv; out vec4 colour;" + fragment,
        )
        return self.gl.vertex_array(program, [])

    @functools.cache  # noqa: B019
    def _wrap(self, texture):
        return self.gl.external_texture(texture, (1, 1), 1, 0, "f4")


def open_glfw_window(size):
    import glfw

    glfw.init()
    glfw.window_hint(glfw.CONTEXT_VERSION_MAJOR, 3)
    glfw.window_hint(glfw.CONTEXT_VERSION_MINOR, 3)
    glfw.window_hint(glfw.OPENGL_PROFILE, glfw.OPENGL_CORE_PROFILE)
    glfw.window_hint(glfw.OPENGL_FORWARD_COMPAT, True)
    window = glfw.create_window(*size, "asyncinfer", None, None)
    glfw.make_context_current(window)
    glfw.swap_interval(1)
    return window
