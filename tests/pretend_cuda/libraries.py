"""Fused attention and cuDNN's GRU. Each counts as one kernel, and runs torch's code for the CPU."""

import torch
from torch.nn import functional as F

from tests.pretend_cuda.tensors import CardTensor, launch

_cpu_attention = F.scaled_dot_product_attention
_cpu_gru = torch._VF.gru


class _LibraryCall(torch.autograd.Function):
    """`work(*tensors)` on the host. Like a fused kernel it saves only its inputs, and works the
    rest out again in the backward pass, with the same dropout."""

    @staticmethod
    def forward(ctx, name, work, *tensors):
        if not all(isinstance(tensor, CardTensor) for tensor in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}")
        launch(name, tensors[0].dtype)
        ctx.call = name, work, torch.get_rng_state()
        ctx.save_for_backward(*tensors)
        return CardTensor(work(*(tensor.host for tensor in tensors)))

    @staticmethod
    def backward(ctx, gradient):
        name, work, random_state = ctx.call
        launch(f"{name}_backward", gradient.dtype)
        inputs = [tensor.host.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(random_state)
            found = torch.autograd.grad(work(*inputs), inputs, gradient.host)
        return None, None, *map(CardTensor, found)


def attention(query, key, value, attn_mask=None, *more, **named):
    if not query.is_cuda:
        return _cpu_attention(query, key, value, attn_mask, *more, **named)
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    mask = None if attn_mask is None else attn_mask.host

    def work(*three):
        return _cpu_attention(*three, mask, *more, **named)

    return _LibraryCall.apply("attention", work, query.to(dtype), key.to(dtype), value.to(dtype))


def gru(data, sizes, first_state, weights, *options):
    """Over a packed sequence. The last state is not computed: the first is returned for it."""
    if not data.is_cuda:
        return _cpu_gru(data, sizes, first_state, weights, *options)
    _, _, _, training, _ = options
    assert sizes.is_cpu, "cuDNN wants the sizes on the host"
    assert first_state.is_contiguous(), "cuDNN wants a contiguous state"
    assert training or not (torch.is_grad_enabled() and data.requires_grad), "cuDNN needs train()"
    # Under autocast cuDNN's GRU takes float16, even where bfloat16 was asked for.
    dtype = torch.float16 if torch.is_autocast_enabled("cuda") else data.dtype

    def work(*tensors):
        data, state, *weights = (tensor.float() for tensor in tensors)
        return _cpu_gru(data, sizes, state, weights, *options)[0].to(dtype)

    tensors = (tensor.to(dtype) for tensor in (data, first_state, *weights))
    return _LibraryCall.apply("cudnn_gru", work, *tensors), first_state
