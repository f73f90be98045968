"""What 0.1.0 saved, in models and in checkpoints, as today's network holds it.

It kept each head's weights apart, as `heads.0.gate.weight`, `heads.1.gate.weight` and so on. Today
they lie one under another in `heads.gate.weight`.
"""

import re

import torch
from torch import Tensor, nn

Slot = dict[str, Tensor]  # an optimiser's state for one weight

_OF_ONE_HEAD = re.compile(r"heads\.(?P<head>\d+)\.(?P<name>.+)")


def upgrade_weights(network: nn.Module, weights: dict[str, Tensor], *_: object) -> None:
    """A hook for `load_state_dict`, which hands it a copy of the dict to change."""
    if "trust" in weights:
        weights["head_weights"] = weights.pop("trust")
    by_name: dict[str, dict[int, Tensor]] = {}
    for match in filter(None, map(_OF_ONE_HEAD.fullmatch, list(weights))):
        by_head = by_name.setdefault(match["name"], {})
        by_head[int(match["head"])] = weights.pop(match.string)
    for name, by_head in by_name.items():
        if "thresholds" in by_name:  # on a scale, its output was the score
            name = name.replace("output.", "score.")
        weights[f"heads.{name}"] = torch.cat([by_head[head] for head in sorted(by_head)])


def joined_slots(names: list[list[str]], slots: dict[int, Slot], heads: int) -> dict[int, Slot]:
    """`names` lists today's weights in each of the optimiser's groups, and `slots` is keyed by a
    running number. In 0.1.0 a group held the reader's weights, then each head's in turn."""
    if max(slots, default=0) < sum(map(len, names)):  # too few to be each head's own
        return slots
    old_numbers: list[range] = []  # for each of today's weights
    start = 0
    for group in names:
        per_head = sum(name.startswith("heads.") for name in group)
        first_head = start + len(group) - per_head
        end = first_head + heads * per_head
        old_numbers += [range(number, number + 1) for number in range(start, first_head)]
        old_numbers += [range(first_head + place, end, per_head) for place in range(per_head)]
        start = end
    return {
        number: _joined([slots[old] for old in numbers])
        for number, numbers in enumerate(old_numbers)
        if numbers[0] in slots  # a weight that has had no gradient has no state
    }


def _joined(slots: list[Slot]) -> Slot:
    """A single number, such as Adam's count of steps, is the same for every head."""
    return {
        name: torch.cat([slot[name] for slot in slots]) if first.ndim else first
        for name, first in slots[0].items()
    }
