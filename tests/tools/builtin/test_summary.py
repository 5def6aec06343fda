import pytest

from minimal_agents.tools.builtin import summary_tool
from minimal_agents.tools.direct import DirectContext
from tests.support.scripts import call, results, scripted


class Scripted(DirectContext):
    def __init__(self, answer):
        super().__init__()
        self.answer, self.prompts = answer, []

    def artifact(self, name):
        return "Oslo sold 12.\n" * 1000 if name == "result-1" else None

    async def ask(self, prompt):
        self.prompts.append(prompt)
        return self.answer


@pytest.mark.parametrize(
    ("data", "answer", "added"),
    [
        ("The Oslo shop sold 1200.0 kites.", "Oslo: 1,200.", ""),
        ("Oslo sold 12. Bergen sold 2.", "Oslo sold 12.", "\nAlso in the data: Bergen sold 2."),
        ([["华东", 3], ["华北", 3]], "华东有3单", '\nAlso in the data: ["华北", 3]]'),
        ("Oslo sold 12.", "Oslo sold 12 of 40.", "\nNot in the data, so check: 40"),
    ],
)
async def test_numbers_and_names_are_checked(data, answer, added):
    response = await summary_tool().execute_call({"data": data}, Scripted(answer))
    assert response.text == answer + added


async def test_an_artifact_is_summarised_in_fenced_parts():
    context = Scripted("Oslo sold 12.")
    await summary_tool().execute_call({"data": "result-1"}, context)
    assert [prompt.count("\n<data-") for prompt in context.prompts] == [2, 2]
    assert "".join(context.prompts).count("Oslo") == 1000


@pytest.mark.parametrize("data", ["", "result-2", "a " * 40_000], ids=["empty", "unknown", "long"])
async def test_unusable_data_costs_no_model_call(data):
    context = Scripted("x")
    assert not (await summary_tool().execute_call({"data": data}, context)).ok
    assert context.prompts == []


async def test_in_a_run_the_model_call_is_logged_and_has_no_tools():
    replies = [call("generate_summary", data="Oslo sold 12."), "Oslo: 12.", "Done."]
    agent, backend = scripted(replies, [summary_tool()])
    await (session := agent.session("s")).send("Summarise.")
    assert results(backend)[0]["text"] == "Oslo: 12."
    assert not backend.calls[1]["tools"]
    assert sum(type(event).__name__ == "ModelAsked" for event in session.events()) == 3
