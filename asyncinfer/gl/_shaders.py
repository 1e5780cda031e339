"""The shaders with which `Capture` makes a model's input.

`RESIZE` scales the source with the same filter as `_pictures.resizing`. `RESIZE_WORDS` does the
same to the output of an earlier pass. `PACK` then arranges the values in the order of the tensor's
memory. Each pass takes its parameters in one array of uniforms, `u`, whose parts are named by the
`#define` lines.
"""

import ctypes

import numpy as np

from .._pictures.recipe import LUMA
from .._vocabulary.errors import GLError
from .._vocabulary.messages import Levels
from . import _enums as E
from ._api import Api
from ._state import Borrowed

HEADERS = "#version 330\n", "#version 300 es\nprecision highp float;\nprecision highp int;\n"
"""For OpenGL, and for OpenGL ES."""

TRIANGLE = """
void main() { gl_Position = vec4(gl_VertexID == 1 ? 3 : -1, gl_VertexID == 2 ? 3 : -1, 0, 1); }
"""

# Every pass writes the bits of its results as 32-bit unsigned integers ("words"). Every driver can
# draw to such a texture and read it back, and none alters the values.
_RESIZE = """
uniform vec4 u[3];
#define corner u[0].xy
#define downwards u[0].z
#define extent u[1].xy
#define size u[1].zw
#define is_srgb (u[2].x > 0.0)
#define is_grey (u[2].y > 0.0)
#define block u[2].zw
out uvec4 words;

vec4 stored(vec2 at) {
    vec4 c = decode(texelFetch(source, ivec2(corner + at * vec2(1, downwards)), 0));
    if (is_srgb) {  // Fetching decoded it, but the model wants what the screen shows.
        vec3 curve = 1.055 * pow(c.rgb, vec3(1.0 / 2.4)) - 0.055;
        c.rgb = mix(curve, 12.92 * c.rgb, lessThan(c.rgb, vec3(0.0031308)));
    }
    return is_grey ? c.rrra : c;
}

void main() {
    // These are counted in blocks of texels, of which the last may be short.
    vec2 stride = extent / block / size, reach = max(stride, 1.0);
    vec2 centre = gl_FragCoord.xy * stride - 0.5;
    // A block that only rounding brings within reach is left out: it might not be finite.
    vec2 from = max(floor(centre - reach + 1.0 / 512.0) + 1.0, 0.0) * block;
    vec2 to = min(ceil(centre + reach - 1.0 / 512.0) * block, extent);
    vec4 sum = vec4(0);
    float area = 0.0;
    for (float y = from.y; y < to.y; y++) {
        for (float x = from.x; x < to.x; x++) {
            vec2 index = floor((vec2(x, y) + 0.5) / block);
            vec2 share = (1.0 - abs(index - centre) / reach) / min(block, extent - index * block);
            float weight = share.x * share.y;
            sum += weight * stored(vec2(x, y));
            area += weight;
        }
    }
    words = floatBitsToUint(sum / area);
}
"""
RESIZE = "uniform highp sampler2D source;\n#define decode vec4" + _RESIZE
RESIZE_WORDS = "uniform highp usampler2D source;\n#define decode uintBitsToFloat" + _RESIZE

PACK = """
uniform highp usampler2D source;
uniform vec4 u[8];
#define offset ivec2(u[0].xy)
#define height int(u[0].z)
#define interleaved u[0].w
#define padding u[1]
#define bias u[2]
#define as_bytes (u[3].x > 0.0)
#define weights(channel) u[4 + channel]
out uvec4 words;

float element(int column, int y, int plane) {
    int x = int((float(column) + 0.5) / interleaved);
    int channel = plane + column - x * int(interleaved);
    ivec2 at = ivec2(x, y) - offset;
    bool inside = all(greaterThanEqual(at, ivec2(0))) && all(lessThan(at, textureSize(source, 0)));
    vec4 pixel = inside ? uintBitsToFloat(texelFetch(source, at, 0)) : padding;
    // A colour that is not finite would spoil the others, even with a weight of 0.
    pixel = mix(pixel, vec4(0), equal(weights(channel), vec4(0)));
    return dot(pixel, weights(channel)) + bias[channel];
}

void main() {
    ivec2 texel = ivec2(gl_FragCoord.xy);
    int plane = int(gl_FragCoord.y / float(height)), y = texel.y - plane * height;
    uvec4 made;  // GLSL ES does not let a variable index an output.
    for (int word = 0; word < 4; word++) {
        int column = texel.x * 4 + word;
        if (as_bytes) {
            uint four = 0u;
            for (int i = 0; i < 4; i++) {
                four |= uint(clamp(element(column * 4 + i, y, plane) + 0.5, 0.0, 255.0)) << (8 * i);
            }
            made[word] = four;
        } else {
            made[word] = floatBitsToUint(element(column, y, plane));
        }
    }
    words = made;
}
"""


def pack_colours(levels: Levels, *, as_bytes: bool) -> list[float]:
    """Return the uniforms of `PACK` from `u[1]` on, which describe the colours.

    With `as_bytes` the shader writes pixel values from 0 to 255, and the CPU normalises them later.
    Otherwise the shader writes normalised floats.
    """
    count = len(levels.gain)
    padding, bias, weights = np.zeros(4), np.zeros(4), np.zeros((4, 4))
    padding[list(levels.colours or range(3))] = np.divide(levels.pad, 255)
    weights[:count] = 255 * (
        np.eye(4)[list(levels.colours)] if levels.colours else np.array([*LUMA, 0])
    )
    if not as_bytes:
        weights[:count] *= np.array(levels.gain)[:, None]
        bias[:count] = levels.bias
    return list(map(float, np.vstack([padding, bias, (as_bytes, 0, 0, 0), weights]).ravel()))


class Pass:
    """A shader program that runs one fragment shader over its whole target."""

    def __init__(self, api: Api, fragment: str) -> None:
        self._api = api
        self._program = api.CreateProgram()
        for kind, body in ((E.VERTEX_SHADER, TRIANGLE), (E.FRAGMENT_SHADER, fragment)):
            shader = api.CreateShader(kind)
            text = ctypes.c_char_p((HEADERS[api.is_gles] + body).encode())
            api.ShaderSource(shader, 1, ctypes.byref(text), None)
            api.CompileShader(shader)
            api.AttachShader(self._program, shader)
            api.DeleteShader(shader)
        api.LinkProgram(self._program)
        if not api.query(api.GetProgramiv, self._program, E.LINK_STATUS):
            log = ctypes.create_string_buffer(2048)
            api.GetProgramInfoLog(self._program, len(log), None, log)
            raise GLError(f"the driver refused a shader: {log.value.decode(errors='replace')}")
        self._numbers: list[float] = []
        self._uniforms = api.GetUniformLocation(self._program, b"u")

    def draw(
        self, state: Borrowed, source: int, size: tuple[int, int], numbers: list[float]
    ) -> None:
        state.program(self._program)
        state.texture(source)
        state.viewport(*size)
        if numbers != self._numbers:
            self._numbers, values = numbers, (ctypes.c_float * len(numbers))(*numbers)
            self._api.Uniform4fv(self._uniforms, len(numbers) // 4, values)
        self._api.DrawArrays(E.TRIANGLES, 0, 3)

    def delete(self) -> None:
        self._api.DeleteProgram(self._program)
