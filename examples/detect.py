"""Find objects in a photograph, and draw them: python examples/detect.py photo.jpg boxes.png"""

import sys

import published
from PIL import Image, ImageDraw, ImageOps

import asyncinfer

photo = ImageOps.exif_transpose(Image.open(sys.argv[1])).convert("RGB")
with asyncinfer.Runtime(published.detector()) as runtime:
    job = runtime.submit(asyncinfer.Picture(photo, fit="stretch", **published.IMAGENET))
    classes, scores, boxes = published.detections(job.wait())

canvas, names = ImageDraw.Draw(photo), published.labels(published.DETECTOR)
for number, score, box in zip(classes, scores, job.to_source(boxes), strict=True):
    canvas.rectangle(box.tolist(), outline="yellow", width=3)
    canvas.text(box[:2] + 5, text := f"{names[number]} {score:.2f}", "yellow", font_size=18)
    print(text)
photo.save(sys.argv[2])
