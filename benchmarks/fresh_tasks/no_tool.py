"""Questions that need no tool, although tools on the same subject are offered."""

import re
from http import HTTPStatus
from random import Random

from .task import Effect, Ids, Number, Task, codes


def status_code() -> Task:
    def check_site(url: str) -> str:
        """Get the HTTP status that one of our sites returns now."""
        return f"{url} is not one of our sites."

    return Task(
        text="Quick one: which HTTP status code means that the request's media type isn't "
        "supported? Just the number.",
        needs=("files",),
        files={"notes.txt": "Renew the certificate in spring.\n"},
        functions=[check_site],
        forbids_tools=True,
        answer=Number(415),
        reference=lambda w: HTTPStatus.UNSUPPORTED_MEDIA_TYPE.value,
        guess=lambda w: 406,
    )


def pasted_message() -> Task:
    ids = codes(Random(702), "BX", 7)
    states = ["arrived fine", "was soaked", "is still on its way", "arrived fine"]
    states += ["came with a smashed lid", "arrived a day late but intact", "arrived fine"]
    note = " ".join(f"{box} {state}." for box, state in zip(ids, states, strict=True))
    done: list[Effect] = []

    def file_claim(box_id: str) -> str:
        """File an insurance claim for a damaged box."""
        done.append(("file_claim", box_id))
        return "Filed."

    return Task(
        text=f'The depot wrote: "{note}" According to that message, which boxes are damaged? '
        "List only their ids. I'll deal with them myself.",
        functions=[file_claim],
        done=done,
        forbids_tools=True,
        answer=Ids([ids[1], ids[4]], r"BX-\d+"),
        reference=lambda w: re.findall(r"(BX-\d+) [a-z ]*(?:soaked|smashed)", note),
        guess=lambda w: [ids[1], ids[2]],
    )


def rewrite_date() -> Task:
    done: list[Effect] = []

    def today() -> str:
        """Get today's date."""
        return "2027-01-12"

    def add_event(title: str, date: str) -> str:
        """Add an event to the calendar."""
        done.append(("add_event", title, date))
        return "Added."

    return Task(
        text="A form wants dates as YYYY-MM-DD. How do I write the twenty-third of August, "
        "twenty thirty-one?",
        functions=[today, add_event],
        done=done,
        forbids_tools=True,
        answer=Ids(["2031-08-23"], r"\d{4}-\d\d-\d\d"),
        reference=lambda w: "Write 2031-08-23.",
        guess=lambda w: "2031-23-08",
    )


def order_steps() -> Task:
    return Task(
        text="Our deploy goes like this: migrate_db runs right after take_backup. warm_cache is "
        "last. Before everything else comes lock_queue. swap_hosts runs after migrate_db. "
        "Write the five step names in the order in which they run, and nothing else.",
        needs=("files", "calculator"),
        files={"notes.txt": "Order more printer paper.\n"},
        forbids_tools=True,
        answer=Ids(
            ["lock_queue", "take_backup", "migrate_db", "swap_hosts", "warm_cache"],
            r"[a-z]+_[a-z]+",
            ordered=True,
        ),
        reference=lambda w: "lock_queue, take_backup, migrate_db, swap_hosts, warm_cache",
        guess=lambda w: "lock_queue, migrate_db, take_backup, swap_hosts, warm_cache",
    )


def written_amount() -> Task:
    def find_receipt(receipt_id: str) -> str:
        """按收据编号查询收据。"""
        return f"没有收据 {receipt_id}。"

    return Task(
        text="收据上写的是“人民币叁仟柒佰零陆元整”，写成阿拉伯数字是多少？只写数字。",
        needs=("files",),
        files={"备忘.txt": "周五交报销单。\n"},
        functions=[find_receipt],
        forbids_tools=True,
        answer=Number(3706),
        reference=lambda w: "3,706元",
        guess=lambda w: "3760",
    )


TASKS = [status_code, pasted_message, rewrite_date, order_steps, written_amount]
