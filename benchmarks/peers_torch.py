"""The peers that are called from PyTorch, on the same device memory as the others.

Each imports its packages only when it is bound to inputs.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.contender import Variant, require, require_only
from benchmarks.timing import Call
from benchmarks.workloads import Inputs, Workload

# From inputs as tensors, doing what is not timed, to a function that gives [B, T, N, V].
Setup = Callable[[Inputs], Callable[[], Any]]


def _to_jax(tensor: Any) -> jax.Array:
    import torch

    # Flat, because the libraries disagree on the strides of axes of size 1.
    flat = tensor.detach().contiguous().view(-1)
    torch.cuda.synchronize()
    return jnp.from_dlpack(flat).reshape(tuple(tensor.shape))


def _variants(train: bool, setup: Setup, compiles_when_called: bool = False) -> list[Variant]:
    def bind(inputs: Inputs) -> Call:
        import torch

        tensors = jax.tree.map(torch.from_dlpack, inputs)
        operands = [x for x in (*tensors[:3], tensors.bias) if x is not None]
        for operand in operands:
            operand.requires_grad_(train)
        attend = setup(tensors)
        torch.cuda.synchronize()

        def call() -> tuple[Any, ...]:
            out = attend()
            gradients = torch.autograd.grad(out, operands, tensors.d_out) if train else ()
            torch.cuda.synchronize()
            return (out, *gradients)

        return call

    return [Variant(bind, to_jax=_to_jax, compiles_when_called=compiles_when_called)]


def _heads_first(function: Callable[..., Any], inputs: Inputs, **keywords: Any) -> Any:
    """Calls one of PyTorch's own functions, on views in the order that it expects."""
    views = (x.transpose(1, 2) for x in inputs[:3])
    grouped = inputs.query.shape[2] != inputs.key.shape[2]
    return function(*views, enable_gqa=grouped, **keywords).transpose(1, 2)


def fa3(w: Workload, train: bool) -> list[Variant]:
    require(w.dtype == "bfloat16" and not train, "built for the forward pass in bfloat16")
    require_only(w, "soft_cap", "documents", "lengths", "value_dim", "offset")
    require(max(w.head_dim, w.value_dim) <= 256, "head dims up to 256")
    keywords = {"causal": w.causal, "softcap": w.soft_cap or 0.0}

    def setup(inputs: Inputs) -> Callable[[], Any]:
        import fa3_fwd_interface as flash
        import torch

        if w.is_decode:
            return lambda: flash.flash_attn_with_kvcache(
                *inputs[:3], cache_seqlens=inputs.lengths, **keywords
            )
        if not w.documents and not w.lengths:
            return lambda: flash.flash_attn_func(*inputs[:3], **keywords)
        flat = [x.flatten(0, 1) for x in inputs[:3]]
        starts = torch.from_numpy(w.sequence_starts()).cuda()
        longest = max(w.documents or [w.q_len])
        return lambda: flash.flash_attn_varlen_func(
            *flat, starts, starts, longest, longest, inputs.lengths, inputs.lengths, **keywords
        ).unflatten(0, (w.batch, w.q_len))

    return _variants(train, setup)


def _fa4_setup(w: Workload, inputs: Inputs) -> Callable[[], Any]:
    import torch
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    # Its causal mask and window end at each sequence's last key, which is the offset of decoding.
    keywords = {
        "causal": w.causal,
        "window_size": (None, None) if w.window is None else (w.window, 0),
        "softcap": w.soft_cap or 0.0,
    }
    # Both functions give the output and the log-sum-exp.
    if w.documents:
        flat = [x.flatten(0, 1) for x in inputs[:3]]
        starts = torch.tensor(w.sequence_starts(), device=inputs.query.device)
        longest = max(w.documents)
        keywords |= {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
        keywords |= {"max_seqlen_q": longest, "max_seqlen_k": longest}
        return lambda: flash_attn_varlen_func(*flat, **keywords)[0].unflatten(0, (w.batch, w.q_len))
    if w.lengths:
        keywords["seqused_q"] = None if w.is_decode else inputs.lengths
        return lambda: flash_attn_varlen_func(*inputs[:3], seqused_k=inputs.lengths, **keywords)[0]
    return lambda: flash_attn_func(*inputs[:3], **keywords)[0]


def fa4(w: Workload, train: bool) -> list[Variant]:
    require(w.dtype == "bfloat16", f"no {w.dtype}")
    require_only(w, "window", "soft_cap", "documents", "lengths", "value_dim", "offset")
    require(not (w.documents and w.lengths), "run with documents or lengths, not both")
    dims = (w.head_dim, w.value_dim)
    require(all(x <= 256 and x % 8 == 0 for x in dims), "head dims are multiples of 8, up to 256")
    if train and w.heads != w.kv_heads:
        require(w.head_dim == w.value_dim, "no value_dim in the backward pass of grouped heads")
    return _variants(train, functools.partial(_fa4_setup, w), compiles_when_called=True)


def fa2(w: Workload, train: bool) -> list[Variant]:
    require(w.dtype == "bfloat16", f"no {w.dtype}")
    require_only(w)

    def attend(inputs: Inputs) -> Any:
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.nn.functional import scaled_dot_product_attention

        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return _heads_first(scaled_dot_product_attention, inputs, is_causal=w.causal)

    return _variants(train, lambda inputs: functools.partial(attend, inputs))


def ffpa(w: Workload, train: bool) -> list[Variant]:
    require(w.group == "wide", "run on the wide workloads only")

    def setup(inputs: Inputs) -> Callable[[], Any]:
        from ffpa_attn import CuTeDSLBackend, ffpa_attn_func

        return functools.partial(
            _heads_first, ffpa_attn_func, inputs, is_causal=w.causal, backend=CuTeDSLBackend()
        )

    return _variants(train, setup, compiles_when_called=True)


def _flex_setup(w: Workload, inputs: Inputs) -> Callable[[], Any]:
    import torch
    from torch.nn.attention.flex_attention import and_masks, create_block_mask, flex_attention

    window, cap = w.window, w.soft_cap
    lengths, segments = inputs.lengths, inputs.segments
    mask = inputs.mask[0, 0] if w.mask else None
    bias = inputs.bias.squeeze(0) if w.bias else None
    rules = [
        (w.causal, lambda b, n, t, s: s <= t),
        (window is not None, lambda b, n, t, s: s >= t - window),
        (w.lengths, lambda b, n, t, s: (t < lengths[b]) & (s < lengths[b])),
        (w.documents, lambda b, n, t, s: segments[b, t] == segments[b, s]),
        (w.mask, lambda b, n, t, s: mask[t, s]),
    ]
    used = [rule for applies, rule in rules if applies]
    keywords = {}
    if used:
        batch = w.batch if w.lengths or w.documents else None
        keywords["block_mask"] = create_block_mask(and_masks(*used), batch, None, w.q_len, w.kv_len)
    if cap:
        keywords["score_mod"] = lambda score, b, n, t, s: cap * torch.tanh(score / cap)
    if w.bias:
        keywords["score_mod"] = lambda score, b, n, t, s: score + bias[n, t, s]
    # After a few recompilations PyTorch would quietly run the function unfused.
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return functools.partial(_heads_first, compiled, inputs, **keywords)


def flex(w: Workload, train: bool) -> list[Variant]:
    require(w.group == "masked", "run on the masked workloads only")
    require(not (w.soft_cap and w.bias), "run with one change to the scores only")
    return _variants(train, functools.partial(_flex_setup, w), compiles_when_called=True)
