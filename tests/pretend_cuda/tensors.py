"""Tensors on the pretend card, and how an operator runs on them."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.pretend_cuda.state import OLDEST_CAPABILITY, Kernel, card

CUDA = torch.device("cuda", 0)
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# The host needs these operators' results, or the sizes of them, before it can go on.
WAITING = {
    "_local_scalar_dense",
    "_unique2",
    "allclose",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
}
COPYING = {"_to_copy", "copy_"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
WITHOUT_KERNEL = {
    "_unsafe_view",
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}


class CardTensor(torch.Tensor):
    """Holds no data of its own. Its numbers are in `host`, an ordinary tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        card.allocate(host.untyped_storage())
        self = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=CUDA
        )
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})

    def numpy(self, **_):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        """There is one stream."""

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy, self.requires_grad) if hasattr(self, "_is_param") else copy

    def __repr__(self):
        return f"CardTensor({self.host})"


class CardMode(TorchDispatchMode):
    """Catches the operators that make a tensor on the card from none. It holds for one thread."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not any(map(_is_of_card, tree_leaves((args, kwargs)))):
            return operator(*args, **kwargs)
        if _is_composite(operator):
            with self:  # inference mode hands these over whole, so they are taken apart here
                return operator._op_dk(COMPOSITE, *args, **kwargs)
        return _run(operator, args, kwargs)


def _is_composite(operator):
    """Whether torch's C++ builds it from other operators."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return operator.namespace == "aten" and has_kernel(operator.name(), COMPOSITE)


def _is_of_card(value):
    if isinstance(value, torch.device):
        return value.type == "cuda"
    return isinstance(value, CardTensor)


def _run(operator, args, kwargs):
    name = operator.overloadpacket.__name__
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_card = [tensor for tensor in tensors if isinstance(tensor, CardTensor)]
    on_host = [tensor for tensor in tensors if not isinstance(tensor, CardTensor)]
    target = args[0].device if name == "copy_" else kwargs.get("device")
    ends_on_card = target is None or target.type == "cuda"

    if name == "_pack_padded_sequence":  # its lengths and sizes stay on the host
        data, sizes = operator(args[0].host, *args[1:])
        return CardTensor(data), sizes
    if name in COPYING:
        _note_copy(name, args, kwargs, ends_on_card)
    elif name in INDEXING and isinstance(args[0], CardTensor):
        indices = [index for index in args[1] if index is not None]
        if any(index.dtype == torch.bool or index.is_cpu for index in indices):
            card.wait("mask or host index")
    elif target is None:
        _refuse_mixed_devices(operator, name, args, on_host)

    is_upload = bool(on_host) and not on_card
    if name in WAITING:
        card.wait(name)
    elif ends_on_card and not (operator.is_view or name in WITHOUT_KERNEL or is_upload):
        launch(name, on_card[0].dtype if on_card else None)

    host_args, host_kwargs = tree_map_only(CardTensor, lambda tensor: tensor.host, (args, kwargs))
    if kwargs.get("device"):
        host_kwargs["device"] = torch.device("cpu")
    result = operator(*host_args, **host_kwargs)
    return _put_on_card(result, operator, args, on_card) if ends_on_card else result


def launch(name, dtype):
    if card.capability < OLDEST_CAPABILITY:
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    card.kernels.append(Kernel(name, dtype))


def _note_copy(name, args, kwargs, ends_on_card):
    source = args[1] if name == "copy_" else args[0]
    non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
    if not ends_on_card:
        if not non_blocking:
            card.wait("download")
    elif not isinstance(source, CardTensor):
        card.uploaded += source.nbytes
        if source.ndim and not (non_blocking and source.untyped_storage() in card.pinned):
            card.wait("blocking upload")


def _refuse_mixed_devices(operator, name, args, on_host):
    """As on a real card, some operators take single numbers from the host."""
    takes_numbers = torch.Tag.pointwise in operator.tags
    takes_numbers |= name.startswith(("_foreach", "fill", "masked_fill"))
    if any(tensor.ndim or not takes_numbers for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device in {operator}")
    if name.endswith("_") and any(args[0] is tensor for tensor in on_host):
        raise RuntimeError(f"{operator} writes a cuda:0 value into a cpu tensor")


def _put_on_card(result, operator, args, inputs):
    """An operator that works in place returns the very tensors that it was given."""
    changed = {id(tensor.host): tensor for tensor in inputs} if operator._schema.is_mutable else {}
    for tensor in changed.values():
        if (tensor.shape, tensor.stride()) != (tensor.host.shape, tensor.host.stride()):
            tensor.data = CardTensor(tensor.host)  # squeeze_, resize_ and out= change these

    def wrap(host):
        return changed[id(host)] if id(host) in changed else CardTensor(host)

    # A view is an inference tensor only if its base is one.
    with torch.inference_mode(args[0].is_inference()) if operator.is_view else nullcontext():
        return tree_map_only(torch.Tensor, wrap, result)
