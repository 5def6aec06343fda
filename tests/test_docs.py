"""The manual's Python runs, its commands parse, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from minimal_agents.cli.arguments import parser
from minimal_agents.evals.cases import CaseFile
from minimal_agents.folder import AgentFolder
from tests.support.model_server import ModelServer

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])
TOP_LEVEL_AWAIT = '# mypy: disable-error-code="top-level-await,await-not-async"\n'
AS_A_NOTEBOOK = """
import ast, asyncio, sys
code = compile(sys.stdin.buffer.read(), "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if waiting := eval(code):
    asyncio.run(waiting)
"""


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text("utf-8"))


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_a_pages_python_runs(page, tmp_path, monkeypatch):
    AgentFolder(tmp_path).create()
    with ModelServer(lambda _: '{"expression": "6*7"}') as model:
        monkeypatch.setenv("LLM_BASE_URL", model.url)
        monkeypatch.setenv("LLM_MODEL_ID", "scripted")
        program = "\n".join(blocks(page, "python")).encode()
        line = [sys.executable, "-c", AS_A_NOTEBOOK]
        done = subprocess.run(line, input=program, cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.timeout(600)  # with no cache, mypy reads the whole package first
def test_the_manuals_python_passes_a_strict_type_check(tmp_path):
    for page in filter(lambda page: blocks(page, "python"), PAGES):
        name = re.sub(r"\W", "_", f"page_{page.stem}")
        (tmp_path / f"{name}.py").write_text(
            "".join([TOP_LEVEL_AWAIT, *blocks(page, "python")]), "utf-8"
        )
    AgentFolder(tmp_path / "folder").create()
    (tmp_path / "agent.py").write_bytes((tmp_path / "folder/agent.py").read_bytes())
    line = [sys.executable, "-m", "mypy", "src", *tmp_path.glob("*.py"), "tests/typing_examples.py"]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_commands_parse_and_the_case_file_loads(tmp_path):
    shell = "".join(block for page in PAGES for block in blocks(page, "sh"))
    lines = re.findall(r"(?m)^(?:minimal-agents|scripts/run) (.*)", shell)
    assert lines and all(parser().parse_args(shlex.split(line, comments=True)) for line in lines)
    (tmp_path / "cases.yaml").write_text(blocks(ROOT / "docs/evals.md", "yaml")[0])
    assert CaseFile(tmp_path / "cases.yaml").cases


def test_links_lead_somewhere_and_each_readme_reaches_every_page():
    for page in PAGES:
        links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
        targets = {(page.parent / link).resolve() for link in links}
        assert [target for target in targets if not target.exists()] == [], page
        if page.parent == ROOT:
            assert set(PAGES) - targets == {page}
