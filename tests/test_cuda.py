"""The CUDA call sequence, against a strict double. No GPU is involved unless `-m gpu` is given."""

import json
import re

import pytest

from .helpers import ROOT, chain, python


@pytest.fixture
def doubled(tmp_path):
    """Run a script with the double. Gives what it printed, and the calls of each process."""

    def doubled(*arguments, fault=None):
        log = tmp_path / "calls.log"
        env = {
            "PYTHONPATH": str(ROOT / "tests/doubles"),
            "FAKE_CUDA_LOG": str(log),
            "FAKE_CUDA_FAULT": fault,
        }
        printed, calls = python(*arguments, env=env), {}
        assert "BREACH" not in log.read_text()
        for line in log.read_text().splitlines():
            pid, call = line.split(" ", 1)
            calls.setdefault(pid, []).append(call)
        return printed.strip(), calls

    return doubled


def test_slices_share_one_stream_and_are_queued_back_to_back(doubled, tmp_path):
    printed, calls = doubled(
        """
        import sys, asyncinfer
        from tests.helpers import *
        options = dict(device="cuda:1", provider_options={"use_tf32": 0}, cache_dir=sys.argv[1])
        with asyncinfer.Runtime(chain(batch=2), slice_ms=0, **options) as runtime:
            runtime.wait_ready()
            job = runtime.submit(floats(2, 8))
            assert_identical(job.wait(), plain(chain(), floats(2, 8)))
            print(runtime.statistics().worker_pid, runtime.device, job.timing.slices, job.timing.compute_ms)
        """,
        tmp_path,
    )
    pid, device, slices, compute_ms = printed.split()
    assert (device, compute_ms) == ("cuda:1", "0.125")  # The events' time, and not the launches'.
    worker, run = calls[pid], ["cuEventRecord", *["launch"] * int(slices), "cuEventRecord"]
    run += ["cuEventSynchronize", "cuEventElapsedTime"]
    assert int(slices) > 5 and worker[-2 * len(run) :] == run * 2  # The warm-up, then the job.
    assert len({call for call in worker if call.startswith("session")}) == 1
    assert re.search(
        "preload,arena CUDAExecutionProvider,session .* device 1 tf32 0", ",".join(worker)
    )


def test_auto_takes_cuda_only_if_it_really_loads(doubled, tmp_path):
    (tmp_path / "m.onnx").write_bytes(chain())
    script = """
        import sys, asyncinfer
        for device in ("auto", "cuda"):
            with asyncinfer.Runtime(sys.argv[1], device=device) as runtime:
                try:
                    print(runtime.wait_ready() and runtime.device)
                except asyncinfer.DeviceError as error:
                    print(error)
    """
    assert doubled(script, tmp_path / "m.onnx")[0].split() == ["cuda:0", "cuda:0"]
    assert re.match(
        r"cpu\n.*fell back to the CPU.*\[cuda\]",
        doubled(script, tmp_path / "m.onnx", fault="no cudnn")[0],
    )


def test_frames_go_from_gl_to_cuda_and_back(doubled, tmp_path):
    printed, calls = doubled("-m", "tests.cuda_pipeline", tmp_path)
    every = [call for own in calls.values() for call in own]
    assert printed == "('cuda', 'cuda')" and every.count("device input") >= 20
    for make, free in (
        ("cuMemAlloc", "cuMemFree"),
        ("cuIpcOpenMemHandle", "cuIpcCloseMemHandle"),
        ("cuGraphicsGLRegisterBuffer", "cuGraphicsUnregisterResource"),
    ):
        assert every.count(make) == every.count(free) > 0


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [("other gpu", "another GPU"), ("no ipc", "cannot open"), ("damage", "damaged")],
)
def test_a_failed_round_trip_leaves_the_work_to_pixel_buffers(doubled, tmp_path, fault, verdict):
    assert doubled("-m", "tests.cuda_pipeline", tmp_path, fault=fault)[0] == "('pbo', 'pbo')"
    report = json.loads(doubled("-m", "asyncinfer", "doctor", "--json", fault=fault)[0])
    assert re.match(f"pbo .*{verdict}", report["gl"]["path"])


def test_a_provider_that_compiles_is_cut_first(doubled):
    _, calls = doubled("""
        import asyncinfer
        from asyncinfer._bench.network import detector
        from tests.helpers import *
        source, x = detector(64, 64), floats(1, 3, 64, 64)
        with asyncinfer.Runtime(source, device="compiling", provider_options={"a": 1}, slice_ms=0) as runtime:
            np.testing.assert_allclose(runtime.submit(x).wait(), plain(source, x), atol=1e-4)
            operators = {name for part in runtime.plan.slices for name in part.operators}
            assert runtime.device == "compiling" and "Sigmoid" in operators and "QuickGelu" not in operators
    """)
    assert {call for own in calls.values() for call in own} == {"compile {'a': '1'}"}


def test_the_double_has_only_what_the_real_bindings_have():
    from cuda.bindings import driver

    from .doubles.fake_cuda import Calls

    for name, function in vars(Calls).items():
        if name.startswith("cu"):
            parameters = re.match(r"\w+\((.*)\)", getattr(driver, name).__doc__)[1]
            assert len([p for p in parameters.split(",") if p]) == function.__code__.co_argcount, (
                name
            )


@pytest.mark.gpu
def test_frames_go_from_gl_to_cuda_and_back_on_hardware(tmp_path):
    assert python("-m", "tests.cuda_pipeline", tmp_path).strip() == "('cuda', 'cuda')"
