"""Do each item, review it, and retry once with the feedback."""

from minimal_agents import ChecklistAgent, ScriptedLLMBackend

llm = ScriptedLLMBackend(
    [
        '{"items": ["State the opening hours"]}',
        "We open at 8:30.",
        '{"passed": false, "feedback": "Give the closing time too."}',
        "We are open from 8:30 to 19:00.",
        '{"passed": true, "feedback": ""}',
        "Open from 8:30 to 19:00.",
    ]
)
print(ChecklistAgent("checker", llm).run("Write the sign for the door"))
