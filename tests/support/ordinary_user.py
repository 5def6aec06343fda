"""Runs Python where file modes bind, as they do for everyone but root."""

import os
import shutil
import subprocess
import sys

from tests.support.programs import require


def as_ordinary_user(program, folder):
    line = [sys.executable, "-c", program]
    if os.geteuid() == 0:
        setpriv = require(shutil.which("setpriv"), "setpriv is not installed")
        line = [setpriv, "--bounding-set", "-dac_override,-dac_read_search", *line]
    return subprocess.run(line, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
