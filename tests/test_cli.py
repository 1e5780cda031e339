import json
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from onnxruntime import OrtHardwareDeviceType
from PIL import Image

from asyncinfer._bench.network import detector
from asyncinfer._cli import main, parser

from .decoders import appending
from .helpers import ROOT, XVFB, build, chain, floats, python

QUICK = "--seconds", "0.25", "--json"


@pytest.fixture
def small(tmp_path):
    (path := tmp_path / "a [small] $model$.onnx").write_bytes(detector(64, 64))
    return str(path)


def test_plan_prints_slices_names_long_nodes_and_fills_the_cache(tmp_path, capsys):
    text = "g (float[N, 512] x) => (y) { a = Sin(x) y = CumSum(a, zero) }"
    (path := tmp_path / "m.onnx").write_bytes(build(text, zero=np.array(0)))
    options = [str(path), "--threads", "1", "--slice-ms", "0.01", "--cache-dir", str(tmp_path)]
    assert main(["plan", *options, "--shape", "x=(2048, 512)"]) == 0
    table = capsys.readouterr().out
    assert all(words in table for words in ("bytes at cut", "(CumSum) takes", "optimising"))
    np.savez(tmp_path / "inputs.npz", x=floats(2048, 512))
    assert main(["plan", *options, "--json", "--example", str(tmp_path / "inputs.npz")]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["shapes"] == [["x", [2048, 512]]] and list(plan["start_up_ms"]) == [
        "reading the cache"
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["plan", "nowhere.onnx"], "nowhere.onnx"),
        (["plan", "MODEL", "--shape", "z=1x8"], "inputs are ['x']"),
        (["plan", "MODEL", "--shape", "big"], "not like 1x3x224x224"),
        (["plan", "MODEL", "--shape", "1x9"], "has shape (1, 9)"),
        (["plan", "MODEL", "--example", "MODEL"], "not an .npz file"),
        (["bench", "--scenes", "sunny"], "no scene 'sunny'"),
    ],
)
def test_mistakes_get_one_line(tmp_path, capsys, arguments, words):
    (path := tmp_path / "m.onnx").write_bytes(chain())
    assert main([str(path) if word == "MODEL" else word for word in arguments]) == 1
    assert words in capsys.readouterr().err


def test_scenes_may_be_typed_with_capitals_and_spaces():
    arguments = parser().parse_args(["bench", "--scenes", "Light, GPU-bound"])
    assert arguments.scenes == ["light", "gpu-bound"]


def test_a_name_that_the_output_cannot_encode_is_escaped(tmp_path):
    options = {"env": {"PYTHONIOENCODING": "cp1252"}, "check": False}
    (path := tmp_path / "m.onnx").write_bytes(
        build('g (float[512, 512] x) => (y) { a = Neg(x) ["模"] y = Sin(a) }')
    )
    done = python("-m", "asyncinfer", "plan", path, "--slice-ms=0.001", "--threads=1", **options)
    assert done.returncode == 0 and r"node '\u6a21'" in done.stdout


