import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
KILLED = ("from_scratch", "refund")  # see test_from_scratch.py and test_walkthroughs.py
PROGRAMS = sorted(path for path in EXAMPLES.glob("*.py") if path.stem not in KILLED)
PRINTS = {
    "blocking_loop": "It is 5.",
    "checklist": "Open from 8:30 to 19:00.",
    "minimal": "Take an umbrella.",
    "own_loop": "The Corner Leaf",
    "plan": "Brew Longjing for two minutes at 80 degrees.",
    "react": "They cost 216.",
    "routed": "发票 A17 已付款。",
    "sub_agents": "name='Sencha' origin='Japan'",
}


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_an_example_runs(path, tmp_path):
    done = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (PRINTS[path.stem], "")
