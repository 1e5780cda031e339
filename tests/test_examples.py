"""Each example is run. Windows open under Xvfb, and what they show is checked."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
import trio
from PIL import Image, ImageGrab

import asyncinfer

from .decoders import example, exported, pair, spoken
from .helpers import ROOT, build, chain, python, until

EXAMPLES = ROOT / "examples"


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def display():
    with running("Xvfb", "-noreset", "-displayfd", "1", "-screen", "0", "1024x768x24") as server:
        yield f":{server.stdout.readline().strip()}"


def shows_edges(process, display):
    """Blue discs are the scene's. Yellow in any amount is the model's, far beyond any caption."""
    time.sleep(0.3)
    assert process.poll() is None
    red, green, blue = np.int16(ImageGrab.grab(xdisplay=display).convert("RGB")).transpose(2, 0, 1)
    discs, edges = (blue > 240) & (red < 70), (red > 180) & (green > 170) & (blue < 130)
    return discs.sum() > 3000 and 1500 < edges.sum() < 20_000


@pytest.mark.parametrize(
    "toolkit",
    [
        "pygame",
        "glfw",
        "pyglet",
        "panda3d",
        pytest.param("pyside", marks=pytest.mark.needs("qt")),
        pytest.param("tk", marks=pytest.mark.needs("tk")),
    ],
)
@pytest.mark.needs("x11")
def test_toolkits(toolkit, display):
    with running(
        sys.executable, EXAMPLES / f"with_{toolkit}.py", env=os.environ | {"DISPLAY": display}
    ) as process:
        until(lambda: shows_edges(process, display), 120)


@pytest.fixture
def stand_ins(tmp_path):
    """Models with the published ones' interfaces, whose export needs PyTorch. They see one cat."""
    scores, logits = np.zeros((1, 2, 92), np.float32), np.eye(1, 1000, 285, np.float32)
    scores[0, 0, 17], scores[0, 1, -1] = 0.95, 1
    boxes = np.float32([[[144, 81, 432, 243]] * 2])
    text = "g (float[1, 3, 324, 576] x) => (scores, boxes) { scores = Abs(s) boxes = Abs(b) }"
    (tmp_path / "detr-resnet-50.onnx").write_bytes(build(text, s=scores, b=boxes))
    text = """g (float[N, 3, 224, 224] x) => (y) {
        m = ReduceMax<axes = [1, 2, 3]>(x) f = Flatten(m) y = Add(f, l) }"""
    (tmp_path / "resnet-50.onnx").write_bytes(build(text, opset=17, l=logits))
    return tmp_path


def shows(process, display, least):
    """So many yellow pixels, and the graph of frame times."""
    time.sleep(0.2)
    assert process.poll() is None
    pixels = np.asarray(ImageGrab.grab(xdisplay=display).convert("RGB"))
    return (pixels == (255, 255, 0)).all(2).sum() > least and (pixels == (0, 205, 0)).all(2).any()


@pytest.mark.parametrize("source", ["photographs", "video"])
@pytest.mark.needs("x11", "hub")
def test_side_by_side_in_each_mode(display, stand_ins, source):
    env, video = os.environ | {"DISPLAY": display}, ["film.avi"] * (source == "video")
    film = cv2.VideoWriter(stand_ins / "film.avi", cv2.VideoWriter.fourcc(*"MJPG"), 30, (64, 48))
    for level in range(5):
        film.write(np.full((48, 64, 3), 40 * level, np.uint8))
    film.release()
    command = sys.executable, EXAMPLES / "side_by_side.py", *video
    with running(*command, env=env, cwd=stand_ins) as process:
        modes = (line for line in process.stdout if not line.startswith("pygame"))
        for mode in ("with_asyncinfer", "blocking", "thread", "with_asyncinfer"):
            assert next(modes) == f"{mode}\n"
            until(lambda: shows(process, display, 3000), 120)
            subprocess.run(
                ["xdotool", "mousemove", "99", "99", "key", "space"], env=env, check=True
            )


