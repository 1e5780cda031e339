"""The benchmark behind `asyncinfer bench`, which users can run on their own model.

It runs a model (the subject) beside a simulated game (a scene) in several ways (strategies), and
compares their rates of inference and their late frames. The strategies other than asyncinfer are
its rivals. Start with `harness`, which explains how they are measured.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The baselines run ORT in this process.
