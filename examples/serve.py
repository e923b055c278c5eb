"""Continuous batching: requests come and go, and one compiled step runs every mix of them.

A step has a fixed number of rows. Each request that is answering takes one, and chunks of the new
prompts fill the rest. Keys and values are kept in pages, which a finished request hands back.

Requests whose prompts begin alike hold the same pages for that part, as the samples of a rollout
do. `paged_attention` sees that in the page table, and needs no more to read those pages once.

It needs: pip install huggingface_hub safetensors tokenizers
"""

import argparse
import collections
import dataclasses
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_sdpa
from examples import transformer
from examples.transformer import Batch

PROMPTS = (
    "Why is the sky blue?",
    "What is the capital of France?",
    "My train leaves at nine, the walk to the station takes twenty minutes, and I like to be there "
    "ten minutes early. What should I do the evening before, so that I do not miss it?",
    "Name three primary colours.",
    "Write a line about the sea.",
    "What do bees make?",
)
Pools = tuple[jax.Array, jax.Array]  # a layer's keys and values, [pages, page_size, K, H]


class Limits(NamedTuple):
    """The sizes that the step is compiled for."""

    rows: int = 32  # tokens in a step
    sequences: int = 4  # requests in a step
    pages: int = 64
    page_size: int = 16


class Request(NamedTuple):
    prompt: Sequence[int]
    most: int  # tokens to generate
    arrival: int = 0  # the step before which it comes
    temperature: float = 0  # 0 takes the likeliest token
    seed: int = 0


class Paging(NamedTuple):
    table: np.ndarray  # [sequences, pages]
    lengths: np.ndarray  # [sequences], with this step's tokens
    starts: np.ndarray  # [sequences + 1]: each sequence's first row
    row_pages: np.ndarray  # [rows]: the page that each row is written to


class Sampling(NamedTuple):
    temperatures: np.ndarray  # [rows]
    seeds: np.ndarray  # [rows]


@dataclasses.dataclass
class Running:
    index: int  # among the requests
    request: Request
    tokens: list[int]  # the prompt, and the answer so far
    pages: list[int]
    cached: int = 0  # how many of the tokens are in the pages


def rollout(request: Request, samples: int) -> list[Request]:
    """Several samples from one prompt."""
    return [request._replace(seed=request.seed + i) for i in range(samples)]


@functools.partial(jax.jit, static_argnames=("shape", "config"), donate_argnames="pools")
def step(
    shape: transformer.Shape,
    config: jax_sdpa.Config | None,
    weights: transformer.Weights,
    batch: Batch,
    sampling: Sampling,
    pools: list[Pools],
) -> tuple[jax.Array, list[Pools]]:
    """The token that follows each row of a batch [1, rows], and the pools with the rows in."""

    def attend(
        query: jax.Array, key: jax.Array, value: jax.Array, batch: Batch, pools: Pools
    ) -> tuple[jax.Array, Pools]:
        table, lengths, starts, row_pages = batch.paging
        at = row_pages, batch.positions[0] % pools[0].shape[1]
        keys = pools[0].at[at].set(key[0], mode="drop")
        values = pools[1].at[at].set(value[0], mode="drop")
        out = jax_sdpa.paged_attention(
            query[0], keys, values, table, lengths, query_starts=starts, config=config
        )
        return out[None], (keys, values)

    def sample(logits: jax.Array, position: jax.Array, sampling: Sampling) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(sampling.seeds), position)
        return (logits + sampling.temperatures * jax.random.gumbel(key, logits.shape)).argmax()

    logits, pools = transformer.forward(shape, attend, weights, batch, pools)
    return jax.vmap(sample)(logits[0], batch.positions[0], sampling), pools


