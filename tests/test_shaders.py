"""Mesa forgives what other drivers refuse, so the reference compiler has its say too."""

import subprocess

import pytest

from asyncinfer._bench import scene
from asyncinfer.gl import _shaders

OURS = {
    name: text
    for name, text in vars(_shaders).items()
    if name[0] != "_" and "void main" in str(text)
}
SOURCES = {
    **{
        f"{name} {header.split()[1]}": header + text
        for name, text in OURS.items()
        for header in _shaders.HEADERS
    },
    "scene's vertices": scene._VERTEX,
    "scene's fragments": scene._FRAGMENT,
}


@pytest.mark.needs("glslang")
@pytest.mark.parametrize("name", SOURCES)
def test_every_shader_compiles(name):
    command = (
        "glslangValidator",
        "--stdin",
        "-S",
        "vert" if "gl_Position" in SOURCES[name] else "frag",
    )
    done = subprocess.run(command, input=SOURCES[name], capture_output=True, text=True)
    assert done.returncode == 0 and len(OURS) == 4, done.stdout
