"""The manual's Python runs, its commands parse, its links work, and its translations match."""

import re
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from minimal_agents.cli.arguments import parser
from minimal_agents.evals.cases import CaseFile
from minimal_agents.folder import AgentFolder
from tests.support.manual import ROOT, fenced, file_name
from tests.support.model_server import ModelServer

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
ORIGINALS = {page: ROOT / "docs" / page.name for page in ROOT.glob("docs/zh/*.md")}
ORIGINALS[ROOT / "README.zh-CN.md"] = ROOT / "README.md"
# test_walkthroughs.py and test_from_scratch.py follow these, with their files and commands.
FOLLOWED = ("README.md", "tutorial.md", "agent-folder.md", "recipes.md", "from-scratch.md")
TOP_LEVEL_AWAIT = '# mypy: disable-error-code="top-level-await,await-not-async"\n'
AS_A_NOTEBOOK = """
import ast, asyncio, sys
code = compile(sys.stdin.buffer.read(), "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if waiting := eval(code):
    asyncio.run(waiting)
"""


def blocks(page, language):
    return [block for kind, block in fenced(page.read_text("utf-8")) if kind == language]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


WITH_PYTHON = [page for page in PAGES if page not in ORIGINALS and blocks(page, "python")]


@pytest.mark.parametrize("page", [p for p in WITH_PYTHON if p.name not in FOLLOWED], ids=name_of)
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
    for page in WITH_PYTHON:
        module = re.sub(r"\W", "_", f"page_{page.stem}")
        unnamed = [TOP_LEVEL_AWAIT]
        for number, block in enumerate(blocks(page, "python")):
            if page.name in FOLLOWED and (name := file_name(block)):
                if (path := tmp_path / Path(name).name).exists():  # the page replaces this file
                    path.rename(tmp_path / f"{module}_{number}.py")
                path.write_text(block, "utf-8")
            elif page.name != "from-scratch.md":  # which quotes parts of its example
                unnamed.append(block)
        (tmp_path / f"{module}.py").write_text("".join(unnamed), "utf-8")
    AgentFolder(tmp_path / "folder").create()
    (tmp_path / "agent.py").write_bytes((tmp_path / "folder/agent.py").read_bytes())
    others = "src", "tests/typing_examples.py", "examples/from_scratch.py"
    line = [sys.executable, "-m", "mypy", *tmp_path.glob("*.py"), *others]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    *findings, summary = done.stdout.splitlines()
    assert "source files" in summary, done.stdout + done.stderr
    # The source is checked elsewhere. Against the lowest versions of its dependencies, it fails.
    assert [line for line in findings if not line.startswith("src")] == []


def test_commands_parse_and_the_case_file_loads(tmp_path):
    shell = "".join(block for page in PAGES for block in blocks(page, "sh"))
    lines = re.findall(r"(?m)^(?:minimal-agents|scripts/run) (.*)", shell)
    assert lines and all(parser().parse_args(shlex.split(line, comments=True)) for line in lines)
    (tmp_path / "cases.yaml").write_text(blocks(ROOT / "docs/evals.md", "yaml")[0])
    assert CaseFile(tmp_path / "cases.yaml").cases


@pytest.mark.parametrize("page", sorted(ORIGINALS), ids=name_of)
def test_a_translation_has_exactly_the_code_blocks_of_its_english_page(page):
    assert fenced(page.read_text("utf-8")) == fenced(ORIGINALS[page].read_text("utf-8"))


def parsed(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def links(page):
    """Return the file and the anchor of each link or picture inside the repository."""
    inline = [child for token in parsed(page) for child in token.children or ()]
    urls = filter(None, (child.attrs.get("href") or child.attrs.get("src") for child in inline))
    parts = (unquote(url).partition("#") for url in urls if not re.match(r"\w+:", url))
    return {((page.parent / (path or page.name)).resolve(), anchor) for path, _, anchor in parts}


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    tokens, seen, found = parsed(page), Counter(), set()
    for at, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(child.content for child in tokens[at + 1].children)
            name = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            found.add(f"{name}-{seen[name]}" if seen[name] else name)
            seen[name] += 1
    return found


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("examples/**/*.md")], ids=name_of)
def test_a_pages_links_lead_to_a_file_and_a_heading(page):
    found = links(page)
    assert [target for target, _ in found if not target.exists()] == []
    headings = {target: anchors(target) for target in {t for t, anchor in found if anchor}}
    assert [f"{t.name}#{a}" for t, a in found if a and a not in headings[t]] == []


@pytest.mark.parametrize("readme", ["README.md", "README.zh-CN.md"])
def test_a_readme_reaches_every_page(readme):
    reached = {target for target, _ in links(ROOT / readme)}
    assert [name_of(page) for page in PAGES if page not in reached] == [readme]
