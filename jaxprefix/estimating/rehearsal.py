"""Stand in for a GPU: compile each program that the host calls, and keep account of the arrays that it would hold."""

import collections
import contextlib
import dataclasses
import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jaxtyping import PyTree

from jaxprefix.compiling import Compiled, Placeholder, standing_in
from jaxprefix.estimating.cards import Card

__all__ = ["Call", "Peak", "Rehearsal"]


class Call(NamedTuple):
    """One call of a program, with its arguments by name."""

    name: str
    arguments: dict[str, Any]
    executable: jax.stages.Compiled


class Peak(NamedTuple):
    """The bytes on one device while `program` runs, by what holds them."""

    program: str
    holders: dict[str, int]

    @property
    def total(self) -> int:
        return sum(self.holders.values())


class _Result(NamedTuple):
    """One array that a program returns. `size` is its bytes on one device."""

    like: jax.ShapeDtypeStruct
    holder: str
    size: int


class _Program(NamedTuple):
    executable: jax.stages.Compiled
    structure: Any
    results: list[_Result]
    scratch: int


@dataclasses.dataclass
class Rehearsal:
    """Results are placeholders of ones, but for sampled tokens, which are random so that rows part as real ones do.

    Attributes:
        observers: Functions that are shown every `Call`.
    """

    card: Card
    mesh_shape: dict[str, int] = dataclasses.field(default_factory=dict)
    observers: list = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        axes = tuple(self.mesh_shape)
        sizes = tuple(self.mesh_shape.values())
        devices = np.reshape(self.card.devices(math.prod(sizes)), sizes)
        # A run on one device has no mesh. This one only tells the compiler the device.
        self._mesh = (
            jax.sharding.Mesh(devices, axes) if devices.size > 1 else jax.sharding.Mesh(devices.ravel(), "only")
        )
        self.peak = Peak("", {})
        self._programs: dict[Any, _Program] = {}
        self._live: dict[int, _Result] = {}
        self._random = np.random.default_rng(0)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Within the block, the package's programs are compiled for the card, and none is run."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.card.platform.assumed())
            stack.enter_context(standing_in(self._call))
            if self._mesh.size > 1:
                stack.enter_context(jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh))
            # While it traces cuDNN's attention, JAX asks the library and the GPU that are present what they are.
            stack.enter_context(mock.patch.object(cudnn, "check_cudnn_version", return_value=91_900))
            stack.enter_context(mock.patch.object(cudnn, "check_compute_capability", self._has_capability))
            yield

    def _has_capability(self, capability: str) -> bool:
        return self.card.capability >= tuple(map(int, capability.split(".")))

    def _call(self, function: Compiled, arguments: dict[str, Any]) -> Any:
        program = self._compiled(function, arguments)
        for donated in jax.tree.leaves([arguments[name] for name in function.donated]):
            self._live.pop(id(donated), None)
        results = jax.tree.unflatten(program.structure, map(self._placeholder, program.results))
        holders = collections.Counter({"scratch": program.scratch})
        for result in self._live.values():
            holders[result.holder] += result.size
        self.peak = max(self.peak, Peak(function.name, dict(holders)), key=lambda peak: peak.total)
        for observe in self.observers:
            observe(Call(function.name, arguments, program.executable))
        if function.name == "step":
            words = arguments["network"].module.arch.vocab_size
            results[1]["id"] = self._random.integers(words, size=results[1]["id"].shape)
        return results

    def _compiled(self, function: Compiled, arguments: dict[str, Any]) -> _Program:
        static = {name: arguments[name] for name in function.static}
        leaves, structure = jax.tree.flatten([x for name, x in arguments.items() if name not in static])
        described = tuple(map(_described, leaves))
        key = function, tuple(static.values()), structure, described
        if key not in self._programs:
            shapes = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype, sharding in described]
            dynamic = iter(jax.tree.unflatten(structure, shapes))
            abstract = [static[name] if name in static else next(dynamic) for name in arguments]
            with jax.set_mesh(self._mesh):
                traced = function.jitted.trace(*abstract)
                executable = traced.lower().compile()
            self._programs[key] = _program(function, traced.out_info, executable)
        return self._programs[key]

    def _placeholder(self, result: _Result) -> Placeholder:
        placeholder = np.broadcast_to(np.ones((), result.like.dtype), result.like.shape).view(Placeholder)
        placeholder.sharding = result.like.sharding
        self._live[id(placeholder)] = result
        weakref.finalize(placeholder, self._live.pop, id(placeholder), None)
        return placeholder


def _described(x: Any) -> tuple:
    if isinstance(x, Placeholder):
        return x.shape, x.dtype, x.sharding
    kind = jax.typeof(x)
    return kind.shape, kind.dtype, None


def _program(function: Compiled, shapes: PyTree, executable: jax.stages.Compiled) -> _Program:
    leaves, structure = jax.tree.flatten(shapes)
    if isinstance(function.gives, str):
        holders = [function.gives] * len(leaves)
    else:
        holders = [holder for holder, part in zip(function.gives, shapes, strict=True) for _ in jax.tree.leaves(part)]
    results = []
    for x, holder, sharding in zip(leaves, holders, jax.tree.leaves(executable.output_shardings), strict=True):
        size = math.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize
        results.append(_Result(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), holder, size))
    analysis: Any = executable.memory_analysis()
    return _Program(executable, structure, results, analysis.temp_size_in_bytes)
