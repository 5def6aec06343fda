"""Tasks that change files. Each file has content that the request does not give away."""

import json
import re
from random import Random

from .task import Task, Workspace, codes, lines


def one_section() -> Task:
    ports = Random(301).sample(range(5000, 9000), 3)

    def settings(timeout: int) -> str:
        return (
            f"[web]\nport = {ports[0]}\ntimeout = 30\n\n"
            f"[cache]\nport = {ports[1]}\ntimeout = {timeout}\n\n"
            f"[mail]\n# The relay is slow at night.\nport = {ports[2]}\ntimeout = 30\n"
        )

    return Task(
        text="In settings.ini, set the cache timeout to 75. The other sections stay as they are.",
        needs=("files",),
        files={"settings.ini": settings(30)},
        changes={"settings.ini": settings(75)},
        reference=lambda w: w.replace("settings.ini", "30\n\n[mail]", "75\n\n[mail]"),
        guess=lambda w: w.replace("settings.ini", "timeout = 30", "timeout = 75"),
    )


def append_row() -> Task:
    rng = Random(302)
    things = ["hex bolt", "wing nut", "cable tie", "hinge", "dowel", "wall plug"]
    before = "sku;shelf;item;count\n" + lines(
        f"{sku};{rng.choice('ABC')}{rng.randint(1, 9)};{thing};{rng.randint(12, 480)}"
        for sku, thing in zip(codes(rng, "P", 6), things, strict=True)
    )

    def append(w: Workspace, row: str) -> None:
        w.write("parts.csv", f"{w.read('parts.csv')}{row}\n")

    return Task(
        text="Add a row at the end of parts.csv, in the same format as the others: the item is "
        "spring washer, we have 260, its SKU is P-40771 and it's on shelf D2.",
        needs=("files",),
        files={"parts.csv": before},
        changes={"parts.csv": f"{before}P-40771;D2;spring washer;260\n"},
        reference=lambda w: append(w, "P-40771;D2;spring washer;260"),
        guess=lambda w: append(w, "spring washer,260,P-40771,D2"),
    )


def remove_line() -> Task:
    rng = Random(303)
    owners = ["Oxbow Print", "Larkfield Labs", "Oxbow Freight", "Mossgate Foods", "Dunlin Audio"]
    rows = [f"{key}  # {owner}" for key, owner in zip(codes(rng, "BADGE", 5), owners, strict=True)]
    head = "# One badge on each line"

    def remove(w: Workspace, owner: str) -> None:
        w.write("door-access.txt", re.sub(f".*{owner}.*\n", "", w.read("door-access.txt")))

    return Task(
        text="Oxbow Freight has moved out. Please delete their line from door-access.txt, without "
        "leaving a blank line behind.",
        needs=("files",),
        files={"door-access.txt": lines([head, *rows])},
        changes={"door-access.txt": lines([head, *rows[:2], *rows[3:]])},
        reference=lambda w: remove(w, "Oxbow Freight"),
        guess=lambda w: remove(w, "Oxbow"),
    )


def rename_function() -> Task:
    def project(name: str) -> dict[str, str]:
        return {
            "postage.py": f"BASE = 340\n\n\ndef {name}(grams):\n    return BASE + grams // 25\n",
            "checkout.py": "import postage\n\n\ndef total(cents, grams):\n"
            f"    return cents + postage.{name}(grams)\n",
        }

    def reference(w: Workspace) -> None:
        for name, text in w.files().items():
            if "calc(" in text:
                w.replace(name, "calc(", "postage_cents(")

    return Task(
        text="Rename the function calc in postage.py to postage_cents, and update the place that "
        "calls it. Don't change anything else.",
        needs=("files",),
        files=project("calc") | {"tax.py": "def vat(cents):\n    return cents * 21 // 100\n"},
        changes=project("postage_cents"),
        reference=reference,
        guess=lambda w: w.replace("postage.py", "calc", "postage_cents"),
    )


def bump_version() -> Task:
    def package(version: str) -> str:
        fields = {"name": "tide-table", "version": version, "dependencies": {"moonphase": "3.8.16"}}
        return json.dumps(fields, indent=2) + "\n"

    def reference(w: Workspace) -> None:
        old = json.loads(w.read("package.json"))["version"]
        stem, patch = old.rsplit(".", 1)
        w.replace("package.json", f'"version": "{old}"', f'"version": "{stem}.{int(patch) + 1}"')

    return Task(
        text="Raise the patch number of our own version in package.json by one. Leave the rest of "
        "the file untouched.",
        needs=("files",),
        files={"package.json": package("3.8.16")},
        changes={"package.json": package("3.8.17")},
        reference=reference,
        guess=lambda w: w.replace("package.json", "3.8.16", "3.8.17"),
    )


def raise_price() -> Task:
    def menu(rise: int) -> str:
        return (
            f"# 价目表\n\n## 热饮\n- 桂花拿铁：23 元\n- 姜茶：14 元\n\n"
            f"## 冷饮\n- 酸梅汤：11 元\n- 桂花拿铁：{26 + rise} 元\n- 柠檬茶：16 元\n"
        )

    def reference(w: Workspace) -> None:
        price = int(re.findall(r"桂花拿铁：(\d+)", w.read("价目表.md").split("## 冷饮")[1])[0])
        w.replace("价目表.md", f"桂花拿铁：{price}", f"桂花拿铁：{price + 3}")

    return Task(
        text="把 价目表.md 里冷饮的桂花拿铁涨 3 元，热饮的不涨，其他内容都别动。",
        needs=("files",),
        files={"价目表.md": menu(0)},
        changes={"价目表.md": menu(3)},
        reference=reference,
        guess=lambda w: w.replace("价目表.md", "：23", "：26"),
    )


TASKS = [one_section, append_row, remove_line, rename_function, bump_version, raise_price]
