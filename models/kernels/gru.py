"""A bidirectional `nn.GRU` over sequences of different lengths. On a CPU, `gru_scan` runs it."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from vistaray.models.devices import CPU
from vistaray.models.kernels.checks import Samples, usable
from vistaray.models.kernels.gru_scan import Packing, Weights, scan
from vistaray.models.ragged import Ragged

__all__ = ["BiGRU", "Packing"]


class BiGRU(nn.Module):
    """With a learned first state that starts at 1, as VistaNet's authors have it."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.gru = nn.GRU(inputs, size, bidirectional=True)
        self.first = nn.Parameter(torch.ones(2, size))

    def forward(self, x: Tensor, packing: Packing, rows: Tensor | None = None) -> Tensor:
        """[items, 2 x size]. Item `i` is `x[rows[i]]`, so a repeated word is projected once."""
        sources = packing.item if rows is None else rows[packing.item]
        if x.is_cpu and _scan_is_usable():
            return scan(x, sources, packing, self.weights(), self.first)
        return self.library_pass(x[sources[0]], packing)

    def library_pass(self, packed: Tensor, packing: Packing) -> Tensor:
        """Torch's own GRU, which is cuDNN's on a GPU. `packed` is in the order of steps."""
        first = self.first[:, None].expand(-1, packing.sizes[0], -1).contiguous()
        states, _ = self.gru(PackedSequence(packed, torch.tensor(packing.sizes)), first)
        return states.data[packing.place[0]].to(self.first.dtype)

    def weights(self) -> Weights:
        def both_directions(name: str) -> Tensor:
            forwards = getattr(self.gru, f"{name}_l0")
            backwards = getattr(self.gru, f"{name}_l0_reverse")
            return torch.stack([forwards, backwards]).unflatten(1, (3, self.gru.hidden_size))

        return Weights(
            input_weight=both_directions("weight_ih"),
            input_bias=both_directions("bias_ih"),
            state_weight=both_directions("weight_hh"),
            state_bias=both_directions("bias_hh"),
        )


def _scan_is_usable() -> bool:
    """Prediction has no backward pass to check, and would pay for starting autograd."""
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        return usable("its GRU for training", partial(_trial, gradients=True))
    return usable("its GRU for prediction", partial(_trial, gradients=False))


def _trial(gradients: bool) -> Iterator[tuple[Tensor, Tensor]]:
    sample = Samples()
    with torch.device("meta"):  # where building it draws no random numbers
        layer = BiGRU(inputs=3, size=4)
    weights = {name: sample(*weight.shape) / 2 for name, weight in layer.state_dict().items()}
    layer.load_state_dict(weights, assign=True)
    packing = Packing.of(Ragged.of([[0, 1], [2, 3, 4]]), CPU)
    x = sample(5, 3).requires_grad_(gradients)

    found = scan(x, packing.item, packing, layer.weights(), layer.first)
    expected = layer.library_pass(x[packing.item[0]], packing)
    yield found, expected
    if gradients:
        inputs = [x, *layer.parameters()]
        found_gradients = torch.autograd.grad(found.square().sum(), inputs)
        expected_gradients = torch.autograd.grad(expected.square().sum(), inputs)
        yield from zip(found_gradients, expected_gradients, strict=True)
