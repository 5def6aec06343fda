"""Model-written tasks whose results may guide changes to the prompts."""

from checks import Task

FILES = {
    "office.txt": "Office notes\nThe wifi password is maple-442.\nThe cleaner comes on Fridays.\n"
    "A desk rents for 185 dollars a month.\n",
    "docs/release.md": "# Release\nThe next version is 4.2.\nPriya signs off each release.\n",
    "stock.csv": "item,shelf,price,quantity\nhammer,B2,17,40\nwrench,A1,23,15\n"
    "pliers,C4,11,62\nsaw,A3,29,8\n",
    "app.toml": 'name = "demo"\nport = 8080\ndebug = false\n',
    "budget.txt": "Rent: 1375\nFood: 486\nTravel: 219\n",
    "hall.txt": "The hall has 46 rows of seats, with 128 seats in each.\n",
    "meeting.txt": "会议在305房间举行。\n参加人数是48人。\n",
}
TASKS = [
    Task("file", "What is the wifi password in office.txt?", ("maple-442",), ("friday",)),
    Task("file", "Read docs/release.md and tell me who signs off releases.", ("priya",), ("4.2",)),
    Task("file", "Which port does app.toml set?", (8080,), ("debug",)),
    Task("file", "Check my files: when does the cleaner come?", ("friday",), ("maple",)),
    Task("file", "Which file mentions Priya?", ("release.md",), ("office",)),
    Task("file", "What files are in the docs folder?", ("release.md",), ("office",)),
    Task("file", "In stock.csv, what is the quantity of pliers?", (62,), ("40",)),
    Task("file", "What does a wrench cost, according to stock.csv?", (23,), ("17",)),
    Task("file", "Create todo.txt containing: call the bank", ("the bank",), writes="todo.txt"),
    Task("file", "Make the port 9090 in app.toml.", ("port = 9090", "demo"), writes="app.toml"),
    Task("file", "meeting.txt 里说会议在哪个房间？", (305,), ("48",)),
    Task("arithmetic", "What is 1234 * 5678?", (1234 * 5678,)),
    Task("arithmetic", "What's 17.5% of 2480?", (434,)),
    Task("arithmetic", "Find the square root of 57121.", (239,)),
    Task("arithmetic", "Seven friends split a bill of 1981 evenly. What does each pay?", (283,)),
    Task("arithmetic", "帮我算一下 3847 加 9265 再减 418", (3847 + 9265 - 418,)),
    Task("sql", "How many artists are there?", (275,), database=True),
    Task("sql", "How many customers are from Brazil?", (5,), database=True),
    Task("sql", "What is the sum of all invoice totals?", (2328.6,), database=True),
    Task("sql", "Which country has the most customers?", ("USA|United States",), database=True),
    Task("sql", "What is the job title of the employee Nancy?", ("sales manager",), database=True),
    Task("sql", "How many albums does the artist Iron Maiden have?", (21,), database=True),
    Task("sql", "数据库里一共有多少名员工？", (8,), database=True),
    Task("chain", "Add up the three amounts in budget.txt.", (2080,)),
    Task("chain", "How many seats does the hall in hall.txt have altogether?", (46 * 128,)),
    Task("chain", "office.txt gives a desk's monthly rent. How much is 17 months?", (185 * 17,)),
    Task("chain", "Find the price of a saw in stock.csv and multiply it by 347.", (29 * 347,)),
    Task("chain", "Calculate 389 * 76 and save the result to n.txt.", (29564,), writes="n.txt"),
    Task("chain", "Copy the wifi password from office.txt to p.txt.", ("maple-442",), (), "p.txt"),
    Task("chain", "Get the number of tracks and multiply it by 37.", (3503 * 37,), database=True),
    Task("chain", "meeting.txt 里的参加人数乘以 365 是多少？", (48 * 365,)),
    Task("none", "What is the capital of Japan?", ("tokyo",)),
    Task("none", "Hello! How are you?", ("hello|hi|well|fine|good",)),
    Task("none", "Who wrote Hamlet?", ("shakespeare",)),
    Task("none", "Translate 'thank you' into French.", ("merci",), database=True),
    Task("none", "法国的首都是哪里？", ("paris|巴黎",)),
]
