"""A session's workflow, holding only ids. Temporal replays it: change it with `patched()`."""

import asyncio
import contextlib
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

HEARTBEAT_SECONDS = 10  # of silence, after which another worker is tried

_ADVANCES = 100  # before it continues as new
_LOOK_AGAIN = timedelta(days=1)  # a person may have answered without telling Temporal
_ACTIVITY: dict[str, Any] = {
    "start_to_close_timeout": timedelta(days=30),
    "heartbeat_timeout": timedelta(seconds=HEARTBEAT_SECONDS),
    "retry_policy": RetryPolicy(maximum_interval=timedelta(seconds=5)),
    "cancellation_type": workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
}


@workflow.defn(name="minimal-agents-session")
class SessionWorkflow:
    def __init__(self) -> None:
        self._woken = False
        self._to_cancel = 0  # the last event that the cancelling client saw

    @workflow.signal
    def wake(self) -> None:
        self._woken = True

    @workflow.signal
    def cancel(self, seen: int) -> None:
        self._woken, self._to_cancel = True, seen

    @workflow.run
    async def run(self, session: str) -> None:
        advances = 0
        while advances < _ADVANCES or self._to_cancel:
            advances, self._woken = advances + 1, False
            if seen := self._to_cancel:
                self._to_cancel = 0
                await workflow.execute_activity("cancel", args=[session, seen], **_ACTIVITY)
            if waits := await self._advance(session):
                timeout = _LOOK_AGAIN if waits is True else timedelta(seconds=waits)
                with contextlib.suppress(asyncio.TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=timeout)
            elif not self._woken:
                return
        workflow.continue_as_new(session)

    async def _advance(self, session: str) -> bool | float:
        """Return whether the run now waits, or the seconds until it is due."""
        activity = workflow.start_activity("advance", session, **_ACTIVITY)
        await workflow.wait_condition(lambda: activity.done() or bool(self._to_cancel))
        if not activity.done():
            activity.cancel()
            await workflow.wait_condition(activity.done)
        if self._to_cancel and (
            activity.cancelled() or isinstance(activity.exception(), ActivityError)
        ):
            return False
        waits: bool | float = await activity
        return waits
