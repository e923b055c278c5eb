"""The peers that are called from JAX. Each imports its package only when it runs."""

import functools

import jax
import jax.numpy as jnp

from benchmarks.contender import (
    Unsupported,
    Variant,
    jax_variant,
    require,
    require_only,
    standard_arguments,
)
from benchmarks.workloads import Inputs, Workload

_MOST_XLA_SCORES = 2**30  # the backward pass holds several float32 copies of them
_FA3_SPLITS = (1, 2, 4, 16)  # the package has no rule of its own


def _dense_mask(w: Workload, inputs: Inputs) -> dict[str, jax.Array]:
    rows = w.batch if w.lengths else 1
    first, end = (bound[:rows, None, :, None] for bound in w.key_ranges())
    keys = jnp.arange(w.kv_len)
    return {"mask": (first <= keys) & (keys < end)}


def _standard(w: Workload, train: bool, function, **keywords) -> list[Variant]:
    """A function with jax.nn's signature, which needs a dense mask for documents and offsets."""

    def attend(inputs: Inputs) -> jax.Array:
        arguments = standard_arguments(w, inputs)
        arguments["is_causal"] &= "offset" not in w.features
        return function(*inputs[:3], **arguments, **keywords)

    needs_mask = w.features & {"documents", "offset"}
    arrange = functools.partial(_dense_mask, w) if needs_mask else None
    try:
        return [jax_variant(w, train, attend, arrange)]
    except NotImplementedError as refusal:
        raise Unsupported(str(refusal)) from refusal


def xla(w: Workload, train: bool) -> list[Variant]:
    require_only(w, "window", "documents", "lengths", "mask", "bias", "offset")
    scores = w.batch * w.heads * w.q_len * w.kv_len
    require(scores <= _MOST_XLA_SCORES, "the scores take too much memory")
    return _standard(w, train, jax.nn.dot_product_attention, implementation="xla")


def cudnn(w: Workload, train: bool) -> list[Variant]:
    require(w.dtype == "bfloat16", f"no {w.dtype}")
    require(not w.soft_cap, "no soft_cap")
    if "value_dim" not in w.features:
        return _standard(w, train, jax.nn.dot_product_attention, implementation="cudnn")
    # cuDNN takes narrower values. Only jax.nn's checks stand in the way, so go beneath them.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    require_only(w, "value_dim")
    mask_type = MaskType.CAUSAL if w.causal else MaskType.NO_MASK

    def attend(inputs: Inputs) -> jax.Array:
        return dot_product_attention(*inputs[:3], scale=w.head_dim**-0.5, mask_type=mask_type)

    return [jax_variant(w, train, attend)]


def tokamax(w: Workload, train: bool) -> list[Variant]:
    from tokamax import dot_product_attention

    require(not w.is_decode, "no decoding")
    keywords = {"logits_soft_cap": w.soft_cap, "implementation": "mosaic"}
    return _standard(w, train, dot_product_attention, **keywords)


def fa3(w: Workload, train: bool) -> list[Variant]:
    # The package ends the process on some calls that it was not built for, so refuse them first.
    require(w.dtype == "bfloat16" and w.head_dim == 128, "built for bfloat16 and head dim 128")
    require_only(w, *(("lengths", "offset") if w.is_decode else ("window", "documents")))
    import flash_attn3_jax as flash

    keywords = {"is_causal": w.causal, "window_size": (w.window, 0) if w.window else (-1, -1)}

    def decode(splits: int, inputs: Inputs) -> jax.Array:
        return flash.flash_mha_with_kvcache(
            *inputs[:3], cache_seqlens=inputs.lengths, num_splits=splits, **keywords
        )

    def attend(inputs: Inputs) -> jax.Array:
        if not w.documents:
            return flash.flash_mha(*inputs[:3], **keywords)
        flat = (x.reshape(-1, *x.shape[2:]) for x in inputs[:3])
        starts, longest = jnp.asarray(w.sequence_starts()), max(w.documents)
        out = flash.flash_mha_varlen(
            *flat, starts, max_seqlen_q=longest, max_seqlen_k=longest, **keywords
        )
        return out.reshape(inputs.query.shape)

    if not w.is_decode:
        return [jax_variant(w, train, attend)]
    return [
        jax_variant(w, train, functools.partial(decode, splits), label=f"{splits} splits")
        for splits in _FA3_SPLITS
    ]
