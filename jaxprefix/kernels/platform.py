"""The kind of device that code is compiled for, as one value that every kernel is given."""

import dataclasses
from typing import Self

import jax

__all__ = ["Platform"]


@dataclasses.dataclass(frozen=True)
class Platform:
    """What the kernels need to know of a device. A model carries one, and nothing else asks JAX for its backend.

    Attributes:
        name: "cpu", "gpu" or "tpu".
        has_cudnn: Whether cuDNN's fused attention runs, which needs an NVIDIA GPU of compute capability 8 or more.
    """

    name: str
    has_cudnn: bool = False

    @classmethod
    def current(cls) -> Self:
        """The platform of JAX's default device."""
        device = jax.local_devices()[0]
        major = getattr(device, "compute_capability", "").partition(".")[0]
        return cls(device.platform, has_cudnn=major.isdecimal() and int(major) >= 8)

    @property
    def is_cpu(self) -> bool:
        """On a CPU, a loop of unknown length costs nothing. An accelerator waits for the host at each of its passes."""
        return self.name == "cpu"
