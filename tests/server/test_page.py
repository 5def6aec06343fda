"""The page, in headless Chromium. The tests share one page, and all but one share a server."""

import asyncio
import base64
import contextlib
import io
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from minimal_agents import (
    AgentConfig,
    MinimalAgent,
    PlanAndExecuteAgent,
    ReActAgent,
    ScriptedLLMBackend,
)
from minimal_agents.events import RunStarted
from minimal_agents.runtime.schedules import Schedule, add_schedule
from minimal_agents.server import markdown
from minimal_agents.stores.opening import open_store
from tests.server.page_site import Site
from tests.support.command import served_by
from tests.support.model_server import ModelServer, error
from tests.support.programs import require
from tests.support.scripts import call, calls
from tests.support.services import until
from tests.support.serving import Served

expect.set_options(timeout=30_000)
CHEAPLY = [
    "--disable-gpu",
    "--disable-software-rasterizer",  # or it imitates a graphics card
    # Each window would load pages for its address bar. This list replaces Playwright's own.
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,InitialWebUI,"
    "WebUIReloadButton,PreloadTopChromeWebUI,AimEnabled,PreconnectToSearch,MediaRouter,"
    "OptimizationHints,NetworkTimeServiceQuerying,PaintHolding",
]
PHONE = 390, 760


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    program = require(next(filter(None, map(shutil.which, names)), None), "Chromium is missing")
    with (
        sync_playwright() as driver,
        contextlib.closing(
            driver.chromium.launch(executable_path=program, args=CHEAPLY)
        ) as browser,
    ):
        yield browser


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("page") / "s.db") as site:
        yield site


@pytest.fixture
def site(shared_site):
    yield shared_site
    shared_site.reset()


@pytest.fixture(scope="module")
def shared_page(browser):
    """A new page takes new processes, which cost more than most of these tests."""
    permissions = ["clipboard-read", "clipboard-write"]
    return browser.new_context(permissions=permissions, reduced_motion="reduce").new_page()


@pytest.fixture
def visit(shared_page, site):
    """Opens the page. A script's error, or a request to anywhere else, fails the test."""
    page, faults = shared_page, []
    devtools = page.context.new_cdp_session(page)
    listeners = {
        "pageerror": lambda fault: faults.append(fault),
        "request": lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent),
    }

    def visit(session="", server=site, language="en-GB", theme="light", size=(900, 640)):
        emulated = {"userAgent": "Chromium", "acceptLanguage": language}
        devtools.send("Emulation.setUserAgentOverride", emulated)
        page.emulate_media(color_scheme=theme)
        page.set_viewport_size({"width": size[0], "height": size[1]})
        # The browser loads the page's files again only if the server or the query has changed.
        page.goto(f"{server.url}/?{language}#token={server.token}&session={session}")
        return page

    for name, listener in listeners.items():
        page.on(name, listener)
    yield visit
    for name, listener in listeners.items():
        page.remove_listener(name, listener)
    devtools.detach()
    assert not faults


def wait_for(work):
    """Playwright keeps an event loop on this thread, so a coroutine needs another."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, work).result()


def begin(site, session, text, *replies):
    site.says(*replies)
    return wait_for(site.agent.session(session).send(text))


def send(page, text, key="Enter"):
    page.fill("#message", text)
    page.press("#message", key)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def choose(page, name):
    """Press a card's button. Between a wait and a click, the card could move and refuse it."""
    button(page, name).evaluate("""async button => {
      while (button.ariaDisabled) await new Promise((done) => setTimeout(done, 20));
      button.click();
    }""")


def centre(locator):
    expect(locator).to_be_enabled()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def refund(order, cents=100):
    return call("refund", order=order, cents=cents)


# The page itself clicks on the next card at once, and times how long that card takes no click.
CLICK_ON_THE_NEXT_CARD = """next => {
  let answered;
  addEventListener("click", () => (answered = performance.now()), { once: true, capture: true });
  new MutationObserver((_, observer) => {
    if (document.querySelectorAll(".question").length !== 1) return;
    const approve = document.querySelector(`#seq-${next} .approve`);
    if (approve?.ariaDisabled) approve.click();
    else if (approve) {
      observer.disconnect();
      document.body.dataset.held = performance.now() - answered > 550;
    }
  }).observe(document.body, { attributes: true, childList: true, subtree: true });
}"""


