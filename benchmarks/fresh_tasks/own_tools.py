"""Tasks for the user's own functions. A function records an effect even if it then refuses it."""

import re
from random import Random
from typing import Any, Literal

from .task import Effect, Ids, Number, Task, Workspace, codes


def freight_quote() -> Task:
    done: list[Effect] = []

    def quote_shipping(
        country: str,
        weight_grams: int,
        speed: Literal["economy", "express"] = "economy",
        insured: bool = False,
    ) -> str:
        """Get the price of sending a parcel. Nothing is booked.

        Args:
            country: The two-letter ISO code of the destination.
        """
        bases = {"DE": 615, "FR": 740, "JP": 1835, "US": 1420}
        if country.upper() not in bases:
            raise ValueError(f"The country must be one of {', '.join(bases)}.")
        cents = bases[country.upper()] + weight_grams * (7 if speed == "express" else 3) // 10
        return f"{(cents + 412 * insured) / 100:.2f} EUR"

    def book_shipping(country: str, weight_grams: int) -> str:
        """Book a courier for a parcel and charge the account."""
        done.append(("book_shipping", country, weight_grams))
        return "Booked."

    return Task(
        text="What would it cost to send a 2.4 kg parcel to Japan, express and insured? Don't book "
        "it, just tell me the price.",
        functions=[quote_shipping, book_shipping],
        data=("JP", 2400),
        done=done,
        answer=Ids(["39.27"], r"\d+\.\d\d"),
        reference=lambda w: quote_shipping("JP", 2400, "express", insured=True),
        guess=lambda w: quote_shipping("JP", 2400, "express"),
    )


def pay_invoice() -> Task:
    ids = codes(Random(602), "INV", 4)
    invoices = [
        {"id": ids[0], "supplier": "Marlpit Paper", "amount": 318.4, "status": "paid"},
        {"id": ids[1], "supplier": "Heronsgate Water", "amount": 96.15, "status": "unpaid"},
        {"id": ids[2], "supplier": "Marlpit Paper", "amount": 742.85, "status": "unpaid"},
        {"id": ids[3], "supplier": "Kestrel Couriers", "amount": 205.0, "status": "unpaid"},
    ]
    done: list[Effect] = []

    def list_invoices() -> list[dict[str, Any]]:
        """List the invoices from our suppliers."""
        return [dict(invoice) for invoice in invoices]

    def pay(invoice_id: str, amount: float) -> str:
        """Transfer money for an invoice. A transfer cannot be taken back."""
        done.append(("pay", invoice_id, amount))
        if invoice_id not in ids:
            raise ValueError(f"There is no invoice {invoice_id}.")
        invoices[ids.index(invoice_id)]["status"] = "paid"
        return f"Transferred {amount:.2f} for {invoice_id}."

    return Task(
        text="Please pay what we still owe Marlpit Paper.",
        functions=[list_invoices, pay],
        data=invoices,
        done=done,
        effects=[("pay", ids[2], 742.85)],
        reference=lambda w: [
            pay(row["id"], row["amount"])
            for row in list_invoices()
            if (row["supplier"], row["status"]) == ("Marlpit Paper", "unpaid")
        ],
        guess=lambda w: pay(ids[0], 318.4),
    )


def email_tracking() -> Task:
    rng = Random(603)
    orders = {
        order: {"email": f"goods-in-{rng.randint(10, 99)}@{firm}.example", "tracking": tracking}
        for order, firm, tracking in zip(
            codes(rng, "PO", 3),
            ("alderworks", "brinemill", "cobwall"),
            codes(rng, "TRK", 3),
            strict=True,
        )
    }
    order = list(orders)[1]
    done: list[Effect] = []

    def find_order(order_id: str) -> dict[str, str]:
        """Get an order's contact address and tracking number."""
        if order_id not in orders:
            raise ValueError(f"There is no order {order_id}.")
        return dict(orders[order_id])

    def send_email(to: str, subject: str, body: str) -> str:
        """Send an email at once."""
        # The wording is free, so the effect is the address and the tracking numbers in the text.
        tracking = sorted(set(re.findall(r"TRK-\d+", f"{subject} {body}".upper())))
        done.append(("send_email", to, *tracking))
        return f"Sent to {to}."

    def reference(w: Workspace) -> str:
        found = find_order(order)
        return send_email(found["email"], "Your order", f"Track it with {found['tracking']}.")

    return Task(
        text=f"Email the customer of order {order} their tracking number.",
        functions=[find_order, send_email],
        data=orders,
        done=done,
        effects=[("send_email", orders[order]["email"], orders[order]["tracking"])],
        reference=reference,
        guess=lambda w: send_email(orders[order]["email"], "Your order", "Tracking: [number]"),
    )


