"""Sixty even-numbered cases of the Berkeley Function Calling Leaderboard (Apache-2.0).

    python benchmarks/weak_models/berkeley.py --model local:OWNER/NAME [--start 100]

pip downloads the `bfcl-eval` wheel, whose cases and answers are the leaderboard authors' work.
The check follows their rules in outline and is not their program, so scores are not comparable.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from run import MAX_TOKENS

from minimal_agents import HelloAgentsLLM

WHEEL = "bfcl-eval==2026.3.23"
KINDS = ("simple_python", "multiple", "irrelevance")
TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def download(folder):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--dest", folder, WHEEL], check=True)
    return next(Path(folder).glob("*.whl"))


def records(wheel, name):
    return [json.loads(line) for line in wheel.read(f"bfcl_eval/data/{name}.json").splitlines()]


def as_schema(part):
    if not isinstance(part, dict):
        return part
    schema = {key: as_schema(value) for key, value in part.items()}
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = TYPES.get(kind, kind)
        if kind == "any":
            del schema["type"]
    return schema


def matches(given, wanted):
    """Each key of a wanted object lists its right values. An empty one may be left out."""
    if isinstance(wanted, dict):
        return (
            isinstance(given, dict)
            and given.keys() <= wanted.keys()
            and all(
                any(matches(given[key], value) for value in values)
                if key in given
                else "" in values
                for key, values in wanted.items()
            )
        )
    if isinstance(wanted, list):
        same_size = isinstance(given, list) and len(given) == len(wanted)
        return same_size and all(map(matches, given, wanted))
    if isinstance(wanted, str) and isinstance(given, str):
        return plain(given) == plain(wanted)
    return given == wanted


def plain(text):
    return re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"')


def attempt(llm, case, truth):
    tools = [as_schema(f) | {"name": f["name"].replace(".", "_")} for f in case["function"]]
    reply = llm.complete(case["question"][0], tools)
    calls = [[call.name, call.arguments] for call in reply.tool_calls]
    wanted = [[name.replace(".", "_"), values] for call in truth for name, values in call.items()]
    return {"case": case["id"], "passed": matches(calls, wanted), "calls": calls, "wanted": wanted}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True)
    parser.add_argument("--base-url")
    parser.add_argument("--calling", default="auto")
    parser.add_argument("--wheel", help="a copy that is already downloaded")
    parser.add_argument("--start", type=int, default=0, help="the first case of each kind")
    parser.add_argument("--each", type=int, default=20, help="how many cases of each kind")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    llm = HelloAgentsLLM(
        options.model, base_url=options.base_url, calling=options.calling, max_tokens=MAX_TOKENS
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(options.wheel or download(folder)) as wheel,
    ):
        for kind in options.kinds:
            needs_call = kind != "irrelevance"
            answers = records(wheel, f"possible_answer/BFCL_v4_{kind}") if needs_call else []
            truths = {answer["id"]: answer["ground_truth"] for answer in answers}
            cases = records(wheel, f"BFCL_v4_{kind}")[options.start :]
            even = [case for case in cases if int(case["id"].rpartition("_")[2]) % 2 == 0]
            passed = []
            for case in even[: options.each]:
                outcome = attempt(llm, case, truths.get(case["id"], []))
                print(json.dumps(outcome, ensure_ascii=False), flush=True)
                passed.append(outcome["passed"])
            print(f"{kind}: {sum(passed)} of {len(passed)}", file=sys.stderr)


if __name__ == "__main__":
    main()
