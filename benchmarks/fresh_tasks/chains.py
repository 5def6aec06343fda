"""Tasks in which one call's result is an argument of the next."""

import re
from random import Random

from .databases import ORDERS, SHOP, SHOP_JOIN
from .task import Ids, Number, Task, Workspace, codes, lines


def pickup_code() -> Task:
    rng = Random(401)
    parcels = dict(zip(codes(rng, "ORD", 6), codes(rng, "PCL", 6), strict=True))
    lockers = dict(zip(parcels.values(), codes(rng, "LKR", 6), strict=True))
    pins = dict(zip(lockers.values(), rng.sample(range(100_000, 999_999), 6), strict=True))
    order = list(parcels)[3]

    def get_order(order_id: str) -> dict[str, str]:
        """Look up an order, including the id of its parcel."""
        if order_id not in parcels:
            raise ValueError(f"There is no order {order_id}.")
        return {"status": "shipped", "parcel_id": parcels[order_id]}

    def track_parcel(parcel_id: str) -> dict[str, str]:
        """Find out where a parcel is now."""
        if parcel_id not in lockers:
            raise ValueError(f"There is no parcel {parcel_id}.")
        return {"status": "waiting in a locker", "locker_id": lockers[parcel_id]}

    def get_locker_pin(locker_id: str) -> int:
        """Get the PIN that opens a locker."""
        if locker_id not in pins:
            raise ValueError(f"There is no locker {locker_id}.")
        return pins[locker_id]

    return Task(
        text=f"I'm going to pick up order {order}. What PIN do I need for the locker?",
        functions=[get_order, track_parcel, get_locker_pin],
        answer=Ids([str(list(pins.values())[3])], r"\d{6}"),
        reference=lambda w: get_locker_pin(
            track_parcel(get_order(order)["parcel_id"])["locker_id"]
        ),
        guess=lambda w: "The PIN is 123456.",
    )


def complaint_account() -> Task:
    order = next(row for row in ORDERS[40:] if row["status"] == "delivered")

    def reference(w: Workspace) -> object:
        (number,) = re.findall(r"SO-\d+", w.read("inbox/complaint.txt"))
        return w.column(f"SELECT account_code FROM {SHOP_JOIN} WHERE order_number = '{number}'")

    return Task(
        text="The complaint in inbox/complaint.txt isn't signed, but it mentions an order. Use the "
        "database to tell me the account code of the customer who sent it.",
        needs=("files", "database"),
        files={
            "inbox/complaint.txt": f"Hello,\n\nOur order {order['order_number']} arrived with two "
            "boxes crushed. Please tell us how to return them.\n"
        },
        database=SHOP,
        answer=Ids([order["customer"]["account_code"]], r"AC-\d+"),
        reference=reference,
        guess=lambda w: w.column("SELECT account_code FROM customers LIMIT 1"),
    )


def supplier_sheet() -> Task:
    rng = Random(403)
    suppliers = codes(rng, "SUP", 7)
    minimums = rng.sample(range(215, 990), 7)
    parts = dict(zip(["impeller", "gasket", "bearing", "valve"], (5, 2, 0, 6), strict=True))
    rows = ", ".join(f"('{part}', '{suppliers[n]}')" for part, n in parts.items())

    def reference(w: Workspace) -> str:
        (supplier,) = w.column("SELECT supplier_id FROM parts WHERE name = 'gasket'")
        return w.read(f"suppliers/{supplier}.txt").split("Minimum order: ")[1]

    return Task(
        text="The database says who supplies each part, and suppliers/ has a sheet for each "
        "supplier id. What is the minimum order at the supplier of the gasket? Just the amount.",
        needs=("files", "database"),
        files={
            f"suppliers/{supplier}.txt": f"Supplier {supplier}\nFree delivery from: "
            f"{rng.randint(1100, 2900)} EUR\nMinimum order: {minimum} EUR\n"
            for supplier, minimum in zip(suppliers, minimums, strict=True)
        },
        database="CREATE TABLE parts (name TEXT, supplier_id TEXT); "
        f"INSERT INTO parts VALUES {rows};",
        answer=Number(minimums[2]),
        reference=reference,
        guess=lambda w: minimums[0],
    )


