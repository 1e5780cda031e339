"""The public classes, which live in the user's process and import neither ORT nor `onnx`."""
