"""Model-written tasks for a model that has tools."""

from typing import NamedTuple

from tests.support.agents import tool

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def _tool(name, description, required, **properties):
    schema = {"type": "object", "properties": properties, "required": required}
    return tool(name, schema, description=description)


WEATHER = _tool(
    *("get_weather", "The weather in a city now.", ["city"]),
    city=TEXT,
    unit={**TEXT, "enum": ["celsius", "fahrenheit"]},
)
MONEY = _tool(
    *("convert_money", "Converts between currencies.", ["amount", "source", "target"]),
    amount={"type": "number"},
    source={**TEXT, "pattern": "^[A-Z]{3}$"},
    target={**TEXT, "pattern": "^[A-Z]{3}$"},
)
READ = _tool("read_file", "Reads lines of a file.", ["path"], path=TEXT, offset=WHOLE, limit=WHOLE)
WRITE = _tool(
    *("write_file", "Writes a file.", ["path", "content"]),
    path=TEXT,
    content=TEXT,
    append={"type": "boolean"},
)
EVENT = _tool(
    *("add_event", "Adds an event to the calendar.", ["title", "day"]),
    title=TEXT,
    day={**TEXT, "format": "date"},
    guests={"type": "array", "items": TEXT},
    place={"type": "object", "properties": {"city": TEXT, "room": TEXT}},
)
UNREAD = _tool("count_unread", "Counts the unread messages.", [])
TRAVEL, FILES, OFFICE = [WEATHER, MONEY], [READ, WRITE], [EVENT, UNREAD]


class Task(NamedTuple):
    tools: list
    question: str
    result: str | None = None
    """If set, each call gets it, and the model has a second turn."""
    fact: str | None = None
    """What an answer that uses the result has in it."""


TASKS = [
    Task(TRAVEL, "What is the weather in Oslo?", '{"celsius": -7, "sky": "snow"}', "7"),
    Task(TRAVEL, "How warm is it in Phoenix, in Fahrenheit?"),
    Task(TRAVEL, "Wie ist das Wetter in München?"),
    Task(TRAVEL, "Convert 249.99 US dollars to euros.", '{"amount": 231.45}', "231"),
    Task(TRAVEL, "I need Japanese yen for 80 British pounds. How many do I get?"),
    Task(TRAVEL, "Get the weather in Lima and in Cairo.", '{"celsius": 23}', "23"),
    Task(TRAVEL, "Check the weather in Rome, and convert 50 CHF to EUR."),
    Task(FILES, "Read the file notes/todo.txt.", "Buy 14 candles.", "14"),
    Task(FILES, "Show at most 20 lines of server.log, starting at offset 100."),
    Task(FILES, 'Write the line: print("hello") to hello.py.'),
    Task(FILES, "Write a file list.txt with the words red, green and blue, each on its own line."),
    Task(FILES, "Append the word done to status.txt."),
    Task(FILES, "Read C:\\Users\\me\\report.txt."),
    Task(FILES, "Read both a.csv and b.csv."),
    Task(OFFICE, "How many unread messages do I have?", '{"unread": 38}', "38"),
    Task(OFFICE, "Add a dentist's appointment on 3 March 2027."),
    Task(OFFICE, "Add a budget review on 2027-01-15, with the guests finance and legal."),
    Task(OFFICE, "Add the event Launch on 2027-05-02, in Lisbon, in room B2."),
    Task(OFFICE, "Add two events: Packing on 2027-06-01 and Moving on 2027-06-02."),
    Task(OFFICE, "Add the event Café ☕ on 2027-02-14."),
]
