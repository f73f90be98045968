"""The arrays of features that this process keeps on a card, and how much room they may take."""

import os
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import torch

UPLOAD_BYTES = 64 << 20  # at a time, so that the host never holds a second copy of an array


@dataclass
class _Copy:
    tensor: torch.Tensor
    users: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)


class CardMemory:
    """All copies together stay within the room allowed. The copy of a memory-mapped file outlives
    its users, so the next trial of a sweep finds it there. It goes when its room is needed."""

    def __init__(self) -> None:
        self.share = 1.0  # of the card, which this process was given
        self._copies: dict[Hashable, _Copy] = {}

    def copy_for(
        self, user: object, array: np.ndarray, device: torch.device, room: float
    ) -> torch.Tensor | None:
        """`array` on the card, or None if all copies would then take over `room` of the share."""
        file = _mapped_file(array)
        key = (device, file or object())
        _, total = torch.cuda.mem_get_info(device)
        room_for_others = room * self.share * total - array.nbytes
        in_use, unused = self._bytes_besides(key)
        if in_use > room_for_others:
            return None
        if in_use + unused > room_for_others:
            self.drop_unused()

        if key not in self._copies:
            # Another program may be on the card, and training needs some of what it has left.
            free, _ = torch.cuda.mem_get_info(device)
            if array.nbytes > room * free:
                return None
            self._copies[key] = _Copy(_upload(array, device))
            if file is None:  # nothing could find it again
                weakref.finalize(user, self._copies.pop, key, None)
        self._copies[key].users.add(user)
        return self._copies[key].tensor

    def drop_unused(self) -> None:
        unused = [key for key, copy in self._copies.copy().items() if not copy.users]
        for key in unused:
            self._copies.pop(key, None)
        torch.cuda.empty_cache()

    def _bytes_besides(self, key: Hashable) -> tuple[int, int]:
        """Of the other copies that are in use, and of those that are not."""
        others = [copy for name, copy in self._copies.copy().items() if name != key]
        in_use = sum(copy.tensor.nbytes for copy in others if copy.users)
        unused = sum(copy.tensor.nbytes for copy in others if not copy.users)
        return in_use, unused


def _mapped_file(array: np.ndarray) -> Hashable | None:
    """What identifies the contents, if `array` is all of a file that is mapped for reading."""
    mapped = array
    while isinstance(mapped.base, np.ndarray):
        mapped = mapped.base
    if not isinstance(mapped, np.memmap) or mapped.mode != "r" or mapped.filename is None:
        return None
    if array.nbytes != mapped.nbytes or not array.flags.c_contiguous:
        return None
    try:
        file = os.stat(mapped.filename)
    except FileNotFoundError:  # a mapping outlives its file's name
        return None
    return str(mapped.filename), file.st_ino, file.st_mtime_ns, mapped.offset, array.shape


def _upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.empty(array.shape, dtype=torch.float16, device=device)
    rows = max(1, UPLOAD_BYTES // array[0].nbytes)
    for start in range(0, len(array), rows):
        tensor[start : start + rows].copy_(torch.from_numpy(array[start : start + rows].copy()))
    return tensor
