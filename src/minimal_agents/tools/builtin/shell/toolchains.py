"""Finds the programs and libraries that a sandboxed command needs, and nothing beside them."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

_SYSTEM = "usr bin sbin lib lib32 lib64 nix/store"
# By name, because the rest of /etc holds passwords and keys, which root can read.
_ETC = (
    "alternatives ld.so.* passwd group nsswitch.conf hosts resolv.conf localtime timezone "
    "os-release protocols services mime.types magic terminfo fonts java* python3* perl "
    "ssl/certs ssl/cert.pem ssl/openssl.cnf ca-certificates pki/ca-trust pki/tls/certs "
    "pki/tls/cert.pem crypto-policies"
)
_UNDER_HOME = (
    ".local/lib .local/share/mise/installs .rustup/toolchains .rustup/settings.toml "
    ".cargo/registry go/pkg/mod"
)
_INSTALLED = "bin sbin lib lib64 libexec include share pyvenv.cfg ssl/cacert.pem ssl/cert.pem"
_SHIMMED = "bin libexec plugins installs versions version pyenv.d rbenv.d"
_MAX_LINKS = 40


def system_folders() -> list[Path]:
    return [*_matches(Path("/"), _SYSTEM), *_matches(Path("/etc"), _ETC)]


def installed_programs(roots: Sequence[Path]) -> list[Path]:
    """Find the folders that Python and the programs on PATH need, and nothing beside them.

    `roots` are the folders that commands can write, with the workspace first.
    """
    root = roots[0]
    found = [*_matches(Path.home(), _UNDER_HOME), *python_installation(Path(sys.executable))]
    folders = {Path(sys.executable).parent, *search_path(roots)}
    for folder in list(folders):
        found.append(folder)
        if real(folder) not in (Path("/usr/bin"), Path("/usr/sbin")):
            links = [e for e in folder.glob("*") if os.path.islink(e) and os.path.isfile(e)]
            found += links
            folders.update(real(link).parent for link in links)
    for folder in folders:
        prefix = folder.parent
        # Beside ~/bin and ~/.local/bin lie personal files, not the rest of an installation.
        if root.is_relative_to(real(prefix)) or prefix in (Path.home(), Path.home() / ".local"):
            continue
        if folder.name == "shims":
            found += _matches(prefix, _SHIMMED)
        elif folder.name in ("bin", "sbin") and not real(prefix).is_relative_to(root):
            found += [*_matches(prefix, _INSTALLED), *python_installation(folder / "python")]
    return found


def search_path(roots: Sequence[Path]) -> list[Path]:
    """The folders on PATH that no command can have written to."""
    folders = [Path(entry) for entry in os.get_exec_path() if os.path.isabs(entry)]
    return [
        folder
        for folder in folders
        if os.path.isdir(folder)
        and not any(p.is_relative_to(r) for p in (*links_to(folder), real(folder)) for r in roots)
    ]


def project_programs(root: Path) -> list[Path]:
    return _matches(root, ".venv/bin venv/bin .venv/Scripts venv/Scripts node_modules/.bin")


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def links_to(path: Path) -> Iterator[Path]:
    """Every symbolic link that is followed on the way to a path."""
    for _ in range(_MAX_LINKS):
        link = next((p for p in (*reversed(path.parents), path) if os.path.islink(p)), None)
        if link is None:
            return
        yield real(link.parent) / link.name
        path = link.parent / os.readlink(link) / path.relative_to(link)


def python_installation(program: Path) -> list[Path]:
    # A command can point the link anywhere, so only a true Python installation is believed.
    folder = real(program).parent
    if folder.name != "bin" or not _matches(folder.parent, "lib*/python3*/os.py lib/pypy3*/os.py"):
        return []
    if folder.parent in (Path.home(), Path.home() / ".local"):
        return [program, folder, folder.parent / "lib"]
    return [program, *_matches(folder.parent, _INSTALLED)]


def _matches(folder: Path, patterns: str) -> list[Path]:
    try:
        return [path for pattern in patterns.split() for path in folder.glob(pattern)]
    except OSError:
        return []
