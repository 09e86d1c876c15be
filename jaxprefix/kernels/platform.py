"""The kind of device that code is compiled for, as one value that every kernel is given."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Self

import jax
import psutil

__all__ = ["Platform"]

_ASSUMED = contextvars.ContextVar["Platform | None"]("assumed platform", default=None)


@dataclasses.dataclass(frozen=True)
class Platform:
    """What the kernels need to know about a device. A model carries one, and nothing else asks JAX for its backend.

    Attributes:
        name: "cpu", "gpu" or "tpu".
        memory: The bytes that JAX may use on one device.
        capability: An NVIDIA GPU's major compute capability: 7 for a T4, 8 for an A100 or an L4, and 9 for an H100.
    """

    name: str
    memory: int
    capability: int = 0

    @classmethod
    def current(cls) -> "Platform":
        """Get the platform of JAX's default device, unless another is `assumed`."""
        return _ASSUMED.get() or cls.of(jax.local_devices()[0])

    @classmethod
    def of(cls, device: jax.Device) -> Self:
        """Describe a device. One that reports no memory limit, such as a CPU, may use all of the host's memory."""
        statistics = device.memory_stats() or {}
        memory = statistics.get("bytes_limit") or psutil.virtual_memory().total
        major = getattr(device, "compute_capability", "").partition(".")[0]
        capability = int(major) if major.isdecimal() else 0
        return cls(device.platform, memory, capability)

    @contextlib.contextmanager
    def assumed(self) -> Iterator[None]:
        """Within the `with` block, build models for this platform, whatever device is present."""
        token = _ASSUMED.set(self)
        try:
            yield
        finally:
            _ASSUMED.reset(token)

    @property
    def is_cpu(self) -> bool:
        """Whether loops of unknown length are cheap. An accelerator waits for the host at each of their iterations."""
        return self.name == "cpu"

    @property
    def has_bf16(self) -> bool:
        """Whether this is an accelerator that multiplies in bfloat16."""
        return self.name == "tpu" or self.capability >= 8
