"""Fetch models from the Hugging Face hub."""

import concurrent.futures
import functools
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors, utils

from jaxprefix.errors import InputError

__all__ = ["download"]

_MODEL_FILES = ["*config.json", "*.py", "model*.safetensors", "model.safetensors.index.json"]
_ADAPTER_FILES = ["adapter*.safetensors", "jaxprefix-base.json"]
_TOKENIZER_FILES = ["*token*.json", "tokenizer.model", "vocab.json", "merges.txt", "*.jinja", "chat_template.json"]
_SPEECH_FILES = ["units.json", "grammar.*.txt", "grammar.json"]
_WANTED = _MODEL_FILES + _ADAPTER_FILES + _TOKENIZER_FILES + _SPEECH_FILES
# The only files that are read from a subfolder are the templates in additional_chat_templates/.
_IN_SUBFOLDERS = ["*/*.json", "*/*.py", "*/*.safetensors"]
_PARALLEL_DOWNLOADS = 8
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@functools.cache
def download(hub_id: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """Fetch a model's config, tokenizer and weights into the hub's cache.

    The folder that is returned is named after the commit that the files come from.
    """
    try:
        files = huggingface_hub.HfApi().model_info(hub_id, revision=revision).siblings or []
    except Exception as error:  # The HTTP client's errors have no base class in common with the hub's.
        return _from_cache(hub_id, revision, error)
    ignored = _IN_SUBFOLDERS if weights else [*_IN_SUBFOLDERS, "*.safetensors"]
    names = [file.rfilename for file in files]
    wanted = list(utils.filter_repo_objects(names, allow_patterns=_WANTED, ignore_patterns=ignored))

    # The files are fetched one by one, because not every mirror has the listing that `snapshot_download` needs.
    def fetch(name: str) -> Path:
        """Fetch one file, and return the folder of its commit."""
        file = Path(huggingface_hub.hf_hub_download(hub_id, name, revision=revision))
        return file.parents[name.count("/")]

    try:
        with concurrent.futures.ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            folders = set(pool.map(fetch, wanted))
    except (OSError, ValueError) as error:
        raise _as_input_error(hub_id, revision, error) from None
    if not folders:
        raise InputError(f"{hub_id} on the hub has no config.json, so it is not a model that can be loaded.")
    if len(folders) > 1:
        raise InputError(f"{hub_id} changed on the hub while it was being fetched. Try again.")
    return folders.pop()


def _from_cache(hub_id: str, revision: str | None, error: Exception) -> Path:
    """Find a model in the local cache after the hub has failed with `error`, or else explain that error.

    Only the config is looked for, because a cache that transformers has filled lacks the files that it did not need.
    """
    if not isinstance(error, errors.HFValidationError):
        for name in ("config.json", "adapter_config.json"):
            file = huggingface_hub.try_to_load_from_cache(hub_id, name, revision=revision)
            if isinstance(file, str):
                return Path(file).parent
    raise _as_input_error(hub_id, revision, error) from None


def _as_input_error(hub_id: str, revision: str | None, error: Exception) -> InputError:
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"The model {hub_id} is gated. Accept its terms on its hub page, and {_LOG_IN}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"The model {hub_id} has no revision {revision!r}. Give a branch, a tag or a commit.")
    if isinstance(error, errors.RepositoryNotFoundError):
        return InputError(
            f"{hub_id!r} is not a folder, and was not found on the hub. Check the name. If it is private, {_LOG_IN}."
        )
    cause = str(error).strip().partition("\n")[0]
    if isinstance(error, errors.HFValidationError):
        return InputError(f"{hub_id!r} is not a folder, and could not be fetched as a hub id: {cause}")
    return InputError(
        f"{hub_id!r} is not a folder, is not in the hub's cache, and could not be fetched. Check the connection and "
        f"HF_HUB_OFFLINE, or run `hf download {hub_id}` on another machine and copy its cache. ({cause})"
    )
