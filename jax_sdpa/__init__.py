"""Fast, exact attention for JAX. `attention` replaces `jax.nn.dot_product_attention`."""

from jax_sdpa import flax as flax
from jax_sdpa import mods as mods
from jax_sdpa.api.attention import attention as attention
from jax_sdpa.api.autotune import autotune as autotune
from jax_sdpa.api.context_parallel import context_parallel_attention as context_parallel_attention
from jax_sdpa.api.explain import explain as explain
from jax_sdpa.api.merge import merge as merge
from jax_sdpa.api.override import override as override
from jax_sdpa.api.paged import paged_attention as paged_attention
from jax_sdpa.api.quantized import Quantized as Quantized
from jax_sdpa.api.quantized import quantize as quantize
from jax_sdpa.api.ragged_paged import ragged_paged_attention as ragged_paged_attention
from jax_sdpa.api.selection import Selection as Selection
from jax_sdpa.api.top_keys import top_keys as top_keys
from jax_sdpa.api.zigzag import unzigzag as unzigzag
from jax_sdpa.api.zigzag import zigzag as zigzag
from jax_sdpa.core.config import Config as Config
from jax_sdpa.primitives.derivatives import CHECKPOINT_NAMES as CHECKPOINT_NAMES
