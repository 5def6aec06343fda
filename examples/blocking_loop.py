"""The whole agent loop, written out in the blocking style. It is still logged and resumable."""

from minimal_agents import AgentBase, ScriptedLLMBackend
from minimal_agents.tools.builtin import CalculatorTool


class ByHand(AgentBase):
    def run(self, input_text: str) -> str:
        messages = self._build_messages(input_text)
        while True:
            reply = self.llm.complete(messages, tools=self.tool_registry.to_openai_tools())
            if not reply.tool_calls:
                return reply.content
            messages.append(reply.to_message().to_dict())
            for call in reply.tool_calls:
                result = self._execute_tool_call(call.name, call.arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


llm = ScriptedLLMBackend(
    [{"tool_calls": [{"name": "calculator", "arguments": {"expression": "2+3"}}]}, "It is 5."]
)
print(ByHand("student", llm, tools=[CalculatorTool()]).run("What is 2 + 3?"))
