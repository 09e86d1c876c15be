"""A mixture of experts, as a layer's feed-forward part."""

import dataclasses
import functools
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxprefix.kernels.grouped import Tiles, collect, grouped_product, of_experts, spread
from jaxprefix.models.architecture import Architecture
from jaxprefix.models.layout import PROJECTED
from jaxprefix.models.leaves import known_as
from jaxprefix.models.routing import PROBABILITIES, ROUTES, UNKNOWN
from jaxprefix.sharding import split_features, sum_over_expert_shards

__all__ = ["ClampedExperts", "Experts"]


@dataclasses.dataclass(frozen=True)
class Experts:
    """Sends each token to the experts that its router ranks highest, and sums their gated MLPs. This is Qwen3's.

    The router computes in float32, also in a bfloat16 model.

    Attributes:
        width: The number of an expert's hidden units.
        renormalised: Whether the chosen experts' probabilities are scaled to sum to one.
    """

    width: int
    renormalised: bool

    has_biases: ClassVar[bool] = False
    module_name: ClassVar[str] = "experts"

    def __call__(
        self, arch: Architecture, module: nn.Module, x: Float[Array, "*tokens D"]
    ) -> Float[Array, "*tokens D"]:
        logits = _Router(arch, self.has_biases, name="router")(x)
        probabilities = jax.nn.softmax(logits)
        routes = _routes(arch, module, logits)
        if self.renormalised:
            weights = jax.nn.softmax(jnp.take_along_axis(logits, routes, axis=-1))
        else:
            weights = jnp.take_along_axis(probabilities, routes, axis=-1)

        params = _Matrices(arch, self.width, self.has_biases, name=self.module_name)()
        rows = [each.reshape(-1, each.shape[-1]) for each in (x, routes, weights)]
        y = sum_over_expert_shards(functools.partial(self._mixture, arch), params, *rows).reshape(x.shape)

        # The sum is this branch's output, so a prefix cache stores it under the name that a plain MLP's has.
        if module.has_variable("products", "down_proj"):
            y = known_as(y, module.get_variable("products", "down_proj")["known"])
        if module.is_mutable_collection("products") and not module.is_initializing():
            for name, output in {"down_proj": y, ROUTES: routes, PROBABILITIES: probabilities}.items():
                module.put_variable("products", name, {"output": output})
        return y

    def hidden(self, gate_and_up: Float[Array, "*rows 2*width"]) -> Float[Array, "*rows width"]:
        """Compute an expert's hidden units."""
        gate, up = split_features(gate_and_up, 2)
        return nn.silu(gate) * up

    def _mixture(
        self,
        arch: Architecture,
        first: Int[Array, ""] | int,
        params: dict[str, Array],
        x: Float[Array, "T D"],
        routes: Int[Array, "T k"],
        weights: Float[Array, "T k"],
    ) -> Float[Array, "T D"]:
        """Sum the weighted outputs of the experts in `params`, which are numbered from `first`."""
        assert arch.router
        count = len(params["down_proj"])
        tiles = Tiles.of(routes - first, count, arch.platform, shards=arch.router.experts // count)
        row_weights = spread(weights.reshape(-1, 1), tiles._replace(rows=tiles.rows.reshape(-1, 1)))

        gate_and_up = grouped_product(spread(x, tiles), params["gate_up_proj"], tiles, arch.arithmetic)
        if self.has_biases:
            gate_and_up += of_experts(params["gate_up_proj_bias"], tiles)[:, None]
        # Weighted before the last product, and not after it, the backward pass has no need of that product's output.
        hidden = self.hidden(checkpoint_name(gate_and_up, PROJECTED)) * row_weights
        outputs = grouped_product(hidden, params["down_proj"], tiles, arch.arithmetic)
        if self.has_biases:
            outputs += of_experts(params["down_proj_bias"], tiles)[:, None] * row_weights
        return collect(outputs, tiles)


@dataclasses.dataclass(frozen=True)
class ClampedExperts(Experts):
    """The experts of gpt-oss, which have biases, and whose gates and values take turns and are clamped.

    Attributes:
        limit: The bound on gates and values.
        alpha: The factor on a gate inside its sigmoid.
    """

    limit: float
    alpha: float

    has_biases: ClassVar[bool] = True
    module_name: ClassVar[str] = "clamped_experts"

    def hidden(self, gate_and_up: Float[Array, "*rows 2*width"]) -> Float[Array, "*rows width"]:
        gate, up = jnp.unstack(gate_and_up.reshape(*gate_and_up.shape[:-1], -1, 2), axis=-1)
        gate = jnp.minimum(gate, self.limit)
        up = jnp.clip(up, -self.limit, self.limit)
        return (up + 1) * gate * nn.sigmoid(self.alpha * gate)


def _routes(arch: Architecture, module: nn.Module, logits: Float[Array, "*tokens E"]) -> Int[Array, "*tokens k"]:
    """Take the routes that an earlier pass chose, and choose the others. The backward pass does not choose again."""
    assert arch.router
    _, routes = jax.lax.top_k(jax.lax.stop_gradient(logits), arch.router.per_token)
    if module.has_variable("products", ROUTES):
        known: Array = module.get_variable("products", ROUTES)["known"].astype(routes.dtype)
        routes = jnp.where(known == UNKNOWN, routes, known)
    return checkpoint_name(routes, ROUTES)


class _Router(nn.Module):
    """Computes a logit for each expert."""

    arch: Architecture
    bias: bool

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens D"]) -> Float[Array, "*tokens E"]:
        assert self.arch.router
        shape = self.arch.router.experts, x.shape[-1]
        matrix = self.param("router_matrix", nn.initializers.normal(self.arch.initializer_range), shape)
        # By default a GPU would round the operands to TF32.
        logits = jnp.matmul(x, matrix.T, precision="highest")
        if self.bias:
            logits += jnp.broadcast_to(self.param("bias", nn.initializers.zeros, shape[:1]), logits.shape)
        return logits


class _Matrices(nn.Module):
    """Holds the parameters of all experts, on a leading axis. Each matrix is `[in, out]`."""

    arch: Architecture
    width: int
    bias: bool

    @nn.compact
    def __call__(self) -> dict[str, Array]:
        arch = self.arch
        assert arch.router
        shapes = {"gate_up_proj": (arch.hidden_size, 2 * self.width), "down_proj": (self.width, arch.hidden_size)}
        draw = nn.initializers.normal(arch.initializer_range)
        params = {}
        for name, (inputs, outputs) in shapes.items():
            params[name] = self.param(name, draw, (arch.router.experts, inputs, outputs))
            if self.bias:
                params[f"{name}_bias"] = self.param(
                    f"{name}_bias", nn.initializers.zeros, (arch.router.experts, outputs)
                )
        return params