@pytest.mark.needs("gl")
def test_doctor_reports_and_names_a_clash_of_packages(tmp_path):
    assert "pip uninstall" not in python("-m", "asyncinfer", "doctor", check=False).stdout
    for name in ("onnxruntime", "onnxruntime_gpu", "onnxruntime_directml"):
        (folder := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    done = python(
        "-m", "asyncinfer", "doctor", "--json", env={"PYTHONPATH": str(tmp_path)}, check=False
    )
    report = json.loads(done.stdout)
    remedy = (
        "-y onnxruntime-directml onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`"
    )
    assert done.returncode == 1 and report["problems"][0].endswith(remedy)
    assert report["devices"]["cpu"]["loads"] and "version" in report["gl"]


@pytest.mark.needs("linux")
def test_doctor_names_a_gpu_that_is_unused_and_what_to_install(monkeypatch, capsys):
    gpus = [
        SimpleNamespace(type=OrtHardwareDeviceType.GPU, vendor_id=n)
        for n in (0x10DE, 0x1002, 0x1414)
    ]
    monkeypatch.setattr("asyncinfer._devices.hardware.get_hardware_devices", lambda: gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("VK_ICD_FILENAMES", "/nowhere.json")
    assert main(["doctor", "--json"]) == 1
    nvidia, amd = json.loads(capsys.readouterr().out)["problems"]
    assert re.search(r"(?s)NVIDIA GPU is unused.*\[cuda\] extra", nvidia)
    assert re.search("(?s)AMD GPU is unused.*Vulkan", amd)


@pytest.mark.needs("gl")
def test_bench_runs_every_strategy_and_draws(small, tmp_path):
    files = "--plot", tmp_path / "plot.png", "--trace", tmp_path / "trace.json"
    scenes = "--scenes", "light,varied,spell"
    report = json.loads(
        python("-m", "asyncinfer", "bench", small, *scenes, "--all", *QUICK, *files)
    )
    for title, (control, *rivals, ours) in report["scenes"].items():
        names = [row["strategy"] for row in rivals]
        assert {"blocking call", "idle process", "idle process, one thread"} < set(names)
        assert control["per_second"]["value"] == 0 and "a frame" in names[-1]
        assert all(row["ratio"]["value"] > 0 and row["frame_ms"] for row in rivals)
        assert ours["per_second"]["value"] > 0 and report["verdicts"][title]["rival"] in names
    assert Image.open(tmp_path / "plot.png").width == 1100
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


@pytest.mark.needs("gl")
def test_bench_mixes_the_shapes_of_a_model_that_takes_many(small, tmp_path, capsys):
    (path := tmp_path / "any size.onnx").write_bytes(detector(0, 0))
    arguments = "--scenes", "shapes", "--seconds", "0.25"
    table = python("-m", "asyncinfer", "bench", path, "--shape", "1x3x128x128", *arguments)
    assert re.search(r"(?s)shapes: (ahead|behind|mixed|too).*Verdict, of 1 case", table)
    assert main(["bench", small, *arguments]) == 1
    assert "takes inputs of one shape" in capsys.readouterr().err


@pytest.mark.needs("gl")
def test_bench_and_plan_recognise_a_language_model(tmp_path, small, capsys):
    (path := tmp_path / "npc.onnx").write_bytes(appending())
    options = "--scenes", "light", "--prompts", "5,200", "--plot", tmp_path / "plot.png"
    report = json.loads(python("-m", "asyncinfer", "bench", path, *options, *QUICK))
    assert list(report["scenes"]) == ["light, 5 tokens", "light, 200 tokens"]
    for _, *rivals, ours in report["scenes"].values():
        assert {"thread, one ORT thread", "idle process"} < {row["strategy"] for row in rivals}
        assert all(row["ratio"]["value"] > 0 and row["sooner"]["value"] > 0 for row in rivals)
        assert ours["per_second"]["value"] > 0 and ours["age_ms"]["value"] > 0
    assert main(["plan", str(path)]) == 0 and "on cpu" in capsys.readouterr().out
    for model, words in [(str(path), "at most 896 tokens"), (small, "no input 'input_ids'")]:
        assert main(["bench", model, "--prompts", "1000"]) == 1 and words in capsys.readouterr().err


@pytest.mark.needs("x11")
def test_bench_runs_the_whole_pipeline_in_a_window(small):
    table = python(
        "-m",
        "asyncinfer",
        "bench",
        small,
        "--scenes",
        "light",
        "--seconds",
        "0.5",
        "--pipeline",
        "--window",
        prefix=XVFB,
    )
    assert all(
        name in table for name in ("[small] $model$", "blocking call", "idle process", "asyncinfer")
    )


@pytest.mark.needs("linux")
def test_bench_says_why_there_is_no_gl_and_runs_the_logic_scene(small):
    done = python(
        "-m",
        "asyncinfer",
        "bench",
        small,
        *QUICK,
        env={"__EGL_VENDOR_LIBRARY_FILENAMES": "/nowhere"},
        check=False,
    )
    assert "There is no OpenGL" in done.stderr and "libegl1" in done.stderr
    assert list(json.loads(done.stdout)["scenes"]) == ["logic"]


@pytest.mark.needs("index")
def test_a_built_wheel_runs_outside_the_checkout(tmp_path, small):
    python("-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    python(
        "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")
    )
    assert (tmp_path / "site/asyncinfer/py.typed").exists()
    script = f"import sys; sys.path.insert(0, 'site'); import asyncinfer._cli as c; print(c.__file__); c.main(['plan', {small!r}, '--slice-ms=0'])"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert "site/asyncinfer" in printed and "slices on cpu" in printed
