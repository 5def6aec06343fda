"""What a CSV file of a million rows costs to import and query: python benchmarks/tables.py"""

import os
import random
import resource
import subprocess
import sys
import tempfile
from datetime import datetime, timedelta
from pathlib import Path

ROWS = 1_000_000
SQL = "SELECT region, COUNT(*), ROUND(SUM(amount), 2) FROM orders GROUP BY region"


def write(path, tidy):
    """The untidy file is GBK, and has a title, times, money with commas and a row of totals."""
    chance, start, cents = random.Random(1), datetime(2023, 1, 1), 0
    regions = ["East", "North", "South", "West"] if tidy else ["华东", "华北", "华南", "西南"]
    with path.open("w", encoding="utf-8" if tidy else "gbk") as file:
        file.write("" if tidy else "订单明细\n\n")
        file.write("id,placed,region,customer,sku,quantity,amount\n")
        for number in range(ROWS):
            at = start + timedelta(seconds=chance.randrange(6 * 10**7))
            cents += (price := chance.randrange(10**7))
            placed = at.date() if tidy else f"{at.year}/{at.month}/{at.day} {at.hour}:{at:%M}"
            amount = f"{price / 100:.2f}" if tidy else f'"${price / 100:,.2f}"'
            file.write(
                f"{number + 1},{placed},{chance.choice(regions)},Firm {chance.randrange(50_000)},"
                f"{chance.randrange(10**6):06},{chance.randrange(1, 20)},{amount}\n"
            )
        file.write("" if tidy else f'合计,,,,,,"${cents / 100:,.2f}"\n')
    return cents / 100


def measure(path, total):
    from minimal_agents.tools.builtin import database_tool

    rows = database_tool(path).run({"sql": SQL}).data["rows"]
    assert sum(row[1] for row in rows) == ROWS and abs(sum(row[2] for row in rows) - total) < 1
    uses = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    seconds = sum(use.ru_utime + use.ru_stime for use in uses)
    peak = max(use.ru_maxrss for use in uses) / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"{seconds:.1f} s of CPU, {peak:.0f} MiB")


def main():
    for tidy in (True, False):
        with tempfile.TemporaryDirectory() as folder:
            total = write(path := Path(folder, "orders.csv"), tidy)
            name = f"{'tidy' if tidy else 'untidy'}, {path.stat().st_size / 1e6:.0f} MB"
            for run in ("first query", "from the cache"):
                print(f"{name}, {run}: ", end="", flush=True)
                env = os.environ | {"MINIMAL_AGENTS_HOME": f"{folder}/home"}
                subprocess.run([sys.executable, __file__, path, str(total)], env=env, check=True)


if __name__ == "__main__":
    measure(sys.argv[1], float(sys.argv[2])) if sys.argv[1:] else main()
