"""The balancing loss of dense rows, in which no token is shared."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxprefix.models import Conditioning, DenseLayout, Depths
from jaxprefix.models.routing import UNKNOWN, Routed


@dataclasses.dataclass(frozen=True)
class _ReportingLayout(DenseLayout):
    routes: jax.Array | None = None


def tokens_run(scored):
    """Mark the positions before each row's last scored one."""
    scored_from_here = np.cumsum(scored[:, ::-1], axis=1)[:, ::-1]
    return scored_from_here - scored > 0


def dense_balancing(model, tokens, scored):
    """The loss and its gradient."""
    loss, grads = _loss_and_gradient(model, tokens, tokens_run(scored).astype(np.float32))
    return float(loss), grads


@jax.jit
def _loss_and_gradient(model, tokens, is_run):
    arch = model.module.arch
    router = arch.router
    unknown = jnp.full((arch.num_hidden_layers, router.per_token, *tokens.shape), UNKNOWN)
    layout = _ReportingLayout(tokens.shape, unknown)
    conditioning = Conditioning.of(arch, None, tokens.shape)

    def mean_over_layers_and_tokens(values):
        return jnp.einsum("lbse,bs->e", values, is_run) / (len(values) * is_run.sum())

    def loss(params):
        _, kept = model.module.states(params, tokens, layout, Depths.choose(arch), conditioning)
        probabilities = jnp.concatenate([each.probabilities for each in kept.values() if isinstance(each, Routed)])
        _, routes = jax.lax.top_k(probabilities, router.per_token)
        chosen = jax.nn.one_hot(routes, router.experts).sum(axis=-2)
        return router.experts * mean_over_layers_and_tokens(chosen) @ mean_over_layers_and_tokens(probabilities)

    return jax.value_and_grad(loss)(model.params)
