"""`asyncinfer plan`: print how a model is cut into slices, their costs, and start-up times."""

import json
from argparse import Namespace
from dataclasses import asdict

from .loading import load, open_runtime


def run(arguments: Namespace) -> int:
    with open_runtime(arguments) as runtime:
        model, _, spent_ms, _ = load(runtime, arguments.model, arguments)
    assert model.plan is not None
    if arguments.json:
        print(json.dumps(asdict(model.plan) | {"start_up_ms": spent_ms}))
        return 0
    print(model.plan)
    print("\nstart-up, after the worker has started")
    for step, ms in spent_ms.items():
        print(f"{ms:8.0f} ms  {step}")
    return 0
