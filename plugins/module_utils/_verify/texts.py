"""The fixed prompts. A baseline names each by its digest, so one that is changed here is simply not compared."""

# ruff: noqa: RUF001

from __future__ import annotations

import re
import time
from typing import Callable, NamedTuple

PROSE = (
    "The ferry left the harbour at seven, and by eight the island was only a grey line behind us. My sister stood at "
    "the rail with a cup of tea in one hand and a map in the other. She had never been to the mainland before, and she "
    "wanted to know the name of every town that we would pass on the way to the city. I told her that the train would "
    "take about four hours, and that there would be plenty of time to look out of the window. Bread rises because "
    "yeast feeds on the sugar in the flour and gives off a gas. The gas is trapped in the dough, which grows to twice "
    "its size in an hour or two. In the oven the heat kills the yeast, the water turns to steam, and the crust becomes "
    "brown and hard. A baker who is in a hurry can put the dough in a warm place, but a slow rise gives a better "
    "taste. The council met on Tuesday to decide whether the old bridge should be repaired or replaced. Most of the "
    "people who spoke were in favour of a new one, although nobody could say where the money would come from."
)
CHINESE = (
    "春天到了，村子后面的山上开满了花。每天早上，爷爷都会带着他的小狗去河边散步，然后到市场买一些新鲜的蔬菜和水果。"
    "他常常对我说，身体健康是最重要的事情，所以一定要多运动，按时吃饭，晚上早一点睡觉。"
)
CODE = '''def count_words(path):
    """Return how often each word occurs in the file."""
    counts = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            for word in line.lower().split():
                counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda item: item[1], reverse=True)
'''
DIALOGUE = (
    "Customer: I ordered a lamp two weeks ago, and it still has not arrived.\n"
    "Agent: I am sorry to hear that. Could you give me the number of your order, please?\n"
    "Customer: Yes, of course. I have it here on my phone.\n"
    "Agent: Thank you. The parcel is at your local post office, and you can pick it up today.\n"
)
CHAT = [
    {"role": "user", "content": "My tomato plants have yellow leaves."},
    {"role": "assistant", "content": "How often do you water them?"},
    {"role": "user", "content": "Twice a day. What should I change, and why?"},
]
STORY = "From a notebook:\n" + PROSE[:700]  # which begins like no other prompt
# Under one block of the cache, so that asking again never finds a cached prefix.
SHORT = (
    "The best way to learn a language is to",
    "When the storm had passed, the",
    "import json\n\ndef load(",
    "A triangle has three sides, and a",
    "Dear Anna, thank you for the",
    "To make a good soup, first",
)
OPEN_ENDED = (
    "She opened the",
    "My favourite",
    "They went to the",
    "It was a",
    "He said that",
    "We sat on the",
    "I need to",
    "Once",
)
# Each pair means about the same.
PAIRS = (
    ("A cat is sleeping on the sofa.", "A kitten takes a nap on the couch."),
    ("The bank has raised its interest rates.", "Borrowing money is now more expensive."),
    ("How do I bake bread?", "Mix flour, water and yeast, and put the dough in a hot oven."),
    ("The film was dull, and far too long.", "I was bored by this endless movie."),
    ("Anna took the train from Paris to Rome.", "She travelled to Italy by rail."),
    ("My computer does not start.", "The laptop is broken, and its screen stays dark."),
)


class Window(NamedTuple):
    prompt: str
    sequel: str  # what the text really says next


def _windows(text: str, unit: str, width: int, step: int) -> list[Window]:
    """No two begin alike, so that no server meets a cached prefix."""
    units = re.findall(unit, text)
    return [
        Window("".join(units[at - width : at]).lstrip(" "), "".join(units[at : at + 6]))
        for at in range(width, len(units) - 1, step)
    ]


ENGLISH = _windows(PROSE, r"\s*\S+", 16, 3)
FOR_ADAPTERS = ENGLISH[::3]
WINDOWS = [
    *ENGLISH,
    *_windows(CHINESE, ".", 10, 11),
    *_windows(CODE, r"\s*\w+|\s*[^\w\s]+", 16, 4),
    *_windows(DIALOGUE, r"\s*\S+", 14, 4),
]

# Their lengths share no factor, so lines do not repeat, and any stretch has about the same number of tokens.
_WHO = ("miller", "captain", "weaver", "doctor", "farmer", "priest", "tailor")
_DID = ("bought", "sold", "lost", "stored", "borrowed")
_WHAT = ("salt", "wool", "rope", "tea", "nails", "paper", "honey", "coal", "glass", "rice", "soap")
_GUESTS = ("Odrun Velmaquist of Tarnwick", "Ysolde Brakkenhurst of Quillmere", "Fenwald Okonkwe of Zarrowby")
FILLED = 0.97  # of the tokens that are asked for
LEDGER_SEQUEL = " Brakkenhurst of Quillmere"


def has_date(prompt: str) -> bool:
    """Some chat templates put today's date into every prompt."""
    return time.strftime("%Y") in prompt


def ledger(lines: int, title: str = "Ledger of the harbour") -> str:
    """A text of any length. It ends by beginning a name that stands only in its middle."""
    rows = [
        f"The {_WHO[at % 7]} {_DID[at % 5]} {11 + at * 37 % 89} boxes of {_WHAT[at % 11]}.\n" for at in range(lines)
    ]
    for number, guest in reversed(list(enumerate(_GUESTS))):
        rows.insert(lines * (1 + 4 * number) // 10, f"A guest came: {guest}.\n")
    return f"{title}\n{''.join(rows)}The guests were {_GUESTS[0]}, Ysolde"


def ledger_lines(count: Callable[[str], int], tokens: int) -> int | None:
    """How long a ledger has just under so many tokens, by the server's `count` of two short ones."""
    least, more = (count(ledger(lines, f"{lines} of the harbour")) for lines in (0, 22))
    return int(FILLED * (tokens - least) * 22 / (more - least)) if 0 < least < min(more, tokens) else None
