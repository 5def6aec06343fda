"""The page, in headless Chromium."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.command import command, served_by
from tests.support.model_server import ModelServer
from tests.support.programs import require
from tests.support.scripts import call

expect.set_options(timeout=30_000)


@pytest.fixture
def visit(served):
    names = ("chromium", "chromium-browser", "google-chrome")
    program = require(next(filter(None, map(shutil.which, names)), None), "Chromium is missing")
    faults = []
    with (
        sync_playwright() as driver,
        contextlib.closing(driver.chromium.launch(executable_path=program)) as browser,
    ):

        def visit(url=served.link, **context):
            page = browser.new_context(**context).new_page()
            page.on("pageerror", lambda error: faults.append(error))
            page.on("request", lambda sent: sent.url.startswith(served.url) or faults.append(sent))
            page.goto(url)
            return page

        yield visit
    assert not faults


def send(page, text):
    expect(page.locator("#send")).to_be_visible()
    page.fill("#message", text)
    page.press("#message", "Enter")


def test_send_approve_open_the_timeline_and_fork(visit, tmp_path):
    page = visit(locale="en-GB")
    assert "token" not in page.url
    send(page, "write oak")
    expect(page.locator(".question .added").last).to_have_text("+oak")
    page.reload()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".answer")).to_contain_text("Got: Created out.txt")
    assert (tmp_path / "out.txt").read_text() == "oak"

    page.get_by_role("tab", name="Timeline").click()
    expect(page.locator(".step .tag")).to_have_text(["call tools", "ask", "approved", "finish"])
    expect(page.locator(".chart .column")).to_have_count(2)
    page.locator(".step.tool").click()
    expect(page.locator(".detail")).to_contain_text('"content": "oak"')
    page.locator(".step.model").first.click()
    expect(page.locator(".detail pre").first).to_contain_text("You are a helpful assistant")
    page.get_by_role("button", name="Fork from here").click()
    expect(page.locator("#sessions a")).to_have_count(2)
    page.get_by_role("button", name="Resume").click()
    page.get_by_label("Reason to deny").fill("not again")
    page.get_by_role("button", name="Deny").click()
    expect(page.locator(".answer")).to_contain_text("not again")


def test_a_reload_a_stop_and_a_restart_lose_nothing(visit, served, model):
    page = visit(locale="en")
    send(page, "slow")
    expect(page.locator("#live")).to_have_text("First half,")
    page.reload()
    expect(page.locator("#live")).to_have_text("First half,")
    page.get_by_role("button", name="Stop").click()
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#live")).to_have_text("First half,")
    served.restart()
    model.go.set()
    expect(page.locator(".said")).to_have_text(["First half, second half."])
    expect(page.locator("#status")).to_have_text("done")


def test_the_page_fetches_only_changes_and_follows_a_rewind(visit, served):
    served.ask("/api/sessions/s/input", {"text": "say one", "wait": True})
    page, fetched = visit(f"{served.link}&session=s"), []
    expect(page.locator(".answer")).to_have_text(["one"])
    page.on("response", lambda reply: "/runs" in reply.url and fetched.append(reply))
    send(page, "say two")
    expect(page.locator(".answer")).to_have_text(["one", "two"])
    assert {run["key"] for reply in fetched for run in reply.json()["runs"]} == {"2"}
    command("rewind", "s", "--yes")
    expect(page.locator(".answer")).to_have_text(["one"])


def test_text_stays_text_in_chinese_and_in_the_dark(visit, served):
    page = visit(served.url, locale="zh-CN", color_scheme="dark")
    page.get_by_label("令牌").fill(served.token)
    page.get_by_role("button", name="解锁").click()
    markup = '<img src=x onerror="alert(1)"> ![a](b.png) <b>粗</b>'
    send(page, f"say {markup}")
    expect(page.locator(".answer")).to_have_text(markup)
    expect(page.locator("#status")).to_have_text("已完成")
    send(page, "say | a | b |\\n|---|---|\\n| `1` | <img src=x> |")
    expect(page.locator("td")).to_have_text(["1", "<img src=x>"])
    assert not page.locator("img").count()
    expect(page.locator("body")).to_have_css("background-color", "rgb(22, 24, 29)")


@pytest.mark.parametrize(
    ("strategy", "script", "shown"),
    [
        ("react", [call("Thought", reasoning="Easy"), call("Finish", answer="Oslo")], ["Easy"]),
        ("plan", ['{"steps": ["Recall it"]}', "Got it", "Oslo"], ["plan", "Recall it", "summary"]),
    ],
)
def test_thoughts_and_a_plans_steps_are_shown(visit, served, tmp_path, strategy, script, shown):
    with ModelServer(script) as model:
        flags = "--session", "s", "--strategy", strategy, *served_by(model)
        command("run", "Norway's capital?", *flags, cwd=tmp_path)
    page = visit(f"{served.link}&session=s")
    expect(page.locator(".answer")).to_have_text("Oslo")
    expect(page.locator(".thought p, .aside, .call")).to_have_text(shown)
