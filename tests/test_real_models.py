"""Published models, fetched from Hugging Face, and the classic networks in the `onnx` package."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

from .helpers import assert_identical, beside_frames, floats, plain, session

CLASSIC = Path(onnx.__file__).parent / "backend/test/data/light"


def minilm(name="model"):
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def tokens(rows, length):
    ids = np.random.default_rng(length).integers(1000, 20000, (rows, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def check(runtime, load, path, inputs, share):
    """Each slice is to take that share of the model's time, however fast the machine."""
    (uncut := load(path, slice_ms=1000, example=inputs[0])).wait_ready()
    slice_ms = share * uncut.plan.whole_ms
    uncut.unload()
    model, reference = load(path, slice_ms=slice_ms, example=inputs[0]), session(path)
    model.wait_ready()
    assert model.plan.reason is None and len(model.plan.slices) > 3
    for feeds in inputs:
        job = beside_frames(runtime, model, feeds)
        assert_identical(job.result(), plain(reference, feeds))
        assert job.timing.slices > 1


@pytest.mark.parametrize(
    ("name", "share"), [("model", 0), ("model", 0.01), ("model_quantized", 0.05)]
)
@pytest.mark.needs("hub")
def test_minilm_at_five_sizes(shared_runtime, load, name, share):
    sizes = (1, 256), (1, 3), (2, 17), (3, 40), (1, 100), (1, 256)
    check(shared_runtime, load, minilm(name), [tokens(*size) for size in sizes], share)


@pytest.mark.needs("hub")
def test_piper_with_its_noise_turned_off(shared_runtime, load):
    path = hf_hub_download(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    )
    inputs = [
        {
            "input": np.arange(1, n + 1)[None],
            "input_lengths": np.array([n]),
            "scales": np.float32([0, 1, 0]),
        }
        for n in (12, 7)
    ]
    check(shared_runtime, load, path, inputs, 0.05)


@pytest.mark.parametrize("name", ["resnet50", "shufflenet", "inception_v1"])
def test_classic_networks(shared_runtime, load, name):
    path = CLASSIC / f"light_{name}.onnx"
    # Their weights are all equal, and so are their final scores. Earlier layers tell more.
    outputs = [node.output[0] for node in onnx.load(path).graph.node if node.op_type == "Relu"][::9]
    model = onnx.load(path)
    model.graph.output.extend(onnx.ValueInfoProto(name=output) for output in outputs)
    check(shared_runtime, load, model.SerializeToString(), [floats(1, 3, 224, 224)], 0.01)