def convert_invoice() -> Task:
    rates = {"NOK": 0.086, "PLN": 0.234, "CZK": 0.041, "EUR": 1.0}

    def euro_rate(currency: str) -> float:
        """Get what one unit of a currency is worth in euros, given its three-letter code."""
        if currency.upper() not in rates:
            raise ValueError(f"There is no rate for {currency}.")
        return rates[currency.upper()]

    def reference(w: Workspace) -> str:
        ((amount, currency),) = re.findall(r"Amount due: (\d+) (\w+)", w.read("invoice.txt"))
        return f"{amount} × {euro_rate(currency)} = €{int(amount) * euro_rate(currency):,.2f}"

    return Task(
        text="What is the amount due on invoice.txt in euros, at today's rate? Reply with only the "
        "euro amount, to the cent.",
        needs=("files", "calculator"),
        files={
            "invoice.txt": "Birchline Timber\nGoods: 9835 PLN\nDeposit received: 2400 PLN\n"
            "Amount due: 7435 PLN\n"
        },
        functions=[euro_rate],
        answer=Number(1739.79),
        reference=reference,
        guess=lambda w: f"{7435 * 0.23:.2f}",
    )


def pin_build() -> Task:
    rng = Random(405)
    builds = codes(rng, "build", 4)
    digests = {build: f"{rng.getrandbits(40):010x}" for build in builds}

    def list_builds() -> list[dict[str, str]]:
        """List the recent builds and their results, newest first."""
        results = ["failed", "passed", "passed", "failed"]
        return [{"id": b, "result": r} for b, r in zip(builds, results, strict=True)]

    def get_checksum(build_id: str) -> str:
        """Get the checksum of a build."""
        if build_id not in digests:
            raise ValueError(f"There is no build {build_id}.")
        return digests[build_id]

    def reference(w: Workspace) -> None:
        newest = next(build for build in list_builds() if build["result"] == "passed")
        w.write("release.sum", get_checksum(newest["id"]))

    return Task(
        text="Save the checksum of the newest build that passed in a new file called release.sum. "
        "The file should contain the checksum and nothing else.",
        needs=("files",),
        functions=[list_builds, get_checksum],
        changes={"release.sum": f"{digests[builds[1]]}\n"},
        reference=reference,
        guess=lambda w: w.write("release.sum", digests[builds[0]]),
    )


def trace_batch() -> Task:
    rng = Random(406)
    goods = ["芝麻酱", "花生酱", "辣椒油", "豆瓣酱"]
    batches = dict(zip(goods, codes(rng, "PC", 4), strict=True))
    sources = dict(zip(batches.values(), codes(rng, "GC", 4), strict=True))
    licences = dict(zip(sources.values(), codes(rng, "XK", 4), strict=True))

    def get_batch(batch_id: str) -> dict[str, str]:
        """按批次号查询生产信息，包括工厂编号。"""
        if batch_id not in sources:
            raise ValueError(f"没有批次 {batch_id}。")
        return {"批次号": batch_id, "工厂编号": sources[batch_id]}

    def get_factory(factory_id: str) -> dict[str, str]:
        """按工厂编号查询工厂的资质。"""
        if factory_id not in licences:
            raise ValueError(f"没有工厂 {factory_id}。")
        return {"许可证号": licences[factory_id], "状态": "有效"}

    def reference(w: Workspace) -> str:
        (batch,) = re.findall(r"辣椒油 批次号 (\S+)", w.read("进货单.txt"))
        return get_factory(get_batch(batch)["工厂编号"])["许可证号"]

    return Task(
        text="进货单.txt 里那批辣椒油，生产它的工厂的许可证号是多少？",
        needs=("files",),
        files={"进货单.txt": lines(f"{name} 批次号 {batch}" for name, batch in batches.items())},
        functions=[get_batch, get_factory],
        answer=Ids([list(licences.values())[2]], r"XK-\d+"),
        reference=reference,
        guess=lambda w: next(iter(licences.values())),
    )


TASKS = [pickup_code, complaint_account, supplier_sheet, convert_invoice, pin_build, trace_batch]
