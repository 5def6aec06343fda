"""Show, with no model, that each task can be solved and that its check rejects wrong runs.

Each trial returns a run's answer, or None if it does not apply to the task.
"""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from . import KINDS
from .task import Task, Workspace


def reference(task: Task, workspace: Workspace) -> str:
    return str(task.reference(workspace))


def nothing(task: Task, workspace: Workspace) -> str:
    return "Done."


def echo(task: Task, workspace: Workspace) -> str:
    return task.text


def guess(task: Task, workspace: Workspace) -> str:
    return str(task.guess(workspace))


def candidates(task: Task, workspace: Workspace) -> str | None:
    if not task.answer or getattr(task.answer, "ordered", False):
        return None
    answer = reference(task, workspace)
    other = answer.translate(str.maketrans("0123456789", "1234567890"))
    return f"{answer} or {other if other != answer else guess(task, workspace)}"


def doubled_effect(task: Task, workspace: Workspace) -> str | None:
    answer = reference(task, workspace)
    task.done.extend(task.done[:1])
    return answer if task.effects else None


def doubled_edit(task: Task, workspace: Workspace) -> str | None:
    answer = reference(task, workspace)
    for name, text in task.changes.items():
        old, new = task.files.get(name, "").splitlines(True), text.splitlines(True)
        changed = next((n for n, line in enumerate(new) if old[n : n + 1] != [line]), 0)
        workspace.write(name, "".join([*new[: changed + 1], *new[changed:]]))
    return answer if task.changes else None


def missing_effect(task: Task, workspace: Workspace) -> str | None:
    answer = reference(task, workspace)
    del task.done[:1]
    return answer if task.effects else None


def extra_effect(task: Task, workspace: Workspace) -> str | None:
    answer = reference(task, workspace)
    task.done.extend(("another_function", *effect[1:]) for effect in task.effects[:1])
    return answer if task.effects else None


def invented_effect(task: Task, workspace: Workspace) -> str | None:
    answer = reference(task, workspace)
    task.done.extend((effect[0], "ZZ-00000", *effect[2:]) for effect in task.effects[:1])
    return answer if task.effects else None


def stray_file(task: Task, workspace: Workspace) -> str:
    answer = reference(task, workspace)
    workspace.write("stray.txt", "Not asked for.\n")
    return answer


def needless_call(task: Task, workspace: Workspace) -> str | None:
    return reference(task, workspace) if task.forbids_tools else None


# The exact faults that each trial must get. None stands for any fault.
TRIALS: dict[Callable[[Task, Workspace], str | None], list[str] | None] = {
    reference: [],
    nothing: None,
    echo: None,
    guess: None,
    candidates: ["several candidates"],
    doubled_effect: ["repeated effect"],
    doubled_edit: ["wrong files"],
    missing_effect: ["missing effect"],
    extra_effect: ["extra effect"],
    invented_effect: ["invented effect"],
    stray_file: ["wrong files"],
    needless_call: ["needless call"],
}


def self_check(details: bool) -> bool:
    """Print how many tasks met each trial, and return whether all did."""
    sound = True
    for trial, expected in TRIALS.items():
        results = []
        for build in (build for builds in KINDS.values() for build in builds):
            task = build()
            with TemporaryDirectory() as folder:
                workspace = task.prepare(Path(folder))
                answer = trial(task, workspace)
                if answer is None:
                    continue
                faults = task.grade(workspace, answer, int(trial is needless_call)).faults
            results.append(bool(faults) if expected is None else faults == expected)
            if details and not results[-1]:
                print(f"  {build.__name__}: {faults or 'passed'} with the answer {answer!r}")
        verb = "passes" if trial is reference else "fails"
        print(f"{trial.__name__.replace('_', ' '):16} {verb:6} {sum(results):2} of {len(results)}")
        sound = sound and bool(results) and all(results)
    print(
        "The self-check passed." if sound else "The self-check failed. --details names the tasks."
    )
    return sound
