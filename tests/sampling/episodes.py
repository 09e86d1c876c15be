"""Random uses of a prefix cache, checked against dense rows that are kept in plain lists."""

import jax
import numpy as np

import jaxprefix as jp
from jaxprefix.programs import pad_rows
from tests.tiny import VOCABULARY, dense_gradient, dense_readout, normal, relative_error

ROWS = 16  # The dense rows are padded to one shape, which is compiled once.
WIDTH = 64
TEMPERATURE = 0.7


class Episode:
    """A cache, and for each row a list of its tokens, whether each was sampled, and the prompt that it comes from."""

    def __init__(self, model, seed, **options):
        self.model = model
        self.random = np.random.default_rng(seed)
        opening = self._tokens(3, 8)
        prompts = [opening[: self.random.integers(1, 8)] + self._tokens(0, 4) for _ in range(3)]
        self.cache = jp.prefix_cache(model, prompts, temperature=TEMPERATURE, **options)
        self.rows = [(prompt, [False] * len(prompt), number) for number, prompt in enumerate(prompts)]
        self.dropped = []

    def play(self, turns=3):
        for _ in range(turns):
            self.select()
            self.generate()
            self.append()
        self.cache = self.cache.with_dropped()
        self.rows += self.dropped
        return self

    def select(self):
        chosen = self.random.integers(0, len(self.rows), self.random.integers(2, 6)).tolist()
        self.cache = self.cache.select(chosen)
        self.dropped += [row for number, row in enumerate(self.rows) if number not in chosen and any(row[1])]
        self.rows = [self.rows[number] for number in chosen]

    def generate(self):
        key = jax.random.key(self.random.integers(2**31))
        limits = [9, *self.random.integers(0, 9, len(self.rows) - 1)]
        self.cache, turn = self.cache.generate(key, self.model, max_new_tokens=limits, stop_tokens=[2, 3])
        self._extend([row[:length].tolist() for row, length in zip(turn.tokens, turn.lengths, strict=True)], True)

    def append(self):
        tokens = [self._tokens(0, 4) for _ in self.rows]
        self.cache = self.cache.append(self.model, tokens)
        self._extend(tokens, False)

    def check(self, plain_model=None, latent=None, **options):
        """Compare rows, readouts and gradient. `plain_model` is the model as the dense pass is to take it."""
        model = plain_model or self.model
        count, width = self.cache.tokens.shape
        padding = [self.rows[0]] * (ROWS - count)
        tokens, _ = pad_rows([row[0] for row in self.rows + padding], WIDTH)
        sampled = pad_rows([row[1] for row in self.rows + padding], WIDTH)[0] > 0
        sampled[count:] = False
        np.testing.assert_array_equal(self.cache.tokens, tokens[:count, :width])
        np.testing.assert_array_equal(self.cache.sampled, sampled[:count, :width])
        assert self.cache.lengths.tolist() == [len(row[0]) for row in self.rows]
        if latent is not None:
            options["latent"] = latent[np.array([row[2] for row in self.rows + padding])]

        replay = self.cache.replay(self.model)
        with jax.set_mesh(None):
            logprobs, entropy = jax.device_get(dense_readout(model, tokens, sampled, TEMPERATURE, **options))
        assert relative_error(np.asarray(replay.logprobs), logprobs[..., :count, :width]) < 1e-4
        assert relative_error(np.asarray(replay.entropy), entropy[..., :count, :width]) < 1e-4

        d_logprobs, d_entropy = normal(self.random, (2, *logprobs.shape)) * (self.random.random((ROWS, 1)) < 0.8)
        grads = replay.backward(self.model, d_logprobs[..., :count, :width], entropy=d_entropy[..., :count, :width])
        grads = jax.device_get(grads.params)
        with jax.set_mesh(None):
            wanted = dense_gradient(model, tokens, sampled, d_logprobs, d_entropy, TEMPERATURE, **options)
            assert relative_error(grads, wanted) < 1e-4

    def _tokens(self, least, most):
        return self.random.integers(0, VOCABULARY, self.random.integers(least, most + 1)).tolist()

    def _extend(self, tokens, sampled):
        pairs = zip(self.rows, tokens, strict=True)
        self.rows = [(old + new, flags + [sampled] * len(new), origin) for (old, flags, origin), new in pairs]
