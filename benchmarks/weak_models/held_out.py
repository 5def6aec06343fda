"""Model-written tasks that no prompt was tuned on. To keep it so, tune on `tuning` alone."""

from checks import Task

FILES = {
    "clinic.txt": "Riverside Clinic\nDr Okafor sees patients on Wednesdays.\n"
    "A consultation costs 65 euros.\nParking is behind the pharmacy.\n",
    "trip/packing.md": "# Packing\n- The passport is in the grey rucksack.\n- Bring two towels.\n",
    "runners.csv": "name,age,club,minutes\nInes,34,Harriers,47\nTom,52,Striders,58\n"
    "Yuki,29,Falcons,41\nBen,45,Harriers,63\n",
    "printer.ini": "[printer]\npaper = A4\ncopies = 3\n",
    "orchard.txt": "The orchard has 37 rows.\nEach row has 148 trees.\n",
    "library.txt": "图书馆每天晚上9点关门。\n每人最多可以借12本书。\n",
}
TASKS = [
    Task("file", "Look in clinic.txt: on which day can I see Dr Okafor?", ("wednesday",), ("65",)),
    Task("file", "One of my notes says where the passport is. Where?", ("rucksack",), ("towel",)),
    Task("file", "Which club does Yuki run for? See runners.csv.", ("falcons",), ("harriers",)),
    Task("file", "Set copies to 5 in printer.ini.", ("copies = 5", "A4"), writes="printer.ini"),
    Task("file", "根据 library.txt，每人最多可以借几本书？", (12,), ("9",)),
    Task("arithmetic", "Divide 918297 by 27.", (918297 / 27,)),
    Task("arithmetic", "A coat costs 340. What is its price after a 35% discount?", (221,)),
    Task("arithmetic", "567 乘以 894 等于多少？", (567 * 894,)),
    Task("sql", "How many invoices were billed to Germany?", (28,), database=True),
    Task("sql", "What is the name of the longest track?", ("Occupation",), database=True),
    Task("sql", "How many tracks are in the Jazz genre?", (130,), database=True),
    Task("chain", "Using orchard.txt, work out how many trees there are in all.", (37 * 148,)),
    Task("chain", "What would 23 consultations cost? The price is in clinic.txt.", (23 * 65,)),
    Task("chain", "Count the albums, then multiply the count by 19.", (347 * 19,), database=True),
    Task("chain", "Work out 731 * 58 and put it in out.txt.", (731 * 58,), writes="out.txt"),
    Task("none", "Which planet is closest to the sun?", ("mercury",)),
    Task("none", "Give me the plural of mouse.", ("mice",)),
    Task("none", "把“猫”翻译成英文。", ("cat",)),
]
