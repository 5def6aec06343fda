"""Set up .cache/run, .cache/test or .cache/lowest if need be, and print its bin folder."""

import fcntl
import hashlib
import re
import subprocess
import sys
import tomllib
import venv
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))


def requirements(purpose: str) -> list[str]:
    if purpose == "run":
        return ["--editable", ".[code,local,office,server]"]
    extras = ",".join(PROJECT["project"]["optional-dependencies"])
    return ["--editable", f".[{extras}]", *PROJECT["dependency-groups"]["dev"]]


def lowest_versions() -> list[str]:
    """Pin each declared dependency at its lowest version, and the test tools as usual."""
    extras = PROJECT["project"]["optional-dependencies"].values()
    declared = [*PROJECT["project"]["dependencies"], *(one for extra in extras for one in extra)]
    if unbounded := [one for one in declared if ">=" not in one]:
        sys.exit(f"Give {', '.join(unbounded)} a lowest version (>=) in pyproject.toml.")
    pins = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    # The pinned FastAPI needs a newer Starlette than we do, so pip chooses one that fits.
    pinned = {*PROJECT["dependency-groups"]["dev"]} - {"fastapi"}
    tools = [pin for pin in pins if pin.partition("==")[0] in pinned]
    return [*(re.sub(r">=([^,;]+)[^;]*", r"==\1", one) for one in declared), *tools]


def install(folder: Path, purpose: str) -> None:
    # Debian's Python lacks ensurepip until python3-venv is added; its own pip can stand in.
    own_pip = find_spec("ensurepip") is not None
    if not own_pip and not find_spec("pip"):
        sys.exit("This Python has no pip. Install it (on Debian: python3-venv) and run this again.")
    print(f"Installing into {folder}. This takes a minute or two, once.", file=sys.stderr)
    venv.create(folder, clear=True, symlinks=True, with_pip=own_pip)
    python = str(folder / "bin" / "python")
    pip = (
        [python, "-I", "-m", "pip"]
        if own_pip
        else [sys.executable, "-m", "pip", "--python", python]
    )
    versions = lowest_versions() if purpose == "lowest" else ["--constraint", "constraints.txt"]
    options = ["--quiet", "--disable-pip-version-check", *versions]
    command = [*pip, "install", *options, *requirements(purpose)]
    subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=sys.stderr, check=True)


def prepare(purpose: str) -> Path:
    folder = ROOT / ".cache" / purpose
    # An environment holds absolute paths, so a checkout that has moved needs a new one.
    inputs = [
        bytes(ROOT),
        *((ROOT / f).read_bytes() for f in ("pyproject.toml", "constraints.txt")),
    ]
    wanted = hashlib.sha256(b"\0".join(inputs)).hexdigest()
    stamp = folder / "installed"  # written last: without it, an interrupted setup starts again
    folder.parent.mkdir(exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        usable = stamp.exists() and (folder / "bin" / "python").exists()
        if not usable or stamp.read_text() != wanted:
            stamp.unlink(missing_ok=True)
            install(folder, purpose)
            stamp.write_text(wanted)
    return folder / "bin"


if __name__ == "__main__":
    try:
        print(prepare(sys.argv[1]))
    except KeyboardInterrupt:
        sys.exit(130)
    except subprocess.CalledProcessError:
        sys.exit("The installation failed. Mend what pip reports above and run this again.")
    except OSError as error:
        sys.exit(f"Cannot set up: {error}. Run this from a checkout that you can write to.")