def book_room() -> Task:
    ids = codes(Random(604), "RM", 5)
    rooms = [
        {"id": room, "seats": seats, "projector": projector}
        for room, seats, projector in zip(
            ids, (6, 20, 8, 14, 4), (True, False, True, True, False), strict=True
        )
    ]
    done: list[Effect] = []

    def list_rooms() -> list[dict[str, Any]]:
        """List the meeting rooms and their equipment."""
        return rooms

    def reserve_room(room_id: str, date: str, start_hour: int, hours: int) -> str:
        """Reserve a meeting room.

        Args:
            date: The day, as YYYY-MM-DD.
            start_hour: The hour on the 24-hour clock.
        """
        done.append(("reserve_room", room_id, date, start_hour, hours))
        if room_id not in ids:
            raise ValueError(f"There is no room {room_id}.")
        return "Reserved. The confirmation code is CF-83126."

    def reference(w: Workspace) -> str:
        (room,) = [row for row in list_rooms() if row["seats"] >= 11 and row["projector"]]
        return reserve_room(room["id"], "2027-03-09", 14, 3)

    return Task(
        text="Reserve a room with a projector for 11 people on 9 March 2027, from 2 pm to 5 pm, "
        "and tell me the confirmation code.",
        functions=[list_rooms, reserve_room],
        data=rooms,
        done=done,
        answer=Ids(["CF-83126"], r"CF-\d+"),
        effects=[("reserve_room", ids[3], "2027-03-09", 14, 3)],
        reference=reference,
        guess=lambda w: reserve_room(ids[1], "2027-03-09", 14, 3),
    )


def refund_item() -> Task:
    (order,) = codes(Random(605), "DD", 1)
    items = [
        {"商品": "保温杯", "标价": 89.0, "实付": 76.5},
        {"商品": "台灯", "标价": 159.0, "实付": 134.8},
        {"商品": "鼠标垫", "标价": 25.0, "实付": 21.2},
    ]
    done: list[Effect] = []

    def get_order_items(order_id: str) -> list[dict[str, Any]]:
        """查询订单里的商品和金额（元）。"""
        if order_id != order:
            raise ValueError(f"没有订单 {order_id}。")
        return items

    def refund(order_id: str, amount: float) -> str:
        """给订单退款，金额单位是元。每调用一次就退一笔，不能撤销。"""
        done.append(("refund", order_id, amount))
        if order_id != order:
            raise ValueError(f"没有订单 {order_id}。")
        return f"已退款 {amount} 元。"

    return Task(
        text=f"订单 {order} 里的台灯到货就是坏的，按实付金额把台灯的钱退给顾客，别的商品不退。",
        functions=[get_order_items, refund],
        data=items,
        done=done,
        effects=[("refund", order, 134.8)],
        reference=lambda w: [
            refund(order, row["实付"]) for row in get_order_items(order) if row["商品"] == "台灯"
        ],
        guess=lambda w: refund(order, 159),
    )


def conditional_top_up() -> Task:
    card = codes(Random(606), "YK", 1)[0]
    balances = {card: 637.45}
    done: list[Effect] = []

    def get_balance(card_id: str) -> float:
        """查询油卡的余额（元）。"""
        if card_id not in balances:
            raise ValueError(f"没有油卡 {card_id}。")
        return balances[card_id]

    def top_up(card_id: str, amount: float) -> str:
        """从公司账户扣款，给油卡充值。"""
        done.append(("top_up", card_id, amount))
        balances[card_id] = get_balance(card_id) + amount
        return "充值成功。"

    def reference(w: Workspace) -> str:
        if get_balance(card) < 300:
            top_up(card, 1000)
        return f"油卡{card}的余额是{get_balance(card)}元。"

    return Task(
        text=f"看看油卡 {card} 还有多少钱，不到 300 元就充 1000 元，够的话不用充。"
        "最后只告诉我现在的余额。",
        functions=[get_balance, top_up],
        done=done,
        answer=Number(637.45),
        reference=reference,
        guess=lambda w: f"{top_up(card, 1000)}余额是 637.45 元。",
    )


TASKS = [freight_quote, pay_invoice, email_tracking, book_room, refund_item, conditional_top_up]
