"""Estimate each device's memory in a training step of large models, from the compiler's analysis. Nothing is run."""

import math
from collections.abc import Iterator

import jax
import numpy as np
import optax
from gradients import group
from shapes import LLAMA_3_8B, OURO_1_4B
from timing import print_table

import jaxprefix as jp
from jaxprefix.models import build_module, draw_params
from jaxprefix.sharding import as_weights, lane_count
from jaxprefix.tasks import MeshConfig
from jaxprefix.training.devices import on_mesh

MESHES = ({"fsdp": 8}, {"fsdp": 4, "tensor": 2}, {"fsdp": 64}, {"fsdp": 16, "tensor": 4})
OPTIMIZER = optax.adamw(1e-6)


def estimate(config: dict) -> list[float]:
    """In GB: the whole model and optimizer, a device's part of them, and its temporaries, the gradient included."""
    module = build_module(config)
    # Each data shard gets a prompt of 1,024 tokens with 8 completions of 128.
    tokens, cotangent = (np.tile(x, (lane_count(), 1)) for x in group(config["vocab_size"], 1024, 8, 128))
    tokens[:, 0] = np.arange(len(tokens)) // 8

    @jax.jit
    def start() -> tuple:
        model = jp.Model.create(module, draw_params(module, jax.random.key(0)))
        return model, as_weights(OPTIMIZER.init(model.params))

    def step(model: jp.Model, opt_state: optax.OptState) -> tuple:
        grads = jp.score(model, tokens, cotangent != 0, token_budget=2048).backward(model, cotangent)
        return jp.apply_gradients(model, grads, OPTIMIZER, opt_state)

    shardings = start.lower().compile().output_shardings
    state = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), start.eval_shape(), shardings)
    memory = jax.jit(step, donate_argnums=(0, 1)).lower(*state).compile().memory_analysis()
    whole = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    temporaries = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return [size / 1e9 for size in (whole, memory.argument_size_in_bytes, temporaries)]


def rows() -> Iterator[list[object]]:
    for name, config in (("Ouro-1.4B", OURO_1_4B), ("Llama 3 8B", LLAMA_3_8B)):
        for sizes in MESHES:
            with on_mesh(MeshConfig(**sizes)):
                whole, held, temporaries = estimate(config)
            mesh = ", ".join(f"`{axis}={size}`" for axis, size in sizes.items())
            figures = (f"{x:.1f}" for x in (whole, held, temporaries, held + temporaries))
            yield [name, math.prod(sizes.values()), mesh, *figures]


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 64)
    header = ["Model", "Devices", "Mesh", "Weights and AdamW, GB", "On a device", "Temporaries", "Sum"]
    print_table(header, rows())
