"""A Temporal worker for both agents. Start as many as you like."""

import asyncio

from agents import follow_up, support

from minimal_agents.temporal import Workers


async def main() -> None:
    await asyncio.gather(Workers(support).work(), Workers(follow_up).work())


asyncio.run(main())
