"""Reports the trials' results as text, JSON and JUnit XML, and compares them with a baseline."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any
from xml.etree import ElementTree as xml

import msgspec

from ..contracts.errors import ConfigError
from ..contracts.tools import ToolError
from ..tools.builtin.files.disk import as_text, read_bytes

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Trial(msgspec.Struct):
    faults: list[str] = []
    answer: str = ""
    tools: list[str] = []
    tokens: int = 0
    cost: float = 0.0
    seconds: float = 0.0


class _Score(msgspec.Struct):
    name: str
    pass_rate: Annotated[float, msgspec.Meta(ge=0, le=1)]


class _Saved(msgspec.Struct):
    cases: list[_Score]


def read_baseline(path: Path) -> dict[str, float]:
    """The pass rate of each case in a saved report."""
    try:
        text, _ = as_text(read_bytes(path, str(path)), str(path))
        saved = msgspec.json.decode(text.lstrip("\ufeff"), type=_Saved)
    except (OSError, ToolError, msgspec.DecodeError, RecursionError) as error:
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise ConfigError(f"{path} is no baseline: {cause}. Write one with --save.") from None
    return {case.name: case.pass_rate for case in saved.cases}


class Report:
    def __init__(
        self,
        trials: Mapping[str, Sequence[Trial]],
        baseline: Mapping[str, float],
        seconds: float,
        skipped: Mapping[str, str],  # the reason for each case that did not run
    ) -> None:
        self._skipped = skipped
        self._trials, self._baseline, self._seconds = trials, baseline, seconds
        self._all = [trial for some in trials.values() for trial in some]
        self._rates = {name: _passed(some) / len(some) for name, some in trials.items()}
        self.failed = len(self._all) - _passed(self._all)

    def to_dict(self) -> dict[str, Any]:
        then, now = self._baseline, self._rates
        return {
            "passed": _passed(self._all),
            "failed": self.failed,
            "pass_rate": _passed(self._all) / max(len(self._all), 1),
            "skipped": [{"name": name, "reason": why} for name, why in self._skipped.items()],
            "tokens": sum(trial.tokens for trial in self._all),
            "cost": sum(trial.cost for trial in self._all),
            "seconds": self._seconds,
            "regressed": [name for name in now if now[name] < then.get(name, 0)],
            "improved": [name for name in now if now[name] > then.get(name, 1)],
            "missing": [name for name in then if name not in now and name not in self._skipped],
            "cases": [
                {"name": name, "pass_rate": now[name], "trials": msgspec.to_builtins(trials)}
                for name, trials in self._trials.items()
            ],
        }

    def lines(self) -> Iterator[str]:
        for name, trials in self._trials.items():
            score = f" ({_passed(trials)} of {len(trials)})" if len(trials) > 1 else ""
            yield f"{'ok  ' if self._rates[name] == 1 else 'FAIL'} {name}{score}"
            yield from ("    " + fault.replace("\n", "\n      ") for fault in _faults(trials))
        yield from (f"skip {name}\n    {why}" for name, why in self._skipped.items())
        facts = self.to_dict()
        for change in ("regressed", "improved"):
            for name in facts[change]:
                rates = f"from {self._baseline[name]:.0%} to {self._rates[name]:.0%}"
                yield f"{change.title()}, {rates}: {name}"
        yield from (f"Only in the baseline: {name}" for name in facts["missing"])
        cost = f", cost {facts['cost']:.4f}" if facts["cost"] else ""
        skipped = f", {len(self._skipped)} skipped" if self._skipped else ""
        yield (
            f"{facts['passed']} of {len(self._all)} passed ({facts['pass_rate']:.0%}){skipped}. "
            f"{facts['tokens']:,} tokens{cost}, {self._seconds:.1f} s."
        )

    def to_junit(self, title: str) -> str:
        failures = sum(rate < 1 for rate in self._rates.values())
        top = xml.Element("testsuites")
        suite = xml.SubElement(top, "testsuite", name=title, time=f"{self._seconds:.3f}")
        tests = len(self._trials) + len(self._skipped)
        suite.attrib |= {"tests": str(tests), "failures": str(failures), "errors": "0"}
        for name, trials in self._trials.items():
            seconds = f"{sum(trial.seconds for trial in trials):.3f}"
            case = xml.SubElement(suite, "testcase", name=name, classname=title, time=seconds)
            if faults := _faults(trials):
                xml.SubElement(case, "failure", message=faults[0]).text = "\n".join(faults)
            xml.SubElement(case, "system-out").text = "\n\n".join(t.answer for t in trials)
        for name, why in self._skipped.items():
            case = xml.SubElement(suite, "testcase", name=name, classname=title)
            xml.SubElement(case, "skipped", message=why)
        xml.indent(top)
        text = _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], xml.tostring(top, "unicode"))
        return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


def _passed(trials: Sequence[Trial]) -> int:
    return sum(not trial.faults for trial in trials)


def _faults(trials: Sequence[Trial]) -> list[str]:
    return list(dict.fromkeys(fault for trial in trials for fault in trial.faults))