def test_one_click_answers_one_question(site, visit):
    begin(site, "two", "refund both", calls(refund("a"), refund("b")))
    page, answers = visit("two", size=(900, 900)), []
    page.on("request", lambda sent: "/two/" in sent.url and answers.append(sent.post_data_json))
    first, second = site.agent.session("two").result.pending
    place = centre(button(page, "Approve").first)
    page.evaluate(CLICK_ON_THE_NEXT_CARD, second.seq)
    page.mouse.click(*place)
    expect(page.locator("body")).to_have_attribute("data-held", "true")
    page.mouse.move(*centre(button(page, "Approve")))
    page.mouse.down(click_count=2)  # the second half of a very slow double click
    page.mouse.up(click_count=2)
    choose(page, "Deny")
    expect(page.locator(".answer")).to_have_text("Done.")
    assert [answer["seq"] for answer in answers] == [first.seq, second.seq]
    assert site.ledger == [("a", 100)]


def test_enter_gives_no_consent_to_the_codes_own_question(site, visit):
    begin(site, "confirm", "confirm")
    page = visit("confirm")
    page.get_by_label("Your answer").fill("no, wait")
    page.keyboard.press("Enter")
    choose(page, "No, with my reply")
    expect(page.locator(".answer")).to_have_text("Approved: False")


def test_characters_without_width_are_spelt_out_on_a_card(site, visit):
    begin(site, "hidden", "refund", refund("a\u200fb\U000e0041\x85"))
    shown = visit("hidden").locator(".question dd").first
    expect(shown).to_have_text("a\\u200fb\\u{e0041}\\u0085")


def test_a_command_that_exits_with_an_error_is_marked(site, visit):
    results = call("report", lines=1), call("build", lines=1), call("build", lines=20_000)
    begin(site, "exit", "build", calls(*results))
    page = visit("exit")
    expect(page.locator(".call")).to_have_class(["call success", "call error", "call error"])
    page.get_by_role("tab", name="Timeline").click()
    expect(page.locator(".step.failed")).to_have_count(2)


def test_a_double_click_on_send_lets_the_run_go_on_and_stop_keeps_the_text(site, visit):
    site.says(site.held("First half, second half."))
    page = visit()
    expect(page).not_to_have_url(re.compile("token"))
    page.fill("#message", "go")
    place = centre(button(page, "Send"))
    page.mouse.dblclick(*place)
    expect(page.locator("#live")).to_have_text("First half,")
    assert centre(button(page, "Send")) == place
    page.mouse.click(*place)
    page.reload()
    expect(page.locator("#live")).to_have_text("First half,")
    expect(page.locator(".user")).to_have_text(["go"])

    button(page, "Stop").click()
    expect(page.locator("#status")).to_have_text("stopped")
    expect(page.locator(".said")).to_have_text(["First half,"])
    button(page, "Resume").click()
    expect(page.locator(".said")).to_have_text(["Done."])


def test_a_wait_for_the_model_and_each_retry_are_shown(site, visit):
    site.says(
        error(429, "Slow down", {"Retry-After": "0"}),
        error(503, "Overloaded", {"Retry-After": "0"}),
        site.held("Late", chunks=0),
        error(429, "Slow down", {"Retry-After": "100"}),
    )
    page = visit()
    send(page, "hi")
    retries = [
        "Attempt 1 failed (HTTP 429: Slow down).",
        "Attempt 2 failed (HTTP 503: Overloaded).",
    ]
    expect(page.locator(".retry")).to_have_text(retries)
    expect(page.locator(".doing")).to_have_text(re.compile(r"Waiting for scripted to answer[1-9]"))
    site.go.set()
    expect(page.locator(".answer")).to_have_text("Late")
    send(page, "again")
    expect(page.locator(".retry")).to_contain_text(["Slow down). Trying again in 1 min"])
    button(page, "Stop").click()
    expect(page.locator("#activity")).to_be_empty()


MARKDOWN = """\
See [the docs](https://example.com/a_b) and call f(**a, **b). **注意：**这

> quoted

3. outer
   - inner

````md
```py
x = 1
```
````

| a | b |
|---|--:|
| `1` | <img src=x onerror="alert(1)"> |

<script>alert(1)</script>

![a cat](https://example.com/cat.png) [bad](javascript:alert(1)) [here](#token=x)

[https://bank.example](https://bank.example@other.example/) <https://example.com>
"""


