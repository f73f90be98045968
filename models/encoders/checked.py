"""Running a frozen network so that its features are finite, and fit the card's memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from vistaray.models.devices import fetch, gpu_precision
from vistaray.models.encoders.specs import Spec
from vistaray.models.errors import VistarayError

InputT = TypeVar("InputT")
Arrays = dict[str, np.ndarray]


class CheckedEncoder(ABC, Generic[InputT]):
    """An input that overflows in float16 is encoded again in float32. If the card runs out of
    memory, it is given half as many inputs at a time from then on."""

    spec: Spec
    device: torch.device
    dtype: torch.dtype
    kind_of_input: ClassVar[str]
    to_save_memory: ClassVar[str]  # what the user can change, as a sentence
    _most_at_once: int | None = None
    _in_float32: "CheckedEncoder[InputT] | None" = None

    @abstractmethod
    def _forward(self, inputs: Sequence[InputT]) -> dict[str, Tensor]:
        """For each output, a tensor on the device with one row an input."""

    @abstractmethod
    def _float32_copy(self) -> "CheckedEncoder[InputT]":
        """The same encoder, computing in float32."""

    def _encode(self, inputs: Sequence[InputT]) -> Arrays:
        features, finite = self._within_memory(inputs)
        if finite.all():
            return features
        failed = np.flatnonzero(~finite).tolist()
        if self.dtype != torch.float16:
            raise VistarayError(
                f"{self.spec.name} gives features that are not finite, or too large for float16, "
                f"for {len(failed)} of {len(inputs)} {self.kind_of_input}s. Choose another encoder."
            )
        self._in_float32 = self._in_float32 or self._float32_copy()
        for name, again in self._in_float32._encode([inputs[n] for n in failed]).items():
            features[name][failed] = again
        return features

    def _within_memory(self, inputs: Sequence[InputT]) -> tuple[Arrays, np.ndarray]:
        while True:
            at_once = min(self._most_at_once or len(inputs), len(inputs))
            try:
                return self._in_parts(inputs, at_once)
            except torch.OutOfMemoryError:
                if at_once == 1:
                    raise self._out_of_memory(f"even on one {self.kind_of_input}") from None
                self._most_at_once = at_once // 2

    def _in_parts(self, inputs: Sequence[InputT], size: int) -> tuple[Arrays, np.ndarray]:
        parts = [self._run(inputs[at : at + size]) for at in range(0, len(inputs), size)]
        if len(parts) == 1:
            return parts[0]
        features, finite = zip(*parts, strict=True)
        joined = {name: np.concatenate([part[name] for part in features]) for name in features[0]}
        return joined, np.concatenate(finite)

    @torch.inference_mode()
    def _run(self, inputs: Sequence[InputT]) -> tuple[Arrays, np.ndarray]:
        """Float16 features, and whether each input's are finite. The host waits once."""
        with gpu_precision(self.device, self.dtype):
            found = self._forward(inputs)
        halves = [value.half().contiguous() for value in found.values()]
        # In float32, a sum of float16 values is finite exactly if they all are.
        sums = [half.flatten(1).sum(1, dtype=torch.float32) for half in halves]
        finite, *arrays = fetch([torch.stack(sums).isfinite().all(0), *halves])
        return dict(zip(found, arrays, strict=True)), finite

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise self._out_of_memory("while loading its weights") from None

    def _out_of_memory(self, when: str) -> VistarayError:
        return VistarayError(
            f"{self.spec.name} ran out of GPU memory {when}. {self.to_save_memory}"
        )