def pack(running: Sequence[Running], limits: Limits) -> tuple[Batch, Sampling]:
    """The next step's batch. The oldest go first, so no answer waits for a newer prompt."""
    tokens, positions = np.zeros((2, limits.rows), np.int32)
    sampling = Sampling(np.zeros(limits.rows, np.float32), np.zeros(limits.rows, np.int32))
    paging = Paging(
        table=np.zeros((limits.sequences, limits.pages), np.int32),
        lengths=np.zeros(limits.sequences, np.int32),
        starts=np.zeros(limits.sequences + 1, np.int32),
        row_pages=np.full(limits.rows, limits.pages, np.int32),  # no page: padding is dropped
    )
    for b, x in enumerate(running):
        start = paging.starts[b]
        chunk = x.tokens[x.cached :][: limits.rows - start]
        rows = slice(start, start + len(chunk))
        tokens[rows], positions[rows] = chunk, x.cached + np.arange(len(chunk))
        sampling.temperatures[rows], sampling.seeds[rows] = x.request.temperature, x.request.seed
        paging.table[b, : len(x.pages)] = x.pages
        paging.row_pages[rows] = paging.table[b, positions[rows] // limits.page_size]
        paging.lengths[b], paging.starts[b + 1 :] = x.cached + len(chunk), rows.stop
    return Batch(tokens[None], positions[None], paging=paging), sampling


def common_pages(prompt: Sequence[int], other: Running, page_size: int) -> list[int]:
    """Those of the other's pages that begin this prompt too. Its last token must run itself."""
    pairs = zip(prompt[:-1], other.request.prompt, strict=False)
    tokens = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return other.pages[: tokens // page_size]


def admit(
    index: int, request: Request, running: Sequence[Running], limits: Limits
) -> Running | None:
    """Gives a request all its pages, so that it never has to be evicted. None makes it wait."""
    size = limits.page_size
    offers = [(common_pages(request.prompt, x, size), x.cached) for x in running]
    shared, cached = max(offers, key=lambda x: (len(x[0]), x[1]), default=([], 0))
    # A page that is handed back is not cleared: nothing past a sequence's length has any effect.
    free = sorted(set(range(limits.pages)).difference(*(x.pages for x in running)))
    own = pages_needed(request, limits) - len(shared)
    if own > len(free) or cached < len(shared) * size:
        return None
    return Running(index, request, list(request.prompt), shared + free[:own], len(shared) * size)


def pages_needed(request: Request, limits: Limits) -> int:
    return -(-(len(request.prompt) + request.most) // limits.page_size)


def serve(
    shape: transformer.Shape,
    weights: transformer.Weights,
    requests: Sequence[Request],
    limits: Limits,
    stop_tokens: tuple[int, ...] = (),
    config: jax_sdpa.Config | None = None,
) -> Iterator[tuple[int, list[int]]]:
    """Gives each request's index and answer, as it finishes."""
    for index, request in enumerate(requests):
        if len(request.prompt) < 1 or request.most < 1:
            raise ValueError(f"request {index} must have a prompt, and ask for at least one token")
        if (need := pages_needed(request, limits)) > limits.pages:
            raise ValueError(f"request {index} needs {need} pages, and there are {limits.pages}")
    size = (limits.pages, limits.page_size, shape.kv_heads, shape.head_dim)
    pools = [tuple(jnp.zeros(size, shape.dtype) for _ in "kv") for _ in range(shape.layers)]
    waiting = collections.deque(sorted(range(len(requests)), key=lambda i: requests[i].arrival))
    running: list[Running] = []
    now = 0
    while waiting or running:
        while waiting and len(running) < limits.sequences:
            request = requests[waiting[0]]
            if request.arrival > now or not (x := admit(waiting[0], request, running, limits)):
                break
            waiting.popleft()
            running.append(x)
        now += 1
        if not running:
            continue
        batch, sampling = pack(running, limits)
        following, pools = step(shape, config, weights, batch, sampling, pools)
        following = following.tolist()
        for b, x in enumerate(running.copy()):
            x.cached = int(batch.paging.lengths[b])
            if x.cached < len(x.tokens):
                continue  # more of its prompt is to come
            x.tokens.append(following[batch.paging.starts[b + 1] - 1])
            answer = x.tokens[len(x.request.prompt) :]
            if answer[-1] in stop_tokens or len(answer) == x.request.most:
                running.remove(x)
                yield x.index, [token for token in answer if token not in stop_tokens]


def main(arguments: Sequence[str]) -> None:
    from examples import pretrained  # only the command needs its packages

    parser = argparse.ArgumentParser("python -m examples.serve", description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="one arrives every third step")
    parser.add_argument("--model", default=pretrained.DEFAULT_MODEL, help="a name or folder")
    parser.add_argument("--tokens", type=int, default=60, help="the most to generate")
    parser.add_argument("--samples", type=int, default=1, help="how many answers to each prompt")
    parser.add_argument("--temperature", type=float, help="0 for one sample, and 0.8 for several")
    parser.add_argument(
        "--batch-invariant",
        action="store_true",
        help="give a request's attention the same bits in any company (needs a GPU)",
    )
    options = parser.parse_args(arguments)
    if not all(options.prompts) or min(options.tokens, options.samples) < 1:
        parser.error("no prompt may be empty, and --tokens and --samples must be at least 1")
    temperature = options.temperature
    if temperature is None:
        temperature = 0.8 * (options.samples > 1)
    if not 0 <= temperature < float("inf"):
        parser.error("--temperature must be finite and at least 0")
    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    config = jax_sdpa.Config(batch_invariant=options.batch_invariant)
    try:
        model = pretrained.load(pretrained.find(options.model), dtype)
        prompts = (
            Request(pretrained.encode(model, prompt), options.tokens, 3 * index, temperature)
            for index, prompt in enumerate(options.prompts)
        )
        requests = [sample for x in prompts for sample in rollout(x, options.samples)]
        answers = serve(model.shape, model.weights, requests, Limits(), model.stop_tokens, config)
        for index, tokens in answers:
            prompt = options.prompts[index // options.samples]
            print(f"> {prompt}\n{model.tokenizer.decode(tokens)}\n", flush=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main(sys.argv[1:])
