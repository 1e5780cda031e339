"""Find objects in a photograph with DETR (facebook/detr-resnet-50), and draw them.

    python examples/detect.py photo.jpg boxes.png

The first run exports the model to ONNX, which needs: pip install torch transformers timm onnxscript
"""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageOps

import asyncinfer

REPOSITORY, MODEL, SIDE = "facebook/detr-resnet-50", Path("detr-resnet-50.onnx"), 512


def export():
    import torch
    from transformers import DetrForObjectDetection

    class Outputs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.detr = DetrForObjectDetection.from_pretrained(REPOSITORY)

        def forward(self, pixels):
            found = self.detr(pixel_values=pixels)
            return found.logits.softmax(-1), found.pred_boxes

    example = (torch.zeros(1, 3, SIDE, SIDE),)
    torch.onnx.export(Outputs().eval(), example, MODEL, output_names=["scores", "boxes"])


if not MODEL.exists():
    export()
labels = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())["id2label"]
photo = ImageOps.exif_transpose(Image.open(sys.argv[1])).convert("RGB")
pixels = (np.float32(photo.resize((SIDE, SIDE))) / 255 - (0.485, 0.456, 0.406)) / (
    0.229,
    0.224,
    0.225,
)

with asyncinfer.Runtime(MODEL) as runtime:
    found = runtime.submit(pixels.transpose(2, 0, 1)[None]).wait()

canvas = ImageDraw.Draw(photo)
for scores, box in zip(found["scores"][0, :, :-1], found["boxes"][0], strict=True):
    if scores.max() > 0.9:
        centre, size = box.reshape(2, 2) * photo.size
        text = f"{labels[str(scores.argmax())]} {scores.max():.2f}"
        canvas.rectangle([*(centre - size / 2), *(centre + size / 2)], outline="yellow", width=3)
        canvas.text(centre - size / 2 + 5, text, "yellow", font_size=18)
        print(text)
photo.save(sys.argv[2])
