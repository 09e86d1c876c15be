"""Tiny models, and the dense computations that the fast paths are compared with."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxprefix import Model
from jaxprefix.models import build_module, resized

VOCABULARY = 23
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
}


def tiny_model(seed=0, **config):
    """A model in which every parameter, norms and biases too, is far from its neutral value."""
    return _drawn(build_module(CONFIG | config), seed)


def tiny_looped(family, depth=3, **config):
    sizes = CONFIG | ({"head_dim": 4, "num_key_value_heads": 4} if family == "huginn" else {})
    return _drawn(build_module(resized({"model_type": family}, depth, **sizes) | {"model_type": family} | config), 0)


def _drawn(module, seed):
    random = np.random.default_rng(seed)

    def draw(path, leaf):
        return (0.25 * random.normal(size=leaf.shape) + (path[-1].key == "scale")).astype(np.float32)

    return Model.create(module, jax.tree.map_with_path(draw, jax.eval_shape(module.init_params, jax.random.key(0))))


STATIC = ("temperature", "depth", "backprop_depth", "all_depths", "readout", "top_k", "top_p", "min_p")


def passes_filters(log_p, top_k, top_p, min_p):
    """Which words pass, by comparing every word with every other. Each filter acts on what the one before it left."""
    is_likelier = log_p[..., None, :] > log_p[..., :, None]
    kept = is_likelier.sum(axis=-1) < (top_k or log_p.shape[-1])
    p = jax.nn.softmax(log_p, where=kept)
    if top_p < 1:
        kept &= jnp.where(is_likelier, p[..., None, :], 0).sum(axis=-1) < top_p
    return kept & (p >= min_p * p.max(axis=-1, keepdims=True))


@jax.jit(static_argnames=STATIC)
def dense_readout(model, tokens, scored, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, **options):
    """Log-probabilities and entropies of whole rows, from all their logits."""
    log_p = jax.nn.log_softmax(model.logits(tokens, **options)[..., :-1, :] / temperature)
    targets = jnp.broadcast_to(tokens[:, 1:, None], (*log_p.shape[:-1], 1))
    filtered = log_p
    if (top_k, top_p, min_p) != (0, 1, 0):
        is_target = targets == jnp.arange(log_p.shape[-1])[None, None]
        filtered = jax.nn.log_softmax(log_p, where=passes_filters(log_p, top_k, top_p, min_p) | is_target)
    readouts = jnp.take_along_axis(filtered, targets, axis=-1)[..., 0], -(jnp.exp(log_p) * log_p).sum(axis=-1)
    shifted = (jnp.concatenate([0 * x[..., :1], x], axis=-1) for x in readouts)
    return tuple(jnp.where(jnp.broadcast_to(scored, x.shape), x, 0) for x in shifted)


@jax.jit(static_argnames=STATIC)
def dense_gradient(model, tokens, scored, cotangent, entropy=0.0, temperature=1.0, **options):
    def objective(params):
        logprobs, entropies = dense_readout(model.replace(params=params), tokens, scored, temperature, **options)
        return (logprobs * cotangent + entropies * entropy).sum()

    return jax.grad(objective)(model.params)


@jax.jit
def relative_error(got, wanted):
    return optax.tree.norm(optax.tree.sub(got, wanted)) / optax.tree.norm(wanted)


def random_tree(random, rows=8, width=24, branching=3):
    """Rows that copy a prefix of an earlier row, with completions that may be empty, one token long or repeated."""
    tokens = random.integers(0, VOCABULARY, (rows, width))
    for row in range(1, rows):
        shared = random.integers(0, width + 1)
        tokens[row, :shared] = tokens[random.integers(row), :shared]
        tokens[row, shared : shared + 2] %= branching
    starts = random.integers(1, width, rows)
    ends = starts + np.append(random.choice([0, 1, 2, 5, width], rows - 1), 3)
    return tokens, (np.arange(width) >= starts[:, None]) & (np.arange(width) < ends[:, None])


def distinct_prefixes(tokens, scored):
    """How many tokens must be run: every prefix that a scored token follows, or that leads to one."""
    return len({tuple(tokens[row, : n + 1]) for row, end in np.argwhere(scored) for n in range(end)})


def normal(random, shape):
    return random.normal(size=shape).astype(np.float32)
