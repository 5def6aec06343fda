"""The agents of a shop's support desk. The same objects serve every tenant."""

import os
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from pydantic import PositiveInt

from minimal_agents import AgentBase, MinimalAgent, Refuse, Run, tool
from minimal_agents.tools import ToolContext

MODEL, STORE = os.environ["SUPPORT_MODEL"], os.environ.get("SUPPORT_STORE", "support.db")


class Shop:
    """Stands in for a tenant's payment and mail services. Each effect is a line in a file."""

    def __init__(self, who: Mapping[str, Any]) -> None:
        self.tenant, self.user = who["tenant"], who["user"]

    def record(self, effect: str) -> None:
        with open(f"{self.tenant}.log", "a", encoding="utf-8") as file:
            print(f"{self.user}: {effect}", file=file)


@tool(confirm=lambda cents: cents > 5000, background=True)
def refund(order: int, cents: PositiveInt, context: ToolContext) -> str:
    """Refund an order. A manager decides on more than 50 euros."""
    context.deps.record(f"refunded {cents} cents for order {order}")
    return f"Refunded {cents} cents."


def mail(text: str, context: ToolContext) -> None:
    """Send the customer an email."""
    context.deps.record(f"mailed {text!r}")


@tool(idempotent=True)
async def track(order: int, context: ToolContext) -> str:
    """Have the customer emailed three days after an order is delivered."""
    who = context.metadata
    session = follow_up.session(order_id(who["tenant"], who["user"], order), metadata=who)
    await session.start(f"order {order}", idempotency_key="once")
    return "The order is tracked."


def order_id(tenant: str, user: str, order: int) -> str:
    return f"{tenant}:{user}:order-{order}"


def no_card_number(text: str) -> None:
    if re.search(r"(\d[ -]?){15}\d", text):
        raise Refuse("Please do not send card numbers. We never need them.")


class FollowUp(AgentBase):
    """Each order has a session of its own, so the chat does not wait with it."""

    async def solve(self, run: Run, task: str) -> None:
        place = await run.wait("delivered")
        await run.sleep(timedelta(days=3))
        text = await run.ask(f"Write a short email that asks if {task}, left at {place}, is fine.")
        await run.call(mail, {"text": text})


follow_up = FollowUp("follow-up", MODEL, store=STORE, deps=Shop)
billing = MinimalAgent(
    "billing",
    MODEL,
    system_prompt=lambda who: f"You handle refunds for {who['tenant']}.",
    tools=[refund],
)
support = MinimalAgent(
    "support",
    MODEL,
    system_prompt=lambda who: f"You help the customers of {who['tenant']}.",
    tools=[track, billing.as_handoff("Hand over any request for a refund.")],
    check_input=[no_card_number],
    store=STORE,
    deps=Shop,
)
