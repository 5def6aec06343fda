"""What happened in the world outlasts a rewind: effects, idempotency keys and money spent."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..contracts import events as ev
from ..contracts.messages import LLMResponse, Usage

Keyed = ev.RunStarted | ev.RunResumed | ev.Steered | ev.WaitEnded


@dataclass
class Outlasting:
    """These facts, read from every event of a log, the rewound ones included."""

    unknown_effects: dict[str, str] = field(default_factory=dict)  # as in `State`
    keyed: list[tuple[Keyed, int]] = field(default_factory=list)
    spent: dict[int, Usage] = field(default_factory=lambda: defaultdict(Usage))  # by a run's seq
    total: Usage = field(default_factory=Usage)  # since the session was last forked


def outlasting(events: Sequence[ev.Event]) -> Outlasting:
    facts, runs, starts = Outlasting(), [0], dict[str, list[ev.ToolStarted]]()
    unknown, settled = facts.unknown_effects, list[tuple[int, str, str]]()
    for event in events:
        match event:
            case ev.RunStarted() | ev.RunResumed() | ev.Steered() | ev.WaitEnded():
                runs += [event.seq] if isinstance(event, ev.RunStarted) else []
                facts.keyed += [(event, runs[-1])] if event.key else []
                if notice := getattr(event, "notice", None):
                    unknown |= dict.fromkeys(notice.unknown_effects, "")
            case ev.ModelAnswered(response=LLMResponse(usage=usage)) | ev.UsageAdded(usage=usage):
                facts.spent[runs[-1]] += usage
                facts.total += usage
            case ev.Forked():
                facts.total = Usage()
            case ev.ToolStarted() if event.effect:
                starts.setdefault(event.step, []).append(event)
                unknown[event.effect] = event.attempt
            case ev.ToolFinished() if not event.unknown:
                if event.resolved_effect in unknown:
                    settled.append(
                        (event.seq, event.resolved_effect, unknown.pop(event.resolved_effect))
                    )
                for start in starts.get(event.step, [])[-1:]:
                    unknown.pop(start.effect, None)
            case ev.Rewound():  # step keys are used again afterwards, for other calls
                runs = [seq for seq in runs if seq <= event.to]
                starts = {
                    key: [s for s in some if s.seq <= event.to] for key, some in starts.items()
                }
                while settled and settled[-1][0] > event.to:  # the model no longer knows the result
                    unknown.setdefault(*settled.pop()[1:])
                for effect in event.undone:
                    unknown.pop(effect, None)
                for effect in event.not_undone:
                    unknown.setdefault(effect, "")
    return facts
