"""Fast, exact attention for JAX. `attention` replaces `jax.nn.dot_product_attention`."""

from jax_sdpa import flax as flax
from jax_sdpa.api import attention as attention
from jax_sdpa.autodiff import CHECKPOINT_NAMES as CHECKPOINT_NAMES
from jax_sdpa.autotuning import autotune as autotune
from jax_sdpa.config import Config as Config
from jax_sdpa.explanation import explain as explain
from jax_sdpa.merging import merge as merge
from jax_sdpa.overriding import override as override
from jax_sdpa.paged import paged_attention as paged_attention
from jax_sdpa.parallel.api import context_parallel_attention as context_parallel_attention
from jax_sdpa.parallel.order import unzigzag as unzigzag
from jax_sdpa.parallel.order import zigzag as zigzag
