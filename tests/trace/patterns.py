"""Masks and biases that models use, as their authors write them. `xp` is numpy or jax.numpy."""

import jax.numpy as jnp
import numpy as np

LENGTH = 8192
_shifted = np.arange(LENGTH) + 700
IMAGES = np.where(_shifted % 1500 < 256, _shifted // 1500 + 1, 0)[None].astype(np.int32)


def masks(xp=jnp):
    image, prefix, half = xp.asarray(IMAGES), xp.asarray([1030, 260]), LENGTH // 2
    return {
        "causal": lambda b, h, i, j: j <= i,
        "prefix": lambda b, h, i, j: (j <= i) | (j < prefix[b]),
        "images": lambda b, h, i, j: (
            ((j <= i) & (i - j < 1024)) | ((image[b, i] > 0) & (image[b, i] == image[b, j]))
        ),
        "neighborhood": lambda b, h, i, j: (
            (abs(i // 128 - j // 128) <= 8) & (abs(i % 128 - j % 128) <= 8)
        ),
        "block diffusion": lambda b, h, i, j: (
            (i // 32 == j // 32) | ((j >= half) & (j % half // 32 < i % half // 32))
        ),
        "chunks": lambda b, h, i, j: i // 2048 == j // 2048,
        "odd chunks": lambda b, h, i, j: i // 1000 == j // 1000,
    }


def scores():
    slopes, table = jnp.ones(16), jnp.ones((16, 257))
    return {
        "alibi": lambda s, b, h, i, j: s + slopes[h] * (j - i),
        "relative": lambda s, b, h, i, j: s + table[h, jnp.clip(j - i, -128, 128) + 128],
    }
