"""Turning pixels into a model's image input, and mapping the model's results back.

`Picture` and `gl.Capture` share these definitions, so that both fit an image in the same way. Start
with `picture`. The modules `pixels`, `images`, `frames` and `yuv` read what callers pass in,
`fitting` and `recipe` say what the model wants, `resizing` makes the tensor, and `coordinates` maps
results back.
"""
