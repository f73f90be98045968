"""A pretend CUDA card. Torch takes its tensors for `cuda:0`, and the CPU computes their numbers.

Torch's own CUDA autocast, composite operators and autograd checks apply. Mixing devices raises, as
does `.numpy()`. The card counts kernels, waits, uploads and memory, and can run out of memory. It
cannot show real kernels, streams, the allocator, NCCL or time, and so trains with one worker only.

    @in_own_process                     # torch stays patched, so keep it out of pytest's process
    def test_something():
        with pretend_card() as card:
            ...
            assert not card.waits

For the nodes of a Ray cluster, see `site/sitecustomize.py`.
"""

from tests.pretend_cuda.plugging import in_own_process, pretend_card
from tests.pretend_cuda.tensors import CUDA

__all__ = ["CUDA", "in_own_process", "pretend_card"]
