"""The grammar behind the quickstart's German-English pairs. `python -m` on it writes them again."""

import itertools
import json
import random
from pathlib import Path

from dstrain import recipes

SUBJECTS = [
    ("der Mann", "the man"),
    ("die Frau", "the woman"),
    ("das Kind", "the child"),
    ("die Lehrerin", "the teacher"),
    ("der Arzt", "the doctor"),
    ("mein Bruder", "my brother"),
    ("meine Schwester", "my sister"),
    ("unser Nachbar", "our neighbor"),
    ("er", "he"),
]
VERBS = [
    ("kauft", "buys"),
    ("verkauft", "sells"),
    ("sucht", "looks for"),
    ("findet", "finds"),
    ("braucht", "needs"),
    ("sieht", "sees"),
]
ADJECTIVES = [("", ""), ("rot", "red"), ("grün", "green"), ("klein", "small"), ("neu", "new"), ("alt", "old")]
MASCULINE, FEMININE, NEUTER = ("einen", "en"), ("eine", "e"), ("ein", "es")
"""The article and the adjective's ending, in the accusative."""
OBJECTS = [
    (MASCULINE, "Hut", "hat"),
    (MASCULINE, "Tisch", "table"),
    (MASCULINE, "Schlüssel", "key"),
    (FEMININE, "Lampe", "lamp"),
    (FEMININE, "Tasche", "bag"),
    (NEUTER, "Buch", "book"),
    (NEUTER, "Auto", "car"),
    (NEUTER, "Haus", "house"),
]
TIMES = [("", ""), ("heute", "today"), ("jetzt", "now"), ("am Montag", "on Monday")]

SPLITS = {"train": slice(0, 1280), "valid": slice(1280, 1344)}


def pairs() -> list[dict[str, str]]:
    """Every sentence of the grammar once, shuffled."""
    rows = []
    for subject, verb, adjective, thing, time in itertools.product(
        SUBJECTS, VERBS, ADJECTIVES, OBJECTS, TIMES
    ):
        (article, ending), noun, english_noun = thing
        opening = (
            [time[0], verb[0], subject[0]] if time[0] else [subject[0], verb[0]]
        )  # the verb comes second
        german = [*opening, article, adjective[0] and adjective[0] + ending, noun]
        english_article = "an" if adjective[1].startswith("o") else "a"
        english = [subject[1], verb[1], english_article, adjective[1], english_noun, time[1]]
        rows.append({"prompt": _sentence(german), "response": _sentence(english)})
    random.Random(0).shuffle(rows)
    return rows


def write(folder: Path) -> None:
    rows = pairs()
    for name, split in SPLITS.items():
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows[split])
        (folder / f"quickstart-{name}.jsonl").write_text("".join(lines), encoding="utf-8")


def _sentence(words: list[str]) -> str:
    text = " ".join(filter(None, words))
    return f"{text[0].upper()}{text[1:]}."


if __name__ == "__main__":
    write(Path(recipes.__file__).parent)
