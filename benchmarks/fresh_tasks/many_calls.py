"""Tasks that take from 6 to 12 calls, when each call does one thing."""

from random import Random
from typing import Any

from .task import Effect, Ids, Number, Task, Workspace, codes


def total_stock() -> Task:
    rng = Random(501)
    towns = ["Bergen", "Porto", "Graz", "Turku", "Brno", "Lille", "Split"]
    stock = {town: rng.randint(37, 940) for town in towns}

    def list_warehouses() -> list[str]:
        """List the names of all warehouses."""
        return list(towns)

    def count_pallets(warehouse: str) -> int:
        """Get the number of pallets in one warehouse."""
        if warehouse not in stock:
            raise ValueError(f"There is no warehouse {warehouse}.")
        return stock[warehouse]

    return Task(
        text="How many pallets do we have across all the warehouses? I only want the grand total.",
        needs=("calculator",),
        functions=[list_warehouses, count_pallets],
        answer=Number(sum(stock.values())),
        reference=lambda w: sum(map(count_pallets, list_warehouses())),
        guess=lambda w: sum(map(count_pallets, towns[:-1])),
    )


def all_pages() -> Task:
    ids = codes(Random(502), "TX", 24)
    disputed = [ids[2], ids[13], ids[22]]

    def list_payments(page: int = 1) -> dict[str, Any]:
        """Get one page of payments. The result has the next page's number, or null at the end."""
        if not 1 <= page <= 6:
            raise ValueError(f"There is no page {page}.")
        rows = [
            {"id": each, "state": "disputed" if each in disputed else "settled"}
            for each in ids[4 * page - 4 : 4 * page]
        ]
        return {"payments": rows, "next_page": page + 1 if page < 6 else None}

    def reference(w: Workspace) -> list[str]:
        found, page = [], 1
        while page:
            result = list_payments(page)
            found += [row["id"] for row in result["payments"] if row["state"] == "disputed"]
            page = result["next_page"]
        return found

    return Task(
        text="Go through all the payments and give me the ids of the disputed ones, and no others.",
        functions=[list_payments],
        answer=Ids(disputed, r"TX-\d+"),
        reference=reference,
        guess=lambda w: disputed[0],
    )


def close_tickets() -> Task:
    ids = codes(Random(503), "TK", 10)
    resolved = [ids[n] for n in (0, 2, 3, 6, 7, 9)]
    states = {each: "resolved" if each in resolved else "in progress" for each in ids}
    done: list[Effect] = []

    def list_tickets() -> list[dict[str, str]]:
        """List the support tickets with their states."""
        return [{"id": each, "state": state} for each, state in states.items()]

    def close_ticket(ticket_id: str) -> str:
        """Close one ticket and email its customer a survey."""
        done.append(("close_ticket", ticket_id))
        if ticket_id not in states:
            raise ValueError(f"There is no ticket {ticket_id}.")
        states[ticket_id] = "closed"
        return f"Closed {ticket_id}."

    return Task(
        text="Close every ticket that is marked resolved. Leave the rest alone.",
        functions=[list_tickets, close_ticket],
        data=ids,
        done=done,
        effects=[("close_ticket", each) for each in resolved],
        reference=lambda w: [
            close_ticket(row["id"]) for row in list_tickets() if row["state"] == "resolved"
        ],
        guess=lambda w: [close_ticket(each) for each in ids],
    )


def move_region() -> Task:
    moving = ["alerts", "gallery", "ledger", "search", "uploads"]

    def services(region: str) -> dict[str, str]:
        rng = Random(504)
        return {
            f"services/{name}.yaml": f"name: {name}\n"
            f"region: {region if name in moving else 'south-1'}\nport: {rng.randint(3000, 9999)}\n"
            for name in [*moving, "archive", "reports"]
        }

    def reference(w: Workspace) -> None:
        for name, text in w.files().items():
            if "north-2" in text:
                w.replace(name, "north-2", "west-4")

    return Task(
        text="The region north-2 is closing. In the services folder, switch every service that "
        "uses it to west-4.",
        needs=("files",),
        files=services("north-2"),
        changes=services("west-4"),
        reference=reference,
        guess=lambda w: w.replace("services/alerts.yaml", "north-2", "west-4"),
    )


def warm_freezers() -> Task:
    ids = codes(Random(505), "LG", 9)
    degrees = dict(zip(ids, (3.1, 4.4, 11.6, 2.7, 5.2, 9.8, 3.9, 4.6, 12.3), strict=True))

    def list_fridges() -> list[str]:
        """列出所有冷柜的编号。"""
        return list(ids)

    def read_temperature(fridge_id: str) -> float:
        """读取一台冷柜当前的温度（摄氏度）。"""
        if fridge_id not in degrees:
            raise ValueError(f"没有冷柜 {fridge_id}。")
        return degrees[fridge_id]

    return Task(
        text="把每台冷柜的温度都查一遍，告诉我哪几台高于 8 度。只列超标的编号，正常的不用提。",
        functions=[list_fridges, read_temperature],
        answer=Ids([ids[2], ids[5], ids[8]], r"LG-\d+"),
        reference=lambda w: [each for each in list_fridges() if read_temperature(each) > 8],
        guess=lambda w: ids[:3],
    )


TASKS = [total_stock, all_pages, close_tickets, move_region, warm_freezers]
