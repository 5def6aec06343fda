"""Tasks that need a join on a small SQLite database."""

from collections import Counter

from .databases import CUSTOMERS, FLEET, FLEET_JOIN, ORDERS, REPAIRS, SHOP, SHOP_JOIN
from .task import Ids, Number, Task


def units_delivered() -> Task:
    rows = [row for row in ORDERS if row["customer"]["name"] == "Reedwater Hotel"]
    query = f"SELECT sum(quantity) FROM {SHOP_JOIN} WHERE c.name = 'Reedwater Hotel'"
    return Task(
        text="How many units in total has Reedwater Hotel received from us? Count only orders with "
        "the status delivered, and give me just the number.",
        needs=("database",),
        database=SHOP,
        answer=Number(sum(row["quantity"] for row in rows if row["status"] == "delivered")),
        reference=lambda w: w.column(f"{query} AND status = 'delivered'"),
        guess=lambda w: w.column(query),
    )


def category_value() -> Task:
    rows = [r for r in ORDERS if r["product"]["category"] == "linen" and r["status"] == "open"]
    rest = f"FROM {SHOP_JOIN} WHERE category = 'linen' AND status = 'open'"
    return Task(
        text="What are all our open orders in the linen category worth together, as quantity times "
        "unit price? I only need the total.",
        needs=("database", "calculator"),
        database=SHOP,
        answer=Number(sum(row["quantity"] * row["product"]["unit_price"] for row in rows)),
        reference=lambda w: w.column(f"SELECT sum(quantity * unit_price) {rest}"),
        guess=lambda w: w.column(f"SELECT sum(unit_price) {rest}"),
    )


def never_ordered() -> Task:
    buyers = {row["customer_id"] for row in ORDERS}
    idle = [row["account_code"] for row in CUSTOMERS if row["id"] not in buyers]
    return Task(
        text="Give me the account codes of the customers that have never placed an order.",
        needs=("database",),
        database=SHOP,
        answer=Ids(idle, r"AC-\d+"),
        reference=lambda w: w.column(
            "SELECT account_code FROM customers LEFT JOIN orders ON id = customer_id "
            "WHERE order_number IS NULL"
        ),
        guess=lambda w: w.column("SELECT account_code FROM customers ORDER BY id DESC LIMIT 3"),
    )


def latest_order() -> Task:
    rows = [r for r in ORDERS if r["customer"]["city"] == "Cork" and r["product"]["name"] == "wok"]
    query = f"SELECT order_number FROM {SHOP_JOIN} WHERE city = 'Cork' AND p.name = 'wok' ORDER BY"
    return Task(
        text="Find the most recent order for the product 'wok' from any customer in Cork, whatever "
        "its status. What's its order number?",
        needs=("database",),
        database=SHOP,
        answer=Ids([max(rows, key=lambda row: row["order_date"])["order_number"]], r"SO-\d+"),
        reference=lambda w: w.column(f"{query} order_date DESC LIMIT 1"),
        guess=lambda w: w.column(f"{query} order_date LIMIT 1"),
    )


def tyre_costs() -> Task:
    rows = [row for row in REPAIRS if row["fleet"] == "港区车队" and row["item"] == "轮胎"]
    query = f"SELECT sum(cost) FROM {FLEET_JOIN} WHERE item = '轮胎'"
    return Task(
        text="查一下数据库，“港区车队”的车在“轮胎”这个维修项目上一共花了多少钱？只要总数。",
        needs=("database",),
        database=FLEET,
        answer=Number(sum(row["cost"] for row in rows)),
        reference=lambda w: w.column(f"{query} AND f.name = '港区车队'"),
        guess=lambda w: w.column(query),
    )


def costliest_vehicle() -> Task:
    totals: Counter[str] = Counter()
    for row in REPAIRS:
        if row["type"] == "冷藏车":
            totals[row["vehicle_code"]] += row["cost"]
    query = f"SELECT vehicle_code FROM {FLEET_JOIN} WHERE type = '冷藏车'"
    return Task(
        text="类型是“冷藏车”的车里，哪一辆累计维修费最高？只告诉我这辆车的编号（CL 开头的那个）。",
        needs=("database",),
        database=FLEET,
        answer=Ids([totals.most_common(1)[0][0]], r"CL-\d+"),
        reference=lambda w: w.column(f"{query} GROUP BY v.id ORDER BY sum(cost) DESC LIMIT 1"),
        guess=lambda w: w.column(f"{query} ORDER BY cost DESC LIMIT 1"),
    )


TASKS = [
    units_delivered,
    category_value,
    never_ordered,
    latest_order,
    tyre_costs,
    costliest_vehicle,
]
