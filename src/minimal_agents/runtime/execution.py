"""Runs a tool's code under a time limit."""

import asyncio
import contextvars

from ..contracts.tools import ToolErrorCode, ToolResponse
from ..tools.base import Tool
from ..tools.results import to_failure
from . import budget
from .attempt import Attempt
from .journal import Halted
from .scope import current_scope

_CLEANUP_SECONDS = 2  # for a cancelled tool to end its processes; after that it is abandoned


async def execute(attempt: Attempt, tool: Tool) -> tuple[ToolResponse, bool]:
    """The result, and whether it is unknown if the call took effect."""
    journal, context = attempt.journal, attempt.context()
    # A sub-agent watches the clock itself, step by step.
    seconds = (
        tool.timeout if attempt.delegates else budget.seconds_left(attempt.scope, tool.timeout)
    )
    variables = contextvars.copy_context()
    variables.run(current_scope.set, context.scope)
    work = journal.execute(attempt.key, tool, attempt.call.arguments, context)
    task = asyncio.create_task(work, context=variables)
    try:
        await asyncio.wait([task], timeout=seconds)
    finally:
        context.scope.halt = Halted()  # a thread that is left running takes no more steps
        context.scope.left = in_time = task.done()
        if not in_time:
            task.cancel()
            await asyncio.wait([task], timeout=_CLEANUP_SECONDS)

    if not in_time:  # a thread cannot be killed, so the call may still take effect
        message = f"{tool.name} did not finish within {seconds:.3g} seconds."
        late = ToolResponse.error(ToolErrorCode.TIMEOUT, message, retryable=True)
        return late, not attempt.repeatable
    try:
        response = task.result()
        cut_off = bool(response.error_info and response.error_info.get("cut_off"))
    except asyncio.CancelledError as error:
        journal.stop_if_cancelled()
        response, cut_off = to_failure(error), True  # something that it awaited was cancelled
    except budget.Limit as limit:
        message = f"{tool.name} was stopped at {limit.reason}."
        response, cut_off = ToolResponse.error(ToolErrorCode.EXECUTION_ERROR, message), True
    attempt.keep_notes(context)
    return response, cut_off and not attempt.repeatable