def test_an_answer_that_is_a_long_number_keeps_its_first_digits(site, visit):
    begin(site, "number", "add", "11737.")
    room = "list => parseFloat(getComputedStyle(list).paddingLeft)"
    assert visit("number").locator(".answer ol").evaluate(room) > 6 * 7  # pixels


def test_an_answer_is_commonmark_and_never_markup(site, visit, monkeypatch):
    begin(site, "prose", "explain", MARKDOWN + "\n" + "*a **b " * 300 + "deep" + " b** a*" * 300)
    page = visit("prose")
    answer = page.locator(".answer")
    expect(answer.locator("p").first).to_have_text("See the docs and call f(**a, **b). 注意：这")
    expect(answer.locator("strong").first).to_have_text("注意：")
    expect(answer.locator("blockquote")).to_have_text("quoted")
    expect(answer.locator("ol[start='3'] > li > ul > li")).to_have_text("inner")
    expect(answer.locator("td")).to_have_text(["1", '<img src=x onerror="alert(1)">'])
    for text in ("<script>alert(1)</script>", "a cat [bad](javascript:alert(1)) here", "b deep b"):
        expect(answer).to_contain_text(text)
    shown = "all => all.map(a => [a.href, getComputedStyle(a, '::after').content])"
    assert answer.locator("a").evaluate_all(shown) == [
        ["https://example.com/a_b", '"(example.com)"'],
        ["https://example.com/cat.png", '"(example.com)"'],
        ["https://bank.example@other.example/", '"(other.example)"'],
        ["https://example.com/", "none"],
    ]
    assert not answer.locator("img, script").count()
    button(answer, "Copy").click()
    expect(button(answer, "Copy")).to_have_attribute("data-said", "Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "```py\nx = 1\n```"
    monkeypatch.setattr(markdown, "_MAX_SECONDS", 0.05)
    site.says("[" * 199_000)
    send(page, "too hard to parse")
    expect(page.locator(".answer").nth(1).locator("pre")).to_be_attached()


def test_a_message_during_a_run_steers_it_or_is_queued(site, visit):
    site.says(site.held(call("report", lines=1)), "Steered.", "Next.")
    page = visit()
    send(page, "first")
    expect(button(page, "Queue")).to_be_visible()
    send(page, "later", "Alt+Enter")
    send(page, "instead")
    waiting = [re.compile("laterQueued"), re.compile("insteadSteering")]
    expect(page.locator("#queued .sent")).to_have_text(waiting)
    site.go.set()
    expect(page.locator(".user, .answer")).to_have_text(
        ["first", "instead", "Steered.", "later", "Next."]
    )
    expect(page.locator("#queued")).to_be_empty()


def test_each_session_has_its_draft_and_a_message_that_fails_comes_back(site, visit):
    begin(site, "d1", "draft one")
    begin(site, "d2", "draft two")
    page = visit("d1")
    page.fill("#message", "for one")
    page.get_by_role("link", name="draft two").click()
    expect(page.locator("#message")).to_have_value("")
    page.fill("#message", "for two")
    page.reload()
    expect(page.locator("#message")).to_have_value("for two")
    page.get_by_role("link", name="draft one").click()
    expect(page.locator("#message")).to_have_value("for one")

    page.route("**/input", lambda route: (route.fetch(), route.abort()), times=1)  # a lost reply
    page.press("#message", "Enter")
    expect(page.locator("#notice")).to_contain_text("does not answer")
    expect(page.locator("#message")).to_have_value("for one")
    page.press("#message", "Enter")
    send(page, "last")
    expect(page.locator("#turns .user")).to_have_text(["draft one", "for one", "last"])


def test_a_long_result_is_shown_whole_on_demand(site, visit):
    begin(site, "long", "report", call("report", lines=4000))
    page = visit("long")
    page.locator(".call summary").click()
    result = page.locator(".call pre")
    assert "line 00000000002000" not in result.text_content()
    button(page, "Show the whole result").click()
    expect(result).to_contain_text("line 00000000002000")
    assert len(result.text_content()) == 79_999


def test_seven_tabs_work_and_fetch_only_changes(site, visit):
    begin(site, "tabs", "one", "One.", "Two.")
    first = visit("tabs")
    # The tabs are read through the first, since Playwright's own script is dear in each new one.
    first.evaluate("void (tabs = [window, ...[1, 2, 3, 4, 5, 6].map(() => open(location.href))])")

    def all_show(*answers):
        shown = "[...tab.document.querySelectorAll('.answer')].map(one => one.textContent).join()"
        until(lambda: first.evaluate(f"tabs.map(tab => {shown})") == [",".join(answers)] * 7)

    all_show("One.")
    with first.expect_response(lambda r: "since" in r.url and r.json()["changes"]["runs"]) as got:
        first.evaluate("tabs[6].message.value = 'two'")
        first.evaluate("tabs[6].message.dispatchEvent(new Event('input')); tabs[6].send.click()")
    assert [run["key"] for run in got.value.json()["changes"]["runs"]] == ["2"]
    all_show("One.", "Two.")
    first.evaluate("tabs.slice(1).forEach(tab => tab.close())")
    site.agent.session("tabs").rewind()
    expect(first.locator(".answer")).to_have_text(["One."])


def test_a_steps_details_stay_put_and_in_view(site, visit):
    many = calls(*(call("report", lines=number) for number in range(1, 300)))
    many["usage"] = {"prompt_tokens": 10}
    config = AgentConfig(max_tool_calls=1000)
    maker = MinimalAgent(
        "shop", ScriptedLLMBackend([many, "ok"]), tools=site.tools, store=site.store, config=config
    )
    wait_for(maker.session("steps").send("many"))
    site.says(site.held(call("report", lines=1)))
    page = visit("steps")
    send(page, "more")
    page.get_by_role("tab", name="Timeline").click()
    expect(page.locator(".step")).to_have_count(303)  # with the two checks
    page.locator(".column").first.click()
    expect(page.locator(".step[aria-expanded=true]")).to_be_in_viewport()
    expect(page.locator(".detail")).to_be_in_viewport(ratio=1)

    page.locator(".step.model").last.click()
    page.locator(".detail .events summary").click()
    request = page.locator(".detail pre").first
    expect(request).to_contain_text('"messages"')
    request.evaluate("box => box.scrollTop = 200")
    top = page.locator(".step[aria-expanded=true]").bounding_box()["y"]
    site.go.set()
    expect(page.locator("#status")).to_have_text("done")
    expect(page.locator(".detail .events[open]")).to_contain_text("model_answered")
    assert request.evaluate("box => box.scrollTop") == 200
    assert page.locator(".step[aria-expanded=true]").bounding_box()["y"] == top


def test_a_deleted_or_unknown_session_says_so_and_is_not_polled(site, visit):
    begin(site, "gone", "soon gone")
    page = visit("gone")
    expect(page.locator(".answer")).to_be_visible()
    site.agent.session("gone").delete()
    expect(page.get_by_role("alert")).to_contain_text("This session was deleted.")
    visit("never")
    expect(page.get_by_role("alert")).to_contain_text("There is no such session.")
    expect(page.locator("#composer")).to_be_hidden()
    polls = []
    page.on("request", lambda sent: "id=never" in sent.url and polls.append(sent))
    with page.expect_request("**/page/sessions?*"):  # the list is read less often than a session
        expect(page.locator("#sessions a").first).to_be_visible()
    assert not polls


def test_a_chinese_browser_gets_chinese_cards(site, visit):
    begin(site, "zh", "退款", refund("甲"), call("ship", order="乙"), call("ship", order="乙"))
    page = visit(language="zh-CN", theme="dark")
    page.goto(f"{site.url}/?zh-CN#token=wrong&session=zh")
    page.get_by_label("令牌").fill("page-secret")
    button(page, "解锁").click()
    card = page.locator(".question")
    expect(card).to_contain_text("允许运行 refund 吗？")
    assert re.findall("[a-z]+", card.inner_text(), re.I) == ["refund", "order", "cents"]
    choose(page, "批准")
    expect(card).to_contain_text("ship 是否已经生效？")
    assert re.findall("[a-z]+", card.inner_text(), re.I) == ["ship", "order"]
    choose(page, "跳过")
    expect(page.locator("#status")).to_have_text("已完成")
    expect(page.locator("body")).to_have_css("background-color", "rgb(22, 24, 29)")


def test_a_request_is_labelled_as_rebuilt_and_a_step_can_be_forked(site, visit):
    begin(site, "exact", "look", call("report", lines=2))
    page = visit("exact")
    page.get_by_role("tab", name="Timeline").click()
    expect(page.locator(".step .tag")).to_have_text(["pass", "call tools", "allow", "finish"])
    page.locator(".step.model").last.click()
    part = page.locator(".detail section", has_text="Request, rebuilt from the log")
    shown, sent = json.loads(part.locator("pre").text_content()), site.model.requests[-1]
    assert [m["content"] for m in shown["messages"]] == [m["content"] for m in sent["messages"]]
    assert shown["tools"] == sent["tools"]
    page.locator(".step.model").first.click()
    button(page, "Fork from here").click()
    button(page, "Resume").click()
    expect(page.locator(".origin, .answer")).to_have_text(["Forked from exact", "Done."])


def test_a_link_opens_at_the_approval_and_the_keyboard_edits_it(site, visit):
    begin(site, "keys", "history", "line\n\n" * 80)
    big = 2**53 + 1
    begin(site, "keys", "refund", calls(*(refund(f"o{n}", big) for n in range(6))))
    third = site.agent.session("keys").result.pending[2]
    expect(visit(f"keys&seq={third.seq}").locator(".question:focus")).to_contain_text("o2")
    page = visit("keys")
    card, press = page.locator(".question").first, page.keyboard.press
    expect(card).to_be_focused()
    expect(card).to_be_in_viewport(ratio=0.99)
    expect(card).to_contain_text(str(big))

    def use(name):
        for _ in range(8):
            if page.evaluate("document.activeElement.textContent") != name:
                press("Tab")
        expect(card.get_by_role("button", name=name)).to_be_enabled()
        press("Enter")

    use("Edit")
    press("Tab")
    press("Control+a")
    page.keyboard.type("lots")
    use("Approve with changes")
    expect(card.get_by_role("alert")).to_have_text("cents is not valid JSON.")
    card.get_by_label("cents").fill(str(big + 2))
    use("Approve with changes")
    expect(page.locator(".call.success")).to_contain_text("approved with changes")
    assert site.ledger == [("o0", big + 2)]

    send(page, "never mind")
    expect(page.locator("#status")).to_have_text("done")
    assert len(site.ledger) == 1
    press("Control+k")
    page.keyboard.type("history")
    expect(page.locator("#sessions a")).to_have_count(1)
    for key in ["Tab"] * 5 + ["Enter", "Tab", "Tab", "ArrowDown", "Enter"]:
        press(key)
    expect(page.locator(".detail header")).to_contain_text("Step 2.1")
    press("Escape")
    expect(page.locator(".step", has_text="2.1")).to_be_focused()
    page.get_by_label("Search sessions").clear()


def test_one_card_lists_all_the_writes_of_a_script(site, visit):
    code = "for n in range(1, 31):\n    refund(f'o{n}', n)"
    begin(site, "script", "refund all", call("run_code", code=code))
    page = visit("script")
    listed = [f'refund order="o{n}", cents={n}' for n in range(1, 31)]
    expect(page.locator(".question li")).to_have_text(listed)
    expect(page.locator(".remark")).to_contain_text("cents is 1 to 30, and sums to 465")
    choose(page, "Approve all 30")
    expect(page.locator(".answer")).to_have_text("Done.")
    expect(page.locator(".folded")).to_contain_text("27 earlier calls")
    assert len(site.ledger) == 30


def test_a_person_says_that_a_call_happened(site, visit):
    begin(site, "ship", "ship", call("ship", order="7"), call("ship", order="7"))
    page = visit("ship")
    page.get_by_label("Its result").fill("tracking 42")
    choose(page, "It happened")
    expect(page.locator(".answer")).to_have_text("Done.")
    assert site.ledger == ["7"]
    assert "tracking 42" in site.model.requests[-1]["messages"][-1]["content"]


def test_a_signal_and_a_timer_are_shown(site, visit):
    begin(site, "order", "order")
    page = visit("order")
    expect(page.locator(".wait header")).to_have_text(re.compile("signal “paid”(1 h 5.*|2 h) left"))
    expect(page.locator("#status")).to_have_text("waiting")
    page.get_by_label("Its value").fill('{"days": 2.5}')
    choose(page, "Send the signal")
    expect(page.locator(".wait header")).to_have_text(re.compile("Goes on at .*2 d 1[12] h left"))
    expect(page.locator(".aside")).to_have_text("Got the signal “paid”")


def test_a_phones_photo_and_a_text_file_reach_the_model(site, visit, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # it was taken upright
    Image.new("RGB", (4032, 3024), "red").save(photo := io.BytesIO(), "JPEG", exif=exif)

    def attach(name, data):
        (tmp_path / name).write_bytes(data)
        page.set_input_files("#files", tmp_path / name)
        expect(page.locator("#composer .chip")).to_have_text(name)
        button(page, "Send").click()

    page = visit(size=PHONE)
    attach("photo.jpg", photo.getvalue() + bytes(12 * 2**20))  # more than an image may have
    expect(page.locator(".answer")).to_have_count(1)
    expect(page.locator(".sent img")).to_be_visible()
    url = site.model.requests[0]["messages"][-1]["content"][-1]["image_url"]["url"]
    assert Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size == (1536, 2048)
    attach("notes.txt", b"buy oak")
    expect(page.locator(".answer")).to_have_count(2)
    expect(page.locator(".sent .chip")).to_have_text("notes.txt")
    assert "notes.txt]\nbuy oak" in site.model.requests[1]["messages"][-1]["content"]
    attach("a.zip", bytes(range(256)))
    expect(page.locator("#notice")).to_contain_text("has no workspace")
    expect(page.locator("#composer .chip")).to_have_text("a.zip")


def test_background_calls_handoffs_and_checks_are_shown(site, visit):
    handoff = call("transfer_to_billing")
    site.says(call("close_account", user="u1"), handoff, "Card 4242.", "Soon.", "It is closed.")
    page = visit()
    send(page, "a poem")
    expect(page.locator("#status")).to_have_text("refused by a check")
    send(page, "close it")
    expect(page.locator(".said")).to_have_text(["I can only help with orders.", "Soon."])
    expect(page.locator(".aside")).to_contain_text(["billing", "no_card sent an answer back"])
    page.locator(".background", has_text="waiting for you").click()
    choose(page, "Approve")
    page.get_by_role("link", name="A background call of").click()
    expect(page.locator(".answer").last).to_have_text("It is closed.")
    expect(page.locator(".user, .notice summary")).to_have_text(
        ["a poem", "close it", "News from background work"]
    )
    expect(page.locator(".background")).to_have_count(0)


def test_a_run_whose_process_died_is_not_shown_as_running(site, visit):
    store = open_store(site.store)
    store.acquire("died")
    store.append("died", [RunStarted("elsewhere", "task", seq=1, time=1.0, step="1")])
    page = visit("died")
    expect(page.locator("#status")).to_have_text("running")
    store.release("died")
    expect(page.locator("#status")).to_have_text("interrupted")
    expect(page.locator("#activity")).to_be_empty()


def test_schedules_are_listed_with_what_became_of_them(site, visit):
    store = open_store(site.store)
    last = Schedule(
        "report", "0 9 1 1 *", "UTC", "Write the report", 60, agent_name="shop", last=60
    )
    begin(site, last.session_of(60), last.task, "Sales are up.")
    add_schedule(store, last)
    add_schedule(store, Schedule("stray", "0 9 1 1 *", "UTC", "Tidy up", 60, agent_name="absent"))
    page = visit()
    page.get_by_role("link", name="Schedules").click()
    report, stray = page.locator(".schedule").first, page.locator(".schedule").last
    expect(report).to_have_text(re.compile("Write the reportNext.*Last.*doneSales are up.$"))
    expect(stray).to_contain_text("Nothing runs this schedule.")
    report.get_by_role("link").click()
    expect(page.locator(".answer")).to_have_text("Sales are up.")


def test_thoughts_and_a_plans_steps_are_shown(site, visit):
    react = [call("Thought", reasoning="Easy"), call("Finish", answer="Oslo")]
    plan = ['{"steps": ["Recall it"]}', "Got it", "Oslo"]
    for kind, script, shown in [
        (ReActAgent, react, ["Easy"]),
        (PlanAndExecuteAgent, plan, ["plan", "Recall it", "summary"]),
    ]:
        agent = kind("other", ScriptedLLMBackend(script), store=site.store)
        wait_for(agent.session(kind.__name__).send("Norway's capital?"))
        page = visit(kind.__name__)
        expect(page.locator(".thought p, .aside, .call, .said")).to_have_text([*shown, "Oslo"])
        expect(page.locator("#notice")).to_contain_text("can only be read here")


def test_the_commands_own_tools_and_a_restart(visit, tmp_path):
    def todo(*statuses):
        return call("todo", items=[{"text": f"Part {s}", "status": s} for s in statuses])

    script = [
        todo("in_progress", "pending"),
        call("ask_user", question="Which wood?", options=["Ash", "Oak"]),
        call("ask_user", question="How much?"),
        call("write_file", path="out.txt", content="oak"),
        call("run_command", command="echo sawing; until rm sawn 2>&-; do sleep 0.1; done"),
        call("run_command", command="until rm stop; do sleep 0.1; done", background=True),
        todo("done", "done"),
        "Written.",
    ]
    flags = "--no-sandbox", "--menu", "full"
    with ModelServer(script) as model, Served(*served_by(model), *flags, cwd=tmp_path) as served:
        page = visit(server=served)
        page.set_input_files("#files", {"name": "a.bin", "mimeType": "a/b", "buffer": b"\0\1"})
        send(page, "build")
        expect(page.locator("#todo summary")).to_have_text("To-do: 0 of 2 donePart in_progress")
        assert (tmp_path / "attachments/a.bin").read_bytes() == b"\0\1"
        assert model.requests[0]["messages"][-1]["content"].endswith("attachments/a.bin]")
        page.fill("#message", "typed before")
        choose(page, "Oak")
        expect(page.locator(".question")).to_contain_text("How much?")
        page.press("#message", "Enter")
        expect(page.locator("#notice")).to_contain_text("asked a question while you wrote")
        send(page, "a little")
        expect(page.locator(".question .added")).to_have_text("+oak")
        served.restart()
        choose(page, "Approve")
        expect(page.locator(".preview")).to_contain_text("$ echo sawing")
        choose(page, "Approve")
        expect(page.locator("#activity")).to_contain_text("sawingRunning run_command")
        (tmp_path / "sawn").touch()
        expect(page.locator(".warning").first).to_contain_text("keeps running in the background")
        choose(page, "Approve")
        expect(page.locator(".said, .user")).to_contain_text(
            ["build", "Which wood?", "Oak", "How much?", "a little", "Written."]
        )
        expect(page.locator(".todo [data-status=done]")).to_have_count(2)
        assert (tmp_path / "out.txt").read_text() == "oak"
        expect(page.locator(".job")).to_have_text(re.compile(r"^Job 1 \(until.*is running.$"))
        (tmp_path / "stop").touch()
        expect(page.locator(".job")).to_have_text([re.compile("^Job 1.*ended with exit code 0.$")])


# This comes last, since a full list makes each later test dearer.
def test_every_session_of_hundreds_can_be_found_also_on_a_phone(site, visit):
    script = ["The lantern is GREEN."] + ["ok"] * 300
    maker = MinimalAgent("shop", ScriptedLLMBackend(script), store=site.store)

    async def fill():
        for number in range(301):
            await maker.session(f"n{number}").send(f"Task {number}.")

    wait_for(fill())
    maker.session("n0").fork(id="branch")
    begin(site, "asks", "needs a person", refund("a"))
    begin(site, "sleeps", "order")
    page = visit(size=PHONE)
    expect(page.locator("nav")).to_be_hidden()
    button(page, "Sessions").click()
    titles = page.locator("#sessions .title")
    for shown in range(50, 301, 50):
        expect(titles).to_have_count(shown)
        button(page, "Show older sessions").dispatch_event("click")
    expect(titles).to_have_count(len(site.agent.sessions(limit=1000)))
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    page.get_by_role("button", name="Waiting for me").click()
    expect(titles).to_have_text(["needs a person"])
    button(page, "All").click()
    page.get_by_label("Search sessions").fill("green lantern")
    expect(titles).to_have_text(["Task 0.", "Task 0."])
    page.locator("#sessions a", has=page.locator(".forked")).click()
    expect(page.locator("nav")).to_be_hidden()
    page.get_by_role("link", name="Forked from n0").click()
    expect(page).to_have_url(re.compile("session=n0$"))
    button(page, "Sessions").click()
    page.get_by_label("Search sessions").clear()
