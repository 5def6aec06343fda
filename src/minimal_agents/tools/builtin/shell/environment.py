"""The environment of a command: a fixed list of variables, and the user's network settings."""

import configparser
import contextlib
import os
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ....network import certificate_variables, proxy_variables
from ..files.disk import holds_key
from .toolchains import project_programs

_INHERITED = (
    "HOME USER LOGNAME LANG LANGUAGE LC_ALL LC_CTYPE TZ TMPDIR VIRTUAL_ENV CONDA_PREFIX PYENV_ROOT "
    "PYENV_VERSION JAVA_HOME GOROOT RUSTUP_HOME SYSTEMROOT SYSTEMDRIVE WINDIR COMSPEC PATHEXT "
    "TEMP TMP USERPROFILE APPDATA LOCALAPPDATA PROGRAMFILES"
)
_SEEN_IN_SANDBOX = ("/etc/ssl/certs", "/etc/pki/ca-trust", "/etc/pki/tls/certs", "/usr/")
_UNATTENDED = {
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR"), "true"),
    **dict.fromkeys(("PAGER", "GIT_PAGER"), "cat"),
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_OPTIONAL_LOCKS": "0",
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PYTHONUNBUFFERED": "1",  # or a timeout loses what was printed
    "PYTHONDONTWRITEBYTECODE": "1",  # cached code outlives a same-sized edit in the same second
}
# For a `read` command, which can write only /tmp.
CACHES_IN_TMP = {
    "XDG_CACHE_HOME": "/tmp/.cache",
    "npm_config_cache": "/tmp/.cache/npm",
    "MYPY_CACHE_DIR": "/tmp/.cache/mypy",
    "MYPY_NUM_WORKERS": "0",  # each worker writes a status file in the current folder
    "RUFF_CACHE_DIR": "/tmp/.cache/ruff",
    "HYPOTHESIS_STORAGE_DIRECTORY": "/tmp/.cache/hypothesis",
    "COVERAGE_FILE": "/tmp/.coverage",
    # pytest keeps its cache there. `-o cache_dir` would be an error with `-p no:cacheprovider`.
    "TOX_ENV_DIR": "/tmp/.cache",
}
# What git needs to commit, sign and push as the user.
_IDENTITY = (
    "GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL EMAIL "
    "GIT_CONFIG_GLOBAL XDG_CONFIG_HOME GNUPGHOME SSH_AUTH_SOCK"
)
# The settings of package managers that say where packages come from, spelt as variables.
_MIRROR = re.compile(
    r"PIP_((EXTRA_)?INDEX_URL|TRUSTED_HOST|FIND_LINKS|NO_INDEX|PROXY|CERT)"
    r"|UV_((EXTRA_)?INDEX_URL|(DEFAULT_)?INDEX|NATIVE_TLS|PYTHON_INSTALL_MIRROR)"
    r"|npm_config_((@[\w.-]+:)?registry|(https_|no)?proxy|strict_ssl|cafile)"
    r"|YARN_(NPM_REGISTRY_SERVER|REGISTRY)|COREPACK_NPM_REGISTRY"
    r"|GO(PROXY|SUMDB|NOSUMDB|PRIVATE)|RUSTUP_DIST_SERVER|HF_ENDPOINT"
)
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|\?\S*")
_CERTIFICATES = Path("/run/certificates")  # in the sandbox


def basic(projects: Sequence[Path]) -> dict[str, str]:
    """Return what every command gets. The programs of these folders come first on PATH."""
    own = [folder for project in projects for folder in project_programs(project)]
    folders = [*own, *os.get_exec_path(), Path(sys.executable).parent]
    return _inherited(_INHERITED) | _UNATTENDED | {"PATH": os.pathsep.join(map(str, folders))}


def identity() -> dict[str, str]:
    return _inherited(_IDENTITY)


def _inherited(names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names.split() if name in os.environ}


