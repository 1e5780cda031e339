"""Three published models, exported to ONNX in the current folder when first asked for.

That needs: pip install torch torchvision transformers timm onnxscript
"""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

DETECTOR, CLASSIFIER = "facebook/detr-resnet-50", "microsoft/resnet-50"
DETECTOR_SIZE = 576, 324
IMAGENET = {"scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
PHOTOGRAPHS = Path(__file__).with_name("photographs.jpg")
"""Public domain or CC0, by NASA, Stefan van der Walt and Rachel Michetti, from scikit-image."""


def detector():
    def outputs(found):
        import torch

        centres, sizes = (found.pred_boxes * torch.tensor(DETECTOR_SIZE * 2)).split(2, -1)
        return found.logits.softmax(-1), torch.cat([centres - sizes / 2, centres + sizes / 2], -1)

    shape = 1, 3, *DETECTOR_SIZE[::-1]
    return _exported(DETECTOR, "AutoModelForObjectDetection", shape, outputs, ["scores", "boxes"])


def classifier():
    shape, kind = (2, 3, 224, 224), "AutoModelForImageClassification"
    return _exported(CLASSIFIER, kind, shape, lambda found: found.logits, ["logits"])


def features():
    """Gives a feature of unit length for each patch of 14x14 pixels, in rows and columns."""

    def outputs(found):
        patches = found.last_hidden_state[:, 1:]  # The first token stands for the whole picture.
        return (patches / patches.norm(dim=-1, keepdim=True)).reshape(1, 16, 16, -1)

    return _exported("facebook/dinov2-small", "AutoModel", (1, 3, 224, 224), outputs, ["features"])


def labels(repository):
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
    return {int(number): name.split(",")[0] for number, name in config["id2label"].items()}


def detections(result, least_score=0.9):
    """Gives classes, scores, and the corners of boxes in the model's pixels."""
    scores = result["scores"][0, :, :-1]  # The last class is "nothing".
    kept = np.flatnonzero(scores.max(1) > least_score)
    return scores[kept].argmax(1), scores[kept].max(1), result["boxes"][0, kept]


def _exported(repository, kind, shape, outputs, names):
    path = Path(f"{repository.split('/')[1]}.onnx")
    if not path.exists():
        import torch
        import transformers

        class Wrapped(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = getattr(transformers, kind).from_pretrained(repository)

            def forward(self, pixels):
                return outputs(self.inner(pixel_values=pixels))

        batch = [{0: "batch"}] if shape[0] > 1 else None
        example = (torch.zeros(shape),)
        torch.onnx.export(Wrapped().eval(), example, path, output_names=names, dynamic_shapes=batch)
    return path
