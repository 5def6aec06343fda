"""The only code that contacts the Hugging Face hub."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub import constants, errors

from ...contracts.errors import ModelError

_REFUSALS = (401, 403, 404, 451)
_LARGE_DOWNLOAD = 10_000_000  # bytes


def list_files(repository: str) -> list[str]:
    """Return the names of a repository's files."""
    with _contacting(repository):
        return huggingface_hub.list_repo_files(repository)


def download(repository: str, files: Sequence[str]) -> Path:
    """Download the files that are not cached, and return the first file's path."""
    with _contacting(repository):
        size = sum(_missing_bytes(repository, file) for file in files)
        if size >= _LARGE_DOWNLOAD:
            print(f"Downloading {repository} ({size / 1e9:.2f} GB), once.", file=sys.stderr)
        paths = [huggingface_hub.hf_hub_download(repository, file) for file in files]
    return Path(paths[0])


def _missing_bytes(repository: str, file: str) -> int:
    if isinstance(huggingface_hub.try_to_load_from_cache(repository, file), str):
        return 0
    url = huggingface_hub.hf_hub_url(repository, file)
    return huggingface_hub.get_hf_file_metadata(url).size or 0


@contextmanager
def _contacting(repository: str) -> Iterator[None]:
    # Its environment variable is read on import, which the program may already have done.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    except errors.HFValidationError as error:
        raise ModelError(f"{repository} is no repository name: {error}", "unknown_model") from error
    except (httpx2.HTTPError, ConnectionError, errors.LocalEntryNotFoundError) as error:
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in _REFUSALS:
            raise ModelError(
                f"The hub refused {repository} (HTTP {error.response.status_code}). "
                "Check the name, or set HF_TOKEN if the model is gated or private.",
                "unknown_model",
            ) from error
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise ModelError(
            f"Cannot download {repository}: {cause}. Check the network and run again, "
            "set HF_ENDPOINT to a mirror, or give the path of a GGUF file.",
            "unreachable",
        ) from error
