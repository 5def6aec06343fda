"""Finds a model's GGUF file. It is downloaded and converted once, and then found offline."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import platformdirs

from ...contracts.errors import ConfigError, ModelError

DEFAULT = "Qwen/Qwen3-4B-GGUF:Q4_K_M"
FALLBACK = "HuggingFaceTB/SmolLM3-3B"
SMALLER_FALLBACK = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # used if it is all that a machine has

_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:[:/](.+))?")
_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
_PREFERRED = ("Q4_K_M", "Q4_0", "Q8_0")
_METADATA_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)


def cache_folder() -> Path:
    """Return the folder for converted models and saved prompt prefixes."""
    chosen = os.environ.get("MINIMAL_AGENTS_CACHE")
    folder = Path(chosen) if chosen else platformdirs.user_cache_path("minimal-agents", False)
    return folder.expanduser().absolute()


def locate(source: str) -> tuple[str, Path]:
    """Return the source that is used, which may be the fallback, and its GGUF file."""
    try:
        if not source:
            return _default()
        path, named = Path(os.path.expanduser(source)), _REPOSITORY.fullmatch(source)
        if path.is_file():
            return source, path.absolute()
        if not named or named[1].lower().endswith(".gguf"):
            raise ConfigError(
                f"There is no model file at {source}. Give the path of a GGUF file, "
                f"or a hub repository such as {FALLBACK}."
            )
        return source, _cached(source) or _fetch(source, named[1], named[2] or "")
    except OSError as error:
        raise ConfigError(
            f"Cannot store the model: {error}. Free some space, "
            "or set MINIMAL_AGENTS_CACHE and HF_HOME to folders that you can write."
        ) from error


def _default() -> tuple[str, Path]:
    refusal = _entry(DEFAULT, ".refused")  # remembered, so that later runs need no network
    at_hand = next(filter(_cached, (FALLBACK, SMALLER_FALLBACK)), "") if refusal.exists() else ""
    if _cached(DEFAULT) or not at_hand:
        try:
            return locate(DEFAULT)
        except ModelError as error:
            if error.fault != "unknown_model":
                raise
            refusal.touch()
    source = at_hand or FALLBACK
    better = f" For better answers, name local:{FALLBACK} once." * (source != FALLBACK)
    print(f"The hub refused {DEFAULT}, so the model is {source}.{better}", file=sys.stderr)
    return locate(source)


def _entry(source: str, suffix: str) -> Path:
    return cache_folder() / "models" / (quote(source.replace("/", "--"), safe="") + suffix)


def _cached(source: str) -> Path | None:
    """Return the cached file: a conversion kept here, or a download in the hub's cache."""
    pointer = _entry(source, ".path")
    path = Path(pointer.read_text("utf-8")) if pointer.exists() else _entry(source, ".gguf")
    return path if path.is_file() else None


def _fetch(source: str, repository: str, choice: str) -> Path:
    from filelock import FileLock

    from . import hub

    partial = _entry(source, ".partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(_entry(source, ".lock"))
    try:
        lock.acquire(timeout=0)
    except TimeoutError:
        print(f"Waiting for another process that is fetching {source}.", file=sys.stderr)
        lock.acquire()
    try:
        if path := _cached(source):
            return path
        files = hub.list_files(repository)
        if any(file.endswith(".gguf") for file in files):
            path = hub.download(repository, choose_gguf(repository, files, choice))
            partial.write_text(str(path), "utf-8")
            partial.replace(_entry(source, ".path"))
            return path
        _convert(repository, files, choice.upper(), partial)
        return partial.replace(_entry(source, ".gguf"))
    finally:
        partial.unlink(missing_ok=True)
        lock.release()


def choose_gguf(repository: str, files: Sequence[str], choice: str) -> list[str]:
    """Return the file with the chosen name or quantisation, or every part of a split model."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf") and "mmproj" not in file:
            models.setdefault(_PART.sub("", file), []).append(file)
    for wanted in [_PART.sub("", choice)] if choice else _PREFERRED:
        ending = re.compile(rf"(^|[-./]){re.escape(wanted)}(\.gguf)?$", re.IGNORECASE)
        if found := [name for name in models if ending.search(name)]:
            return models[min(found, key=len)]
    if not choice and len(models) == 1:
        return models.popitem()[1]
    raise ConfigError(
        f"{repository} has no {choice or _PREFERRED[0]} file. "
        f"Write {repository}:FILE with one of: {', '.join(models)}."
    )


def _convert(repository: str, files: Sequence[str], quantisation: str, target: Path) -> None:
    from . import hub
    from .convert import QUANTISATIONS, check_convertible, convert

    tensors = [file for file in files if re.fullmatch(r"model[\w-]*\.safetensors", file)]
    if not tensors or "config.json" not in files:
        raise ConfigError(f"{repository} holds no GGUF or safetensors model. Name one that does.")
    if quantisation and quantisation not in QUANTISATIONS:
        raise ConfigError(f"Cannot convert to {quantisation}. Choose {' or '.join(QUANTISATIONS)}.")
    folder = hub.download(repository, [file for file in _METADATA_FILES if file in files]).parent
    try:
        check_convertible(folder, repository)
        hub.download(repository, tensors)
        print(
            f"Converting {repository} for llama.cpp, once, into {target.parent}.", file=sys.stderr
        )
        convert(folder, target, quantisation)
    except ConfigError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise ConfigError(
            f"Cannot convert {repository}: {error!r}. Delete {folder.parent.parent} "
            "to download it again, or name a GGUF repository or file."
        ) from error
    with target.open("rb+") as written:
        os.fsync(written.fileno())  # or a power cut could leave half a file under the final name
