"""Locates and reads safetensors files, on disk or on the Hugging Face Hub."""

import re
from pathlib import Path

import numpy as np
import safetensors.numpy

from jboxseg.errors import UserError

_FILE_NAME = "model.safetensors"
_CONNECTION_TIMEOUT = 30
"""In seconds."""


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is not a valid safetensors file ({error}).") from error


def fetch_weights(repository: str, revision: str, *, config_key: str) -> Path:
    """Returns the path of the repository's `model.safetensors` in the Hub's cache, and downloads it if it is absent.

    Raises:
        UserError: if the download fails. The message explains how to supply the file through `config_key`.
    """
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(repository, _FILE_NAME, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    url = huggingface_hub.hf_hub_url(repository, _FILE_NAME, revision=revision)
    try:
        # This request fails at once without a network, whereas the download would retry with backoff.
        huggingface_hub.get_hf_file_metadata(url, timeout=_CONNECTION_TIMEOUT)
        return Path(huggingface_hub.hf_hub_download(repository, _FILE_NAME, revision=revision))
    except Exception as error:  # The Hub client raises its HTTP library's exceptions as well as its own.
        raise UserError(
            f"The weights {repository} are not in the Hugging Face cache, and the download failed "
            f"({type(error).__name__}). Download {url} on another machine, and set {config_key} to the file's path."
        ) from error


def resolve_weights(source: str, repository: str, revision: str, *, config_key: str) -> Path:
    """Returns the local path of the weights that the config value `source` names.

    Args:
        source: `auto`, a file's path, or a repository as `owner/name` or `owner/name@revision`.
        repository: the repository that `auto` selects.
        revision: the default revision of `repository`. Other repositories default to `main`.
        config_key: the key that holds `source`, for error messages.
    """
    if (path := Path(source).expanduser()).is_file():
        return path
    if source in ("auto", repository):
        return fetch_weights(repository, revision, config_key=config_key)
    name, _, requested_revision = source.partition("@")
    if source.endswith(".safetensors") or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise UserError(f"{config_key}={source} is neither an existing file nor a repository of the form owner/name.")
    return fetch_weights(name, requested_revision or "main", config_key=config_key)
