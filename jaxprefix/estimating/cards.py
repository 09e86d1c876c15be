"""The GPUs that a run can be estimated for, as XLA's compiler needs them described."""

import dataclasses
import importlib.util
import os

import jax
from jax.experimental import topologies

from jaxprefix.errors import InputError, JaxprefixError
from jaxprefix.kernels.platform import Platform

__all__ = ["CARDS", "Card", "card_named"]

_KIB = 2**10
_MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Card:
    """A card's figures, from NVIDIA's data sheets and its table of compute capabilities. Sizes are in bytes.

    Attributes:
        cores: Its streaming multiprocessors. The threads, arithmetic units and shared memory are those of each.
    """

    name: str
    capability: tuple[int, int]
    memory: int
    bandwidth: float
    l2_cache: int
    clock_ghz: float
    cores: int
    threads: int
    arithmetic_units: int
    shared_memory: int

    @property
    def platform(self) -> Platform:
        """JAX takes three quarters of a card's memory, unless its environment variable says otherwise."""
        share = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or 0.75
        return Platform("gpu", int(float(share) * self.memory), self.capability[0])

    def devices(self, count: int) -> list[jax.Device]:
        """Devices that programs can be compiled for, and not run on."""
        if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
            raise JaxprefixError(
                "An estimate needs XLA's compiler for GPUs, though no GPU. It runs on Linux only. Install jaxprefix "
                "with its cuda extra: pip install '.[cuda]' in a checkout, or else pip install 'jaxprefix[cuda] @ URL'."
            )
        return topologies.get_topology_desc(
            platform="cuda", target_config=self._text(), topology=f"1x1x{count}"
        ).devices

    def _text(self) -> str:
        """XLA's `GpuTargetConfigProto`."""
        major, minor = self.capability
        features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
        reserved_shared_memory = _KIB if major >= 8 else 0
        return f"""
            gpu_device_info {{
                cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
                device_memory_size: {self.memory}
                memory_bandwidth: {int(self.bandwidth)}
                l2_cache_size: {self.l2_cache}
                clock_rate_ghz: {self.clock_ghz}
                core_count: {self.cores}
                fpus_per_core: {self.arithmetic_units}
                threads_per_core_limit: {self.threads}
                threads_per_block_limit: 1024
                threads_per_warp: 32
                shared_memory_per_core: {self.shared_memory}
                shared_memory_per_block: {48 * _KIB}
                shared_memory_per_block_optin: {self.shared_memory - reserved_shared_memory}
                registers_per_core_limit: 65536
                registers_per_block_limit: 65536
                block_dim_limit_x: {2**31 - 1}
                block_dim_limit_y: 65535
                block_dim_limit_z: 65535
            }}
            platform_name: "CUDA"
            dnn_version_info {{ major: 9 minor: 19 }}
            runtime_version {{ major: 12 minor: 9 }}
            device_description_str: "{self.name}"
        """


_A100 = Card("NVIDIA A100 80GB", (8, 0), 85_000_000_000, 2039e9, 40 * _MIB, 1.41, 108, 2048, 64, 164 * _KIB)
CARDS = {
    "h100": Card("NVIDIA H100 80GB", (9, 0), 85_500_000_000, 3352e9, 50 * _MIB, 1.98, 132, 2048, 128, 228 * _KIB),
    "a100": _A100,
    "a100-40gb": dataclasses.replace(_A100, name="NVIDIA A100 40GB", memory=42_300_000_000, bandwidth=1555e9),
    "l4": Card("NVIDIA L4", (8, 9), 23_600_000_000, 300e9, 48 * _MIB, 2.04, 58, 1536, 128, 100 * _KIB),
    "t4": Card("Tesla T4", (7, 5), 15_800_000_000, 320e9, 4 * _MIB, 1.59, 40, 1024, 64, 64 * _KIB),
}


def card_named(name: str) -> Card:
    if name.lower() not in CARDS:
        raise InputError(f"There is no description of the card {name!r}; these are known: {', '.join(CARDS)}.")
    return CARDS[name.lower()]
