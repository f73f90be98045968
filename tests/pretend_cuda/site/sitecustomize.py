"""With this folder and the repository on a node's PYTHONPATH, each process there has the pretend
card whenever CUDA_VISIBLE_DEVICES names a card, as Ray arranges for a task that is given a GPU.

PRETEND_CUDA_CAPABILITY=7.5 makes it a card without bfloat16, and 6.0 one that torch cannot use.
"""

import importlib.util
import sys


class PlugInAfterTorch:
    """Most of Ray's processes never import torch, and should not wait seconds for it."""

    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # a look for torch may not be followed by an import
        load = spec.loader.exec_module

        def load_and_plug_in(module):
            load(module)
            from tests.pretend_cuda.plugging import plug_in

            plug_in()

        spec.loader.exec_module = load_and_plug_in
        return spec


sys.meta_path.insert(0, PlugInAfterTorch())
