import asyncio

from minimal_agents import tool
from minimal_agents.log import views
from tests.support.scripts import call, calls, scripted


@tool(risk="read")
def look(name: str) -> str:
    """Look at a thing."""
    return f"a {name}"


@tool(risk="write")
def paint(name: str) -> str:
    """Paint a thing."""
    return f"painted {name}"


def test_a_step_joins_its_verdict_question_answer_and_result():
    both = calls(call("look", name="door"), call("paint", name="door"))
    session = scripted([both, "Done"], [look, paint], mode="ask")[0].session()
    asyncio.run(session.send("Paint it"))
    (waiting,) = runs = views.runs(session.events())
    assert waiting.ended.status == "waiting"
    assert [made.tool for made, _ in views.successful_calls(runs)] == ["look"]

    asyncio.run(session.approve())
    (run,) = views.runs(session.events())
    first, looked, painted, last = run.steps
    assert (first.request, looked.request, last.request, run.ended.text) == (1, None, 2, "Done")
    assert (looked.verdict.action, looked.question) == ("allow", None)
    assert (painted.verdict.action, painted.question.tool) == ("ask", "paint")
    assert painted.answer.seq < painted.started.seq < painted.outcome.seq == painted.last_seq
    assert painted.outcome.response.text == "painted door"


def test_a_rewound_run_is_left_out_but_its_requests_keep_their_numbers():
    session = scripted(["One", "Two", "Three"])[0].session()
    asyncio.run(session.send("1"))
    asyncio.run(session.send("2"))
    view = views.SessionView().caught_up(session.events)
    seen = view.changes(0).seq
    session.rewind()
    asyncio.run(session.send("3"))

    changes = view.caught_up(session.events).changes(seen)
    assert changes.complete
    assert changes.runs == views.runs(session.events())
    assert [(run.ended.text, run.steps[0].request) for run in changes.runs] == [
        ("One", 1),
        ("Three", 3),
    ]
