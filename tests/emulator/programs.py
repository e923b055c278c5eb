"""One-launch programs of the small kernels that test the emulator."""

from pathlib import Path

from jax_sdpa.cuda.runtime.program import Buffer, Kernel, Launch, Program

KERNELS = Path(__file__).resolve().parent / "kernels"

_AXES = {1: "c", 2: "rc", 4: "0rhc"}


def program(
    name,
    inputs,
    outputs,
    *,
    threads,
    constants=None,
    maps=(),
    scalars=b"",
    shared_bytes=96 * 1024,
    blocks=1,
):
    """Outputs are (shape, dtype). The kernel's tensors are the inputs with no map, then those.

    An output that is also an input is updated in place.
    """
    buffers = {
        key: Buffer(array.shape, array.dtype, _AXES[array.ndim], is_input=True)
        for key, array in inputs.items()
    } | {
        key: Buffer(shape, dtype, _AXES[len(shape)], is_input=key in inputs, is_output=True)
        for key, (shape, dtype) in outputs.items()
    }
    mapped = {tensor_map.buffer for tensor_map in maps}
    kernel = Kernel(name, str(KERNELS / f"{name}.cu"), tuple((constants or {}).items()))
    tensors = tuple(key for key in buffers if key not in mapped)
    # rules.cu counts on the registers of two blocks to a multiprocessor.
    per_multiprocessor = max(blocks, 2)
    return Program(
        buffers,
        (
            Launch(
                kernel, threads, shared_bytes, per_multiprocessor, maps, tensors, scalars, blocks
            ),
        ),
    )
