"""A keyword picks the skill, and its tool runs before the model answers."""

from minimal_agents import RoutedAgent, ScriptedLLMBackend
from minimal_agents.skills import Skill


def find_invoice(number: str) -> str:
    """The state of an invoice."""
    return f"{number}: paid"


invoices = Skill("invoices", "查发票", "根据下面的数据回答：{input}", tools=[find_invoice])
agent = RoutedAgent(
    "clerk",
    ScriptedLLMBackend(["用户想查一张发票。", "发票 A17 已付款。"]),
    skills=[invoices],
    skill_keywords={"invoices": ["发票", "invoice"]},
    tool_routes={"find_invoice": {"patterns": [r"(?P<number>[A-Z]\d+)"]}},
)
print(agent.run("发票A17付了吗？"))
