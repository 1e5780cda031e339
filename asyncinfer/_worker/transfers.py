"""Jobs that run no model, and only copy a tensor between the host and the worker.

One kind takes an array from the host and keeps it as a held tensor, which later jobs can use as an
input. The other kind sends a held tensor back to the host.
"""

import numpy as np

from .._devices import Device
from .._devices.device import explain
from .._devices.stage import to_host
from .._transport import tensors
from .._transport.memory import Arena
from .._vocabulary.errors import InferenceError
from .._vocabulary.messages import Resident, Submit
from .._vocabulary.plan import ONLY_OUTPUT
from .answers import Answers
from .executors import Executors
from .work import Memory, Product


class Transfers:
    def __init__(
        self, device: Device, executors: Executors, memory: Memory, arena: Arena, answers: Answers
    ) -> None:
        self._device, self._executors, self._answers = device, executors, answers
        self._memory, self._arena = memory, arena

    def add(self, job: Submit) -> None:
        def then(outcome: Product | Exception) -> None:
            if isinstance(outcome, Exception):
                outcome = InferenceError(f"a held tensor could not be copied: {explain(outcome)}")
            self._answers.give_without_run(job, outcome)

        self._answers.expect(job, lambda *_: None)  # A copy cannot be stopped, and soon ends.
        self._executors.launch(lambda: self._copy(job), then)

    def _copy(self, job: Submit) -> Product:
        packed = job.feeds[ONLY_OUTPUT]
        if type(packed.data) is Resident:
            value = to_host(packed.data.tensor.value)
            return Product([{ONLY_OUTPUT: tensors.pack(value, self._arena)}])
        shared = tensors.unpack(packed, self._memory)
        array = np.array(shared, shared.dtype.newbyteorder("="))
        return Product([{}], {ONLY_OUTPUT: self._device.adopt(array)})