@pytest.mark.needs("x11")
def test_the_video_mask_lies_over_what_was_clicked(display, tmp_path):
    def lit():
        """The top and bottom of the bright part of the window's left and right halves."""
        time.sleep(0.2)
        assert process.poll() is None
        is_bright = np.asarray(ImageGrab.grab(xdisplay=display).convert("RGB")).max(2) > 150
        rows = [np.flatnonzero(is_bright[:360, x]) for x in (160, 480)]
        return [tuple(np.round(found[[0, -1]] / 90)) if found.size else () for found in rows]

    # The stand-in's features are colours. The video is blue, with a red band on its left half.
    (tmp_path / "dinov2-small.onnx").write_bytes(
        build("""g (float[1, 3, 224, 224] x) => (y) {
            p = AveragePool<kernel_shape = [14, 14], strides = [14, 14]>(x)
            n = LpNormalization<axis = 1>(p) y = Transpose<perm = [0, 2, 3, 1]>(n) }""")
    )
    frame, env = np.full((360, 640, 3), (255, 0, 0), np.uint8), os.environ | {"DISPLAY": display}
    frame[90:270, :320] = 0, 0, 255
    film = cv2.VideoWriter(tmp_path / "film.avi", cv2.VideoWriter.fourcc(*"MJPG"), 30, (640, 360))
    film.write(frame), film.release()
    command = sys.executable, EXAMPLES / "video_mask.py", "film.avi"
    with running(*command, env=env, cwd=tmp_path) as process:
        until(lambda: lit() == [(1, 3), ()], 120)
        subprocess.run(["xdotool", "mousemove", "500", "100", "click", "1"], env=env, check=True)
        until(lambda: lit() == [(0, 4), (0, 4)], 120)


@pytest.mark.needs("x11", "hub")
def test_two_stages(display, stand_ins):
    env = os.environ | {"DISPLAY": display}
    with running(sys.executable, EXAMPLES / "two_stages.py", env=env, cwd=stand_ins) as process:
        assert [process.stdout.readline() for _ in range(3)] == ["cat: Egyptian cat\n"] * 3


@pytest.mark.parametrize("source", ["file", "microphone"])
@pytest.mark.needs("x11", "hub", "espeak", "exports", "pairs", "silero")
def test_the_talking_character_listens_answers_and_is_seen_and_heard(display, tmp_path, source):
    def is_heard():
        return sound.exists() and (abs(np.fromfile(sound, np.int16) / 32768) > 0.03).sum() > 500

    def answers(question):
        next(line for line in process.stdout if re.match(f"You: .*{question}", line, re.I))
        return re.match("Aldric: .*[a-z]{2}", next(process.stdout))

    sound, speech = tmp_path / "sound.raw", spoken("Please open the gate.", tmp_path)
    np.pad(example("hearing").read_wav(speech), 8000).tofile(tmp_path / "microphone.raw")
    env = os.environ | {
        "DISPLAY": display,
        "SDL_AUDIODRIVER": "disk",
        "SDL_DISKAUDIOFILE": str(sound),
        "SDL_DISKAUDIOFILEIN": str(tmp_path / "microphone.raw"),
    }
    folders = exported("smollm2-genai-int4").parent, pair("whisper-tiny")
    command = sys.executable, EXAMPLES / "talking_character.py", *folders
    with running(*command, *[speech] * (source == "file"), env=env) as process:
        assert answers("open the gate")
        until(lambda: shows(process, display, 100) and is_heard(), 120)
        subprocess.run(
            ["xdotool", "mousemove", "400", "400", "type", "Who are you?\r"], env=env, check=True
        )
        assert answers("Who are you")


@pytest.mark.needs("hub", "exports", "espeak")
def test_the_character_remembers_only_what_he_has_said_aloud():
    async def play_one_phrase(samples):
        phrases.append(samples)
        if len(phrases) > 1:
            await trio.sleep_forever()

    module, phrases = example("character"), []
    with asyncinfer.Runtime(device="cpu") as runtime:
        character = module.Character(
            runtime, exported("smollm2-genai-int4").parent, play_one_phrase
        )
        say = character.chat.say
        character.chat.say = lambda text, **_: say(text, choices=["Halt! Who goes there? Speak."])
        character.answer("Good evening.")
        until(lambda: runtime.step() or len(phrases) == 2, 600)
        character.interrupt()
        said = [message["content"] for message in character.chat.messages]
        assert said == [module.SYSTEM, "Good evening.", "Halt! "]


@pytest.mark.needs("gl")
def test_render_loop():
    printed = python(EXAMPLES / "render_loop.py")
    assert printed.count("(1, 1, 106, 190)") == 10 and re.search("frames (was|were) late", printed)