def proxies(confined: bool) -> dict[str, str]:
    """Return the proxy and certificate variables. A path that the sandbox lacks would break TLS."""
    paths = certificate_variables().items()
    return proxy_variables() | {
        name: path for name, path in paths if not confined or path.startswith(_SEEN_IN_SANDBOX)
    }


def mirror_variables() -> dict[str, str]:
    """Return the mirrors that the user's environment names, without credentials."""
    return _mirrors(os.environ.items())


def network_settings(projects: Sequence[Path]) -> tuple[dict[str, str], dict[Path, Path]]:
    """Return the user's mirrors and certificates for a sandbox, which hides their files.

    The second value gives the certificates to mount, by their place in the sandbox.
    """
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = [*_pip(config), *_uv(config), *_pairs(config / "go/env"), *_npm(Path.home())]
    # A command may have written a project's file, so that must not choose a path to mount.
    files += [
        pair for p in reversed(projects) for pair in _npm(p) if "cafile" not in pair[0].lower()
    ]
    variables = _mirrors(files) | mirror_variables() | certificate_variables()
    mounts = {}
    for name in {"PIP_CERT", "npm_config_cafile", *certificate_variables()} & variables.keys():
        if not variables[name].startswith(_SEEN_IN_SANDBOX):
            source = Path(os.path.expanduser(variables.pop(name)))
            if _only_certificates(source):
                variables[name] = str(_CERTIFICATES / name)
                mounts[_CERTIFICATES / name] = source
    return variables, mounts


def _mirrors(settings: Iterable[tuple[str, str]]) -> dict[str, str]:
    found = {}
    for name, value in settings:
        name = name.lower() if name.startswith("NPM_CONFIG_") else name
        value = _CREDENTIALS.sub("", " ".join(value.split()))
        if _MIRROR.fullmatch(name) and "@" not in value and "\0" not in value:
            found[name] = value
    return found


def _only_certificates(source: Path) -> bool:
    try:
        files = list(source.rglob("*")) if source.is_dir() else [source]
        return source.is_absolute() and not any(holds_key(file.read_bytes()) for file in files)
    except OSError:
        return False


def _pip(config: Path) -> Iterator[tuple[str, str]]:
    files = [Path("/etc/xdg/pip/pip.conf"), Path("/etc/pip.conf"), Path.home() / ".pip/pip.conf"]
    files += [config / "pip/pip.conf", Path(os.environ.get("PIP_CONFIG_FILE", ""))]
    parser = configparser.RawConfigParser()
    with contextlib.suppress(configparser.Error, ValueError):
        parser.read(files, "utf-8")
    for section in filter(parser.has_section, ("global", "install")):
        for key, value in parser.items(section):
            yield f"PIP_{key.upper().replace('-', '_')}", value


def _uv(config: Path) -> Iterator[tuple[str, str]]:
    for file in (Path("/etc/uv/uv.toml"), config / "uv/uv.toml"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            settings = tomllib.loads(file.read_text("utf-8"))
            indexes = settings.get("index", [])
            if url := settings.get("index-url"):
                yield "UV_INDEX_URL", str(url)
            yield from (("UV_DEFAULT_INDEX", str(i["url"])) for i in indexes if i.get("default"))
            if others := [index["url"] for index in indexes if not index.get("default")]:
                yield "UV_INDEX", " ".join(others)


def _npm(folder: Path) -> Iterator[tuple[str, str]]:
    for key, value in _pairs(folder / ".npmrc"):
        yield f"npm_config_{key if key.startswith('@') else key.replace('-', '_')}", value


def _pairs(file: Path) -> list[tuple[str, str]]:
    """Read the `key=value` lines of a file, if there is one."""
    try:
        text = file.read_text("utf-8", "replace") if file.is_file() else ""
    except OSError:
        return []
    return re.findall(r"""^ *([^\s=#;]+) *= *["']?([^\s"']*)""", text, re.MULTILINE)
