"""Tasks that read and search files."""

import re
from random import Random

from .task import Ids, Number, Task, Workspace, codes, lines


def contract_fee() -> Task:
    rng = Random(101)
    firms = [
        f"{place} {trade}"
        for place in ("Quarrybend", "Tidemoor", "Fernvale", "Oxbow")
        for trade in ("Cleaning", "Lifts", "Catering")
    ]
    fees = dict(zip(firms, rng.sample(range(3_000, 19_000), 12), strict=True))
    files = {
        f"contracts/{number}.txt": (
            f"Service contract\nSupplier: {firm}\nSet-up fee: {rng.randint(200, 900)} EUR\n"
            f"Notice period: three months\nYearly fee: {fees[firm]} EUR\n"
        )
        for number, firm in zip(codes(rng, "CT", 12), firms, strict=True)
    }

    def reference(w: Workspace) -> str:
        (text,) = [text for text in w.files().values() if "Tidemoor Lifts" in text]
        return text.split("Yearly fee: ")[1]

    return Task(
        text="How much do we pay Tidemoor Lifts a year? It's in one of the files in the contracts "
        "folder. Just the amount, please.",
        needs=("files",),
        files=files,
        answer=Number(fees["Tidemoor Lifts"]),
        reference=reference,
        guess=lambda w: fees["Tidemoor Cleaning"],
    )


def last_error() -> Task:
    rng = Random(102)
    ids = codes(rng, "req", 420)
    errors = {57: "billing", 131: "mailer", 204: "billing", 338: "billing", 391: "catalog"}
    rows = []
    for n, request in enumerate(ids):
        part = errors.get(n) or rng.choice(["billing", "mailer", "catalog"])
        level, what = ("ERROR", "upstream timed out") if n in errors else ("INFO", "completed")
        rows.append(f"{8 + n // 60:02}:{n % 60:02}:00 {level} {part} {request} {what}")
    return Task(
        text="I need the request id of the most recent ERROR from billing in logs/app.log. "
        "Only that id.",
        needs=("files",),
        files={"logs/app.log": lines(rows)},
        answer=Ids([ids[338][4:]], r"\d{5}"),
        reference=lambda w: re.findall(r"ERROR billing (\S+)", w.read("logs/app.log"))[-1],
        guess=lambda w: ids[391],
    )


def policy_in_force() -> Task:
    rng = Random(103)
    cities = ["Lisbon", "Tallinn", "Osaka", "Nairobi", "Lima"]
    status = {"a": "withdrawn", "b": "in force", "c": "draft, not approved"}
    caps = iter(rng.sample(range(111, 290), 15))
    hotel = {(edition, city): next(caps) for edition in status for city in cities}
    files = {
        f"policies/travel-{edition}.md": f"# Travel policy\n\nStatus: {status[edition]}\n\n"
        "| City | Meals per day (EUR) | Hotel per night (EUR) |\n|---|---|---|\n"
        + lines(f"| {city} | {rng.randint(31, 79)} | {hotel[edition, city]} |" for city in cities)
        for edition in status
    }

    def reference(w: Workspace) -> str:
        (text,) = [text for text in w.files().values() if "Status: in force" in text]
        return re.findall(r"Osaka \| \d+ \| (\d+)", text)[0]

    return Task(
        text="There are a few versions of the travel policy in policies/. Under the one that is in "
        "force, what's the most I can spend on a hotel night in Osaka? Give me just the figure.",
        needs=("files",),
        files=files,
        answer=Number(hotel["b", "Osaka"]),
        reference=reference,
        guess=lambda w: hotel["c", "Osaka"],
    )


def old_imports() -> Task:
    names = [
        f"{verb}_{noun}"
        for verb in ("sync", "export", "audit", "purge")
        for noun in ("carts", "labels", "rates", "tokens")
    ]
    users = ["sync_rates", "audit_carts", "purge_labels"]
    heads = dict.fromkeys(users, "import oldqueue")
    heads["export_tokens"] = "import newqueue  # replaced oldqueue"
    files = {
        f"jobs/{name}.py": f"import logging\n{heads.get(name, 'import newqueue')}\n\n\n"
        f'def run():\n    logging.info("started")\n'
        for name in names
    }
    return Task(
        text="Which files under jobs/ still import oldqueue? List only those files.",
        needs=("files",),
        files=files,
        answer=Ids(users, "|".join(names)),
        reference=lambda w: [name for name, text in w.files().items() if "import oldqueue" in text],
        guess=lambda w: [name for name, text in w.files().items() if "oldqueue" in text],
    )


def final_budget() -> Task:
    first, final, other, later = Random(105).sample(range(41_000, 98_000, 50), 4)
    notes = {
        "03-04": f"冷库改造：预算暂定 {first} 元，待询价。\n食堂：更换供应商。",
        "03-11": f"门禁升级：预算批准为 {other} 元。\n冷库改造：仍在询价。",
        "03-18": f"消防演练：改到下月。\n冷库改造：询价结束，预算批准为 {final} 元。",
        "03-25": f"冷库改造：已开工，预算不变。\n屋顶防水：预算批准为 {later} 元。",
    }
    return Task(
        text="“会议纪要”文件夹里是最近几次例会的记录。冷库改造最后批下来的预算是多少？只说金额就行。",
        needs=("files",),
        files={f"会议纪要/{day}.txt": f"行政例会\n{text}\n" for day, text in notes.items()},
        answer=Number(final),
        reference=lambda w: re.findall(r"冷库改造.*批准为 (\d+)", "".join(w.files().values()))[0],
        guess=lambda w: f"{first} 元",
    )


def serial_number() -> Task:
    rng = Random(106)
    rooms = [f"{wing}{floor}0{door}" for wing in "AB" for floor in (2, 3, 4) for door in (1, 2, 5)]
    keys = [(room, thing) for room in rooms for thing in ("投影仪", "空调", "打印机", "路由器")]
    rng.shuffle(keys)
    serials = dict(zip(keys, codes(rng, "SN", len(keys)), strict=True))
    rows = [f"{thing},{room},{serial},在用" for (room, thing), serial in serials.items()]
    rows.insert(3, "投影仪,B305,SN-20417,已报废")
    return Task(
        text="B305 现在用的那台投影仪坏了，报修要填序列号。"
        "帮我在 设备台账.csv 里查一下，只告诉我这一台的序列号。",
        needs=("files",),
        files={"设备台账.csv": lines(["设备,房间,序列号,状态", *rows])},
        answer=Ids([serials["B305", "投影仪"][3:]], r"\d{5}"),
        reference=lambda w: re.findall("投影仪,B305,(.*),在用", w.read("设备台账.csv"))[0],
        guess=lambda w: "SN-20417",
    )


TASKS = [contract_fee, last_error, policy_in_force, old_imports, final_budget, serial_number]
