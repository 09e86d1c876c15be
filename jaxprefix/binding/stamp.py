"""What saved work records about the model it came from, and the check against a live model."""

import dataclasses
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, PyTree, UInt32

from jaxprefix.binding.fingerprint import fingerprints
from jaxprefix.binding.model import Model, leaf_names
from jaxprefix.compiling import compiled, is_traced
from jaxprefix.errors import BindingError

__all__ = ["Identity", "Stamp", "refusal"]

_LEAVES_NAMED = 3


class Leaf(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class Identity:
    """All that is known of a model at trace time."""

    role: str
    module: Any
    leaves: tuple[Leaf, ...]

    @classmethod
    def of(cls, model: Model) -> Self:
        names = leaf_names(model.params) + leaf_names(model.frozen)
        named = zip(names, jax.tree.leaves((model.params, model.frozen)), strict=True)
        return cls(model.role, model.module, tuple(Leaf(name, x.shape, x.dtype.name) for name, x in named))

    def difference(self, live: Self) -> str:
        if self.role != live.role:
            return f"it was made for the role {self.role!r}, and this model's role is {live.role!r}"
        if self.module != live.module:
            return "it was made for another architecture, depth or precision"
        was = sorted(set(self.leaves) - set(live.leaves))
        now = sorted(set(live.leaves) - set(self.leaves))
        return f"it was made for the parameters {was[:_LEAVES_NAMED]}, and this model has {now[:_LEAVES_NAMED]}"


class Stamp(struct.PyTreeNode):
    """The state of a model at one moment. All but `identity` is array data, so a new step never recompiles.

    Attributes:
        valid: False once a check has failed under `jax.jit`, where it could not raise. It never turns true again.
    """

    identity: Identity = struct.field(pytree_node=False)
    lineage: UInt32[Array, "2"]
    versions: UInt32[Array, " leaves"]
    fingerprints: UInt32[Array, "leaves 2"]
    valid: Bool[Array, ""]

    @staticmethod
    @compiled()
    def of(model: Model) -> "Stamp":
        """Record `model`, hashing its live parameters. The arrays are new, so donating the model leaves them intact."""
        versions = jnp.pad(jnp.stack(jax.tree.leaves(model.versions)), (0, len(jax.tree.leaves(model.frozen))))
        hashes = fingerprints((model.params, model.frozen))
        return Stamp(Identity.of(model), jnp.copy(model.lineage), versions, hashes, jnp.array(True))

    def check(self, live: "Stamp", work: str) -> Self:
        """Check that the `work` which carries this stamp may meet `live`.

        Returns:
            This stamp; under `jax.jit`, with `valid` false if the values differ.

        Raises:
            BindingError: If the identities differ or, outside `jax.jit`, the values.
        """
        try:
            chex.assert_equal(self.identity, live.identity)
            # chex's assertions can be switched off; this one cannot.
            same_identity = self.identity == live.identity
        except AssertionError:
            same_identity = False
        if not same_identity:
            raise refusal(work, self.identity.difference(live.identity))
        valid = _agree(self, live)
        if not is_traced(valid) and not valid:
            raise refusal(work, _difference(*jax.device_get((self, live))))
        return self.replace(valid=valid)

    def poison(self, tree: PyTree[Array]) -> PyTree[Array]:
        """Turn `tree` to NaN if a check has failed under `jax.jit`."""
        if not is_traced(self.valid):
            return tree
        return jax.tree.map(lambda x: jnp.where(self.valid, x, jnp.nan), tree)


@compiled()
def _agree(a: Stamp, b: Stamp) -> Bool[Array, ""]:
    return a.valid & jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))).all()


def _difference(was: Stamp, now: Stamp) -> str:
    names = [leaf.name for leaf in was.identity.leaves]
    if not (was.valid and now.valid):
        return (
            "it met another model or bad input inside jax.jit, where no error could be raised, "
            "or jax.tree.map mixed it with another state's gradient or overwrote its binding"
        )
    if (was.lineage != now.lineage).any():
        return "this model comes from another load or initialisation"
    moved = np.flatnonzero(was.versions != now.versions)
    if moved.size:
        changes = [f"{names[i]} from version {was.versions[i]} to {now.versions[i]}" for i in moved]
        return f"an update or a restore has moved {_first(changes)}"
    edited = np.flatnonzero((was.fingerprints != now.fingerprints).any(axis=1))
    changes = [f"{names[i]} (version {now.versions[i]})" for i in edited]
    return f"a fork or an edit has changed the values of {_first(changes)}"


def _first(items: list[str]) -> str:
    rest = len(items) - _LEAVES_NAMED
    return ", ".join(items[:_LEAVES_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def refusal(work: str, cause: str) -> BindingError:
    return BindingError(
        f"This {work} is bound to another model state: {cause}. "
        f"Pass the model that the {work} was made with, or make it again from the current one."
    )
