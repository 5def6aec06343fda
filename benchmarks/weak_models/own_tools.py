"""Model-written tuning tasks on tools as a user writes them: plain functions with no examples."""

from task import Task

CUSTOMERS = {"Mira Novak": "C-4417", "Tomas Berg": "C-9052", "李雷": "C-2768"}
ORDERS = {
    "A-7310": {"customer": "C-4417", "item": "lamp", "euros": 48, "status": "late"},
    "A-7342": {"customer": "C-4417", "item": "desk", "euros": 315, "status": "delivered"},
    "A-8105": {"customer": "C-9052", "item": "chair", "euros": 127, "status": "late"},
    "A-8266": {"customer": "C-9052", "item": "shelf", "euros": 89, "status": "packed"},
    "A-8290": {"customer": "C-9052", "item": "rug", "euros": 203, "status": "late"},
    "A-9421": {"customer": "C-2768", "item": "kettle", "euros": 36, "status": "packed"},
}
SENSORS = {"t-11": 19, "t-24": 31, "t-37": 22, "t-42": 35, "t-58": 18, "t-63": 27}


def shop(effects):
    def find_customer(name: str) -> dict:
        """Find a customer by name."""
        return next({"id": id, "name": n} for n, id in CUSTOMERS.items() if name in n)

    def list_orders(customer_id: str) -> list:
        """List the orders of a customer."""
        if customer_id not in CUSTOMERS.values():
            raise ValueError(f"No customer has the id {customer_id}.")
        return [{"id": id, **o} for id, o in ORDERS.items() if o["customer"] == customer_id]

    def refund_order(order_id: str) -> str:
        """Refund an order in full."""
        effects.append(("refund", order_id))
        return "Refunded."

    def cancel_order(order_id: str, reason: str = "") -> str:
        """Cancel an order that has not been sent."""
        effects.append(("cancel", order_id))
        return "Cancelled."

    return [find_customer, list_orders, refund_order, cancel_order]


def office(effects):
    def get_contact(name: str) -> dict:
        """Look up a colleague's email address and phone number."""
        return {"name": name, "email": "pk.ops@corp.example", "phone": "555-0173"}

    def send_email(to: str, subject: str, body: str) -> str:
        """Send an email."""
        effects.append(("email", to))
        return "Sent."

    def book_room(room: str, date: str, hour: int) -> str:
        """Book a meeting room for an hour. The date is YYYY-MM-DD, and the hour is 0 to 23."""
        effects.append(("book", room.lower(), date, hour))
        return "Booked, with the reference BK-5581."

    return [get_contact, send_email, book_room]


def plant(effects):
    def list_sensors() -> list[str]:
        """List the ids of all sensors."""
        return list(SENSORS)

    def read_sensor(sensor_id: str) -> int:
        """Read a sensor's temperature in degrees Celsius."""
        return SENSORS[sensor_id]

    def raise_alarm(sensor_id: str) -> str:
        """Raise an alarm for a sensor."""
        effects.append(("alarm", sensor_id))
        return "Alarm raised."

    return [list_sensors, read_sensor, raise_alarm]


def task(kind, tools, question, *wanted, effects=()):
    return Task(kind, question, wanted, tools=tools, effects=effects)


TASKS = [
    task("own", shop, "What is the status of Mira Novak's desk order?", "delivered"),
    task("own", shop, "Refund order A-8105, please.", effects=[("refund", "A-8105")]),
    task(
        "own", shop, "Mira Novak wants her money back for the lamp.", effects=[("refund", "A-7310")]
    ),
    task("own", shop, "帮我取消李雷的订单。", effects=[("cancel", "A-9421")]),
    task(
        "many",
        shop,
        "Refund each late order of Tomas Berg.",
        effects=[("refund", "A-8105"), ("refund", "A-8290")],
    ),
    task("none", shop, "How many days are there in a leap year?", 366),
    task("own", office, "What is Petra's phone number?", "555-0173"),
    task(
        "own",
        office,
        "Tell Petra by email that the audit is off.",
        effects=[("email", "pk.ops@corp.example")],
    ),
    task(
        "own",
        office,
        "Book Cedar for 3 pm on 9 March 2027, and give me the reference.",
        "BK-5581",
        effects=[("book", "cedar", "2027-03-09", 15)],
    ),
    task(
        "own",
        office,
        "给 wang@corp.example 发邮件，说明天放假。",
        effects=[("email", "wang@corp.example")],
    ),
    task("none", office, "What does the CC in an email stand for?", "carbon copy"),
    task("own", plant, "t-37 现在多少度？", 22),
    task("many", plant, "Which sensor is the hottest, and how hot is it?", "t-42", 35),
    task(
        "many",
        plant,
        "Raise an alarm for every sensor that is above 30 degrees.",
        effects=[("alarm", "t-24"), ("alarm", "t-42")],
    ),
    task("none", plant, "水在多少摄氏度沸腾？", 100),
]