@pytest.mark.needs("hub")
def test_embed_ranks_by_meaning():
    scores = [float(line.split()[0]) for line in python(EXAMPLES / "embed.py").splitlines()]
    assert scores[0] > 0.2 + max(scores[1:])


@pytest.mark.needs("hub")
def test_the_embedding_service():
    with running(sys.executable, EXAMPLES / "embedding_service.py", "0") as service:
        address = "127.0.0.1", int(service.stdout.readline().split()[-1])
        with socket.create_connection(address) as client:
            client.sendall(b"a cat\na kitten\ntax law\n" + b"long " * 2000 + b"\n")
            answers = client.makefile()
            cat, kitten, law, long = (np.array(json.loads(answers.readline())) for _ in range(4))
    assert cat @ kitten > 0.3 + cat @ law and long.shape == (384,)


@pytest.mark.needs("hub")
def test_detect_draws_what_the_model_finds(stand_ins):
    Image.new("L", (400, 200)).save(stand_ins / "in.png")
    assert python(EXAMPLES / "detect.py", "in.png", "out.png", cwd=stand_ins) == "cat 0.95\n"
    assert Image.open(stand_ins / "out.png").getbbox() == (100, 50, 301, 151)


@pytest.mark.needs("gl")
def test_the_code_in_the_readme_runs(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "model.onnx").write_bytes(
        build("g (float[1, 3, 224, 224] x) => (y) { y = Neg(x) }")
    )
    (tmp_path / "detector.onnx").write_bytes(
        build("g (float[1, 3, 64, 64] x) => (y) { y = ReduceMax<keepdims = 0>(x) }")
    )
    game = """
import types
import numpy as np
from asyncinfer._bench.context import Context
from tests.gl.scenery import blank
Context(), blank(128, 72)
window = types.SimpleNamespace(size=(128, 72), swap=lambda: None, is_open=True)
draw = update = lambda: None
decode = lambda result: [0, 14, 64, 50]
def show(boxes):
    print(boxes)
    window.is_open = False
"""
    env = {"PYTHONPATH": str(ROOT)}
    printed = [
        python(prelude + block, cwd=tmp_path, env=env)
        for prelude, block in zip(("", game), blocks, strict=True)
    ]
    assert printed == ["(1, 3, 224, 224)\n", "[  0.   0. 128.  72.]\n"]


def test_jupyter_and_an_interrupt_there(tmp_path):
    from jupyter_client.manager import start_new_kernel

    def run(code):
        return client.execute_interactive(code, timeout=100)["content"]

    manager, client = start_new_kernel(cwd=str(ROOT), kernel_name="python3")
    try:
        assert (
            run(
                "import asyncinfer\nfrom tests.helpers import *\nruntime = asyncinfer.Runtime(counter())"
            )["status"]
            == "ok"
        )
        for number, waiting in enumerate(
            [
                "await runtime.infer(count(FOREVER))",
                "(job := runtime.submit(count(FOREVER))).wait()",
            ]
        ):
            started = Path(tmp_path, str(number))
            client.execute(
                f"await runtime.ready()\nimport threading\nthreading.Timer(0.5, Path({str(started)!r}).touch).start()"
            )
            client.execute(waiting, stop_on_error=False)
            until(started.exists)
            manager.interrupt_kernel()
            check = "assert_identical(await runtime.infer(count(2)), plain(counter(), count(2)))"
            assert run("job.cancel()\n" * number + check)["status"] == "ok"
        assert run("assert runtime.statistics().restarts == 0\nruntime.close()")["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.needs("binutils")
def test_a_frozen_program_runs_and_is_never_relaunched(tmp_path):
    (tmp_path / "m.onnx").write_bytes(chain(batch=1))
    (tmp_path / "game.py").write_text(
        'open("launches", "a").write("x")\n'
        "import asyncinfer\n"
        'with asyncinfer.Runtime("m.onnx", slice_ms=0, cache_dir="cache") as runtime:\n'
        "    print(runtime.submit([[0] * 8]).wait().shape, len(runtime.plan.slices) > 4)\n"
    )
    unused = [
        f"--exclude-module={name}"
        for name in ("matplotlib", "PySide6", "IPython", "pygame", "pytest", "mypy", "tkinter")
    ]
    python("-m", "PyInstaller", "--log-level=WARN", *unused, "game.py", cwd=tmp_path)
    done = subprocess.run(
        [tmp_path / "dist/game/game"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "(1, 8) True\n", done.stderr
    assert (tmp_path / "launches").read_text() == "x"
