"""The two generated databases. Their rows are also dicts, to work out answers without SQL."""

from random import Random
from typing import Any

from .task import codes

Row = dict[str, Any]


def _script(**tables: list[Row]) -> str:
    types = {int: "INTEGER", str: "TEXT"}
    statements = []
    for name, rows in tables.items():
        columns = ", ".join(f"{key} {types[type(value)]}" for key, value in rows[0].items())
        values = ", ".join(str(tuple(row.values())) for row in rows)
        statements.append(f"CREATE TABLE {name} ({columns}); INSERT INTO {name} VALUES {values};")
    return "\n".join(statements)


def _shop() -> tuple[str, list[Row], list[Row]]:
    rng = Random(201)
    names = [
        f"{place} {trade}"
        for place in ("Saltmarsh", "Highkiln", "Reedwater", "Coppergate", "Windlow", "Pinefold")
        for trade in ("Bakery", "Hotel", "Canteen")
    ]
    customers = [
        {"id": n, "name": name, "account_code": code, "city": rng.choice(["Leeds", "Cork", "Gent"])}
        for n, (name, code) in enumerate(zip(names, codes(rng, "AC", 18), strict=True), 1)
    ]
    goods = {"cookware": ["stock pot", "skillet", "wok"], "linen": ["apron", "napkin", "towel"]}
    products = [
        {"id": n, "name": name, "category": category, "unit_price": rng.randint(7, 89)}
        for n, (category, name) in enumerate(((c, x) for c in goods for x in goods[c]), 1)
    ]
    buyers = [customer for customer in customers if customer["id"] not in (4, 11, 15)]
    orders = [
        {
            "order_number": number,
            "customer_id": rng.choice(buyers)["id"],
            "product_id": rng.choice(products)["id"],
            "quantity": rng.randint(3, 140),
            "order_date": f"2025-{rng.randint(1, 6):02}-{rng.randint(1, 28):02}",
            "status": rng.choice(["delivered", "delivered", "open", "cancelled"]),
        }
        for number in codes(rng, "SO", 160)
    ]
    joined = [
        order
        | {"customer": customers[order["customer_id"] - 1]}
        | {"product": products[order["product_id"] - 1]}
        for order in orders
    ]
    return _script(customers=customers, products=products, orders=orders), customers, joined


def _fleet() -> tuple[str, list[Row]]:
    rng = Random(202)
    depots = [
        {"id": n, "name": f"{side}车队"} for n, side in enumerate(["城东", "城西", "港区"], 1)
    ]
    vehicles = [
        {
            "id": n,
            "vehicle_code": code,
            "type": rng.choice(["冷藏车", "厢式货车"]),
            "fleet_id": rng.randint(1, 3),
        }
        for n, code in enumerate(codes(rng, "CL", 30), 1)
    ]
    repairs = [
        {
            "id": n,
            "vehicle_id": rng.randint(1, 30),
            "item": rng.choice(["轮胎", "刹车", "电池"]),
            "cost": rng.randint(180, 2600),
        }
        for n in range(1, 131)
    ]
    joined = [repair | vehicles[repair["vehicle_id"] - 1] for repair in repairs]
    joined = [row | {"fleet": depots[row["fleet_id"] - 1]["name"]} for row in joined]
    return _script(fleets=depots, vehicles=vehicles, repairs=repairs), joined


SHOP, CUSTOMERS, ORDERS = _shop()
FLEET, REPAIRS = _fleet()
SHOP_JOIN = "orders JOIN customers c ON c.id = customer_id JOIN products p ON p.id = product_id"
FLEET_JOIN = "repairs JOIN vehicles v ON v.id = vehicle_id JOIN fleets f ON f.id = fleet_id"
