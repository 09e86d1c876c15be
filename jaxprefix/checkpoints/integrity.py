"""The fingerprints of arrays and the checksums of files, by which a corrupt checkpoint is detected."""

import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxprefix.binding import fingerprints, leaf_names
from jaxprefix.compiling import is_rehearsal
from jaxprefix.errors import InputError

__all__ = ["CorruptCheckpointError", "by_name", "checksum", "describe", "digests", "file_checksum"]


class CorruptCheckpointError(InputError):
    """A checkpoint cannot be read, or differs from what was saved."""


def by_name(tree: PyTree) -> dict[str, Any]:
    """Flatten a tree into a mapping from the dotted name under which each leaf is stored to that leaf."""
    names = [name.replace("/", ".") for name in leaf_names(tree)]
    return dict(zip(names, jax.tree.leaves(tree), strict=True))


def digests(tree: PyTree) -> dict[str, str]:
    """Return each leaf's fingerprint in hexadecimal, by name.

    One program is compiled for each shape. That program serves a weight, its moments, and the same arrays when they are
    read back, so no save has to wait for a compilation.

    The result is empty during a rehearsal, in which `jaxprefix estimate` compiles a run without any values.
    """
    if is_rehearsal():
        return {}
    # Every leaf is dispatched before the first result is fetched, so that the device never waits for the host.
    on_device = {name: fingerprints(_committed(leaf)) for name, leaf in by_name(tree).items()}
    hexadecimal = {}
    for name, fingerprint in on_device.items():
        first, second = fingerprint.tolist()[0]
        hexadecimal[name] = f"{first:08x}{second:08x}"
    return hexadecimal


def _committed(x: Array | np.ndarray) -> Array | np.ndarray:
    """Commit an array to the devices that it is on, without a copy.

    JAX compiles separately for committed and uncommitted arrays, and a restored array is always committed.
    """
    return jax.device_put(x, x.sharding) if isinstance(x, jax.Array) else x


def describe(tree: PyTree) -> dict[str, dict[str, Any]]:
    """Return each leaf's shape, dtype and fingerprint, by name."""
    hashes = digests(tree)
    return {
        name: {"shape": list(leaf.shape), "dtype": leaf.dtype.name, "fingerprint": hashes[name]}
        for name, leaf in by_name(tree).items()
    }


def checksum(content: Any) -> str:
    """Return the SHA-256 of `content`, written as JSON with sorted keys."""
    text = json.dumps(content, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def file_checksum(path: Path) -> str | None:
    """Return the SHA-256 of a file, or None if there is no such file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
