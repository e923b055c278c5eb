"""`autotune`, which finds a call's fastest plan by timing."""

import dataclasses
import functools
import warnings
from typing import Any

import jax

from jax_sdpa.api import samples
from jax_sdpa.api.arguments import abstract_operands
from jax_sdpa.api.attention import forget_compiled
from jax_sdpa.api.explain import device_of, platform_of
from jax_sdpa.api.validation import check_call
from jax_sdpa.core.config import Config
from jax_sdpa.core.entry import Choice
from jax_sdpa.core.passes import Forward
from jax_sdpa.core.task import Placement, Task
from jax_sdpa.cuda.kernels.planner import KernelPlan
from jax_sdpa.cuda.runtime import device as cuda_device
from jax_sdpa.dispatch import autotune_cache, choice, tuner


def autotune(*args: Any, **kwargs: Any) -> Config:
    """Times the plans that fit `attention` with these arguments, and gives the fastest `Config`.

    The winners of both passes are stored on disk, and calls of this kind that are compiled later
    use them without being given the Config. Fields set in `config` are kept. A call with at most
    16 queries is taken for decoding, and only its forward pass is tuned.

    Arrays are used as they are. A `jax.ShapeDtypeStruct` or a traced array stands for random
    data, for a mask or segment ids that hide nothing, or for several lengths in turn. Give the
    shapes that one device gets.

    Where the call takes the XLA path or cuDNN, or the job has several processes, this warns and
    gives `config` back.

    Raises:
      TypeError, ValueError: As `attention` does, an array is spread over several devices, or
        `config.target` is another card.
      RuntimeError: No plan gave the right result.
    """
    problem, arguments = check_call(*args, **kwargs)
    problem = dataclasses.replace(problem, weights=None)  # their pass has one plan
    device = device_of(arguments)
    arrays = Forward(abstract_operands(problem, arguments))
    task = Task(problem, arrays, Placement(platform_of(device)))
    with jax.core.eval_context(), jax.default_device(device):
        chosen = choice.choose(task)
        if reason := _obstacle(chosen):
            warnings.warn(f"jax_sdpa has nothing to tune: {reason}", RuntimeWarning, stacklevel=2)
            return problem.config
        at_hand = cuda_device.current_target()
        if dataclasses.replace(chosen.plan.job.target, name=at_hand.name) != at_hand:
            raise ValueError(
                f"autotune times the card at hand, {at_hand.name}, so it cannot tune for "
                f"Config(target={problem.config.target!r})"
            )
        timed = samples.make_samples(dataclasses.replace(problem, residual_start=None), arguments)
        config = tuner.tune(task, timed, functools.partial(samples.normal, seed=100))
    forget_compiled()
    return config


def _obstacle(chosen: Choice) -> str | None:
    if chosen.is_xla:
        return chosen.reason
    if not isinstance(chosen.plan, KernelPlan):
        return "cuDNN runs this call, and makes its own plans"
    if not autotune_cache.is_in_use():
        return (
            "each process of this job would find its own winner, and all must compile the same "
            "program. Tune in a single process, and give every process that Config"
        )
    return None
