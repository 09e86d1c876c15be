"""Fetch models from the Hugging Face hub."""

import functools
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from jaxprefix.errors import InputError

__all__ = ["download"]

_WANTED = ["*.json", "*.jinja", "*.py", "merges.txt", "tokenizer.model", "model*.safetensors", "adapter*.safetensors"]
_NESTED = ["*/*.json", "*/*.py", "*/*.safetensors"]  # Of subfolders, only additional_chat_templates/ is read.
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@functools.cache
def download(hub_id: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """Fetch a model's config, tokenizer and weights into the hub's cache. The folder is named after their commit."""
    ignored = _NESTED if weights else [*_NESTED, "*.safetensors"]
    try:
        return Path(
            huggingface_hub.snapshot_download(
                hub_id, revision=revision, allow_patterns=_WANTED, ignore_patterns=ignored
            )
        )
    except errors.GatedRepoError:
        raise InputError(f"The model {hub_id} is gated. Accept its terms on its hub page, and {_LOG_IN}.") from None
    except errors.RevisionNotFoundError:
        raise InputError(
            f"The model {hub_id} has no revision {revision!r}. Give a branch, a tag or a commit."
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{hub_id!r} is not a folder, and was not found on the hub. Check the name. If it is private, {_LOG_IN}."
        ) from None
    except errors.LocalEntryNotFoundError:
        return _from_cache(hub_id, revision)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{hub_id!r} is not a folder, and could not be fetched as a hub id: {cause}") from None


def _from_cache(hub_id: str, revision: str | None) -> Path:
    """A cache that transformers has filled lacks the files that it did not need, and that are not needed here."""
    for name in ("config.json", "adapter_config.json"):
        file = huggingface_hub.try_to_load_from_cache(hub_id, name, revision=revision)
        if isinstance(file, str):
            return Path(file).parent
    raise InputError(
        f"{hub_id!r} is not a folder, the hub cannot be reached, and the model is not in its cache. Check the "
        f"connection and HF_HUB_OFFLINE, or run `hf download {hub_id}` on a machine that has one, and copy the cache."
    ) from None
