"""The frame-budget benchmark, which users can run on their own model."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The baselines run ORT in this process.
