"""`asyncinfer quantize` on real models, checked on samples that it never saw, and then beside frames.

    python bench/quantize.py MODEL [options of `asyncinfer bench`, to run that too]

Pictures are crops of scikit-image's photographs (pip install scikit-image), and the fresh ones are
of other photographs. Texts are passages of Python's own manual. For detr-resnet-50, copy the files that
examples/detect.py exports into bench/models.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import FOLDER, cell, heading, model, plain, row, slowed, timed_ms
from PIL import Image

from asyncinfer._bench.subject import Subject
from asyncinfer._quantizing.measuring import compare

GIVEN, FRESH = 32, 64
PHOTOGRAPHS = {
    "given": [
        "astronaut.png",
        "chelsea.png",
        "rocket.jpg",
        "motorcycle_left.png",
        "grass.png",
        "moon.png",
    ],
    "fresh": [
        "coffee.png",
        "camera.png",
        "hubble_deep_field.jpg",
        "coins.png",
        "ihc.png",
        "brick.png",
    ],
}


def crops(name, which, count):
    import skimage

    (given,), dice = plain(name).get_inputs(), np.random.default_rng(count)
    mean, std = (
        ((0, 0, 0), (1, 1, 1))
        if name == "detector"
        else ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    )
    pictures = []
    for number in range(count):
        image = Image.open(Path(skimage.data_dir, PHOTOGRAPHS[which][number % 6])).convert("RGB")
        size = np.array(image.size) * dice.uniform(0.5, 1)
        corner = (image.size - size) * dice.random(2)
        pixels = np.asarray(image.resize(given.shape[:1:-1], box=(*corner, *corner + size)))
        pictures.append(np.float32((pixels / 255 - mean) / std).transpose(2, 0, 1)[None])
    return {given.name: np.stack(pictures)}


def passages(name, which, count):
    from pydoc_data.topics import topics

    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.padding = tokenizer.truncation = None
    words = " ".join(list(topics.values())[which == "fresh" :: 2]).split()
    starts = np.linspace(0, len(words) - 200, count).astype(int)
    rows = [
        tokenizer.compile().encode(" ".join(words[start : start + 200])).ids for start in starts
    ]
    ids = np.array([[[*ids[:127], ids[-1]]] for ids in rows])
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def command(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "asyncinfer", *map(str, arguments), "--json"], stdout=subprocess.PIPE
    )
    return json.loads(done.stdout) if not done.returncode else sys.exit()


name, *options = sys.argv[1:]
make, target, found = passages if name == "minilm" else crops, FOLDER / f"{name}-bounded.onnx", {}
fresh = make(name, "fresh", FRESH)
fresh = [{key: array[index] for key, array in fresh.items()} for index in range(FRESH)]
with tempfile.TemporaryDirectory() as folder:
    np.savez(samples := Path(folder, "samples.npz"), **make(name, "given", GIVEN))
    np.savez(example := Path(folder, "example.npz"), **fresh[0])
    if not (options and target.exists()):
        took_ms = timed_ms(
            lambda: found.update(
                command("quantize", model(name), "--inputs", samples, "-o", target)
            )
        )
        sessions = [
            Subject(path, [], "cpu", 0).plain_session(spins=False) for path in (model(name), target)
        ]
        answers = [
            list(zip(*(session.run(None, feeds) for feeds in fresh), strict=True))
            for session in sessions
        ]
        heading(
            "model",
            "form",
            "work in int8",
            "took, s",
            "times as fast",
            "output",
            "error; same top class",
            "on fresh samples",
        )
        for output, *pair in zip(found["outputs"], *answers, strict=True):
            errors = [
                f"{e['error']:.1%}"
                + (f"; {e['agreement']:.0%}" if e["agreement"] is not None else "")
                for e in (output, vars(compare(output["name"], *pair)))
            ]
            row(
                name,
                found["form"],
                f"{found['work']:.0%}",
                took_ms / 1000,
                found["speed_up"],
                output["name"],
                *errors,
            )
    if options:
        report = command("bench", model(name), "--variant", target, "--example", example, *options)
        heading(
            "scene",
            "strategy",
            "adds late",
            "on a slowed core",
            "per second",
            "asyncinfer * over it",
        )
        for title, (_, *strategies) in report["scenes"].items():
            for figures in strategies:
                ratio = cell(figures["ratio"], ".2f") if figures["ratio"] else ""
                row(
                    f"{name}, {title}",
                    figures["strategy"],
                    cell(figures["added_late"], "+.1f"),
                    slowed(figures),
                    figures["per_second"]["value"],
                    ratio,
                )
        print(*(f"{title}: {v['words']}" for title, v in report["verdicts"].items()), sep="\n")
