"""What the automaton losses compile to for an H100. Nothing is run. It needs the cuda extra, but no GPU."""

import os
from collections.abc import Iterator

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
import optax
from automata_speed import joiner_loss, plain_rnnt
from timing import print_table

from jaxprefix import automata
from jaxprefix.estimating.cards import CARDS
from jaxprefix.estimating.hlo import Hlo

HEADER = ["Work, B8 T400 U80 V1024", "Scratch memory, MB", "Memory traffic, MB", "Kernels", "Waits for the host"]
# Without a card, XLA finds no Triton tiling for the joiner's matrix product.
OPTIONS = {"xla_gpu_enable_triton_gemm": False}


def row(name: str, loss, *arguments) -> list[str]:
    step = jax.jit(jax.value_and_grad(lambda *arguments: loss(*arguments).sum()))
    compiled = step.lower(*arguments).compile(OPTIONS)
    hlo = Hlo(compiled.as_text())
    scratch = compiled.memory_analysis().temp_size_in_bytes
    counts = [scratch / 1e6, hlo.bytes_moved() / 1e6, hlo.kernels(), hlo.host_synchronisations()]
    return [name, *(f"{count:,.0f}" for count in counts)]


def rows() -> Iterator[list[str]]:
    sharding = jax.sharding.SingleDeviceSharding(CARDS["h100"].devices(1)[0])

    def array(*shape: int, dtype: type = np.float32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    labels = array(8, 80, dtype=np.int32)
    transcripts = array(8, 400), labels, array(8, 80)
    yield row("`ctc_loss`", automata.ctc_loss, array(8, 400, 1024), *transcripts)
    yield row("optax's CTC", optax.ctc_loss, array(8, 400, 1024), *transcripts)
    yield row("`rnnt_loss`", automata.rnnt_loss, array(8, 400, 81, 1024), *transcripts)
    yield row("The transducer by autodiff", plain_rnnt, array(8, 400, 81, 1024), labels)
    yield row("`rnnt_joiner_loss`", joiner_loss, (array(64, 1024), array(8, 400, 64), array(8, 81, 64)), labels)


if __name__ == "__main__":
    print_table(HEADER, rows())
