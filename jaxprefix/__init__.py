"""Sequence-level training in JAX: shared work is done once, and is never reused with the wrong weights."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxprefix.errors import BindingError, InputError, JaxprefixError, UnsupportedError

if TYPE_CHECKING:
    from jaxprefix.binding import Gradients, Model, apply_gradients
    from jaxprefix.checkpoints import load_pretrained, save_adapter, save_pretrained
    from jaxprefix.models import add_lora, base_model, register_family, to_hf_tensors
    from jaxprefix.programs import Program, Replay, prefix_program, score
    from jaxprefix.sampling import PrefixCache, Turn, generate, prefix_cache, sample
    from jaxprefix.tasks import Batch, Example, Marked, Task
    from jaxprefix.training import from_trl, train

__all__ = [
    "Batch",
    "BindingError",
    "Example",
    "Gradients",
    "InputError",
    "JaxprefixError",
    "Marked",
    "Model",
    "PrefixCache",
    "Program",
    "Replay",
    "Task",
    "Turn",
    "UnsupportedError",
    "add_lora",
    "apply_gradients",
    "base_model",
    "from_trl",
    "generate",
    "load_pretrained",
    "prefix_cache",
    "prefix_program",
    "register_family",
    "sample",
    "save_adapter",
    "save_pretrained",
    "score",
    "to_hf_tensors",
    "train",
]

# Lightest first, so that a name loads no more than it needs, and `jaxprefix.automata` loads none of them.
_PACKAGES = ("binding", "models", "programs", "sampling", "checkpoints", "tasks", "training")
_PUBLIC_MODULES = ("automata", "numerics", "objectives", "speech")


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"jaxprefix.{name}")
    if name in __all__:
        for package in _PACKAGES:
            module = importlib.import_module(f"jaxprefix.{package}")
            if name in module.__all__:
                return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'jaxprefix' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PUBLIC_MODULES]
