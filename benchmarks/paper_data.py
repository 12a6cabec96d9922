"""Write the data of the three studies in benchmarks/papers, whose protocols are in docs/papers.md.

    python benchmarks/paper_data.py DATA

DATA has superni/ (Super-NaturalInstructions), copa_en/{train,val}.jsonl and xcopa/*/test.jsonl.
"""

import argparse
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from measuring import read_lines
from superni import is_meta_test, short_tasks, task_files

from dstrain.data.reading import read_examples

MOST_LABELS = 5
TASKS_OF_EACH_KIND = 4
TRAINING_ROWS = 160
TEST_ROWS = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--output", type=Path, default=Path("runs/papers/data"))
    options = parser.parse_args()
    data, output, superni = options.data, options.output, options.data / "superni"

    tasks = sorted(map(task_rows, task_files(superni, "train")), key=characters)
    seen = [rows for rows in tasks if rows[0]["choices"]][:TASKS_OF_EACH_KIND]
    seen += [rows for rows in tasks if not rows[0]["choices"]][:TASKS_OF_EACH_KIND]
    write(output / "seen-train.jsonl", (rows[:TRAINING_ROWS] for rows in seen))
    write(output / "seen-test.jsonl", (rows[TRAINING_ROWS:] for rows in seen))

    unseen = [rows[:TEST_ROWS] for rows in map(task_rows, task_files(superni, "test")) if rows[0]["choices"]]
    write(output / "unseen.jsonl", [*unseen, named(data / "copa_en/val.jsonl", "copa")])
    write(output / "copa-train.jsonl", [named(data / "copa_en/train.jsonl", "copa")])
    languages = sorted(data.glob("xcopa/*/test.jsonl"))
    write(output / "xcopa.jsonl", (named(file, file.parent.name) for file in languages))

    for file in short_tasks(superni, "train", instance_words=40, definition_words=75):
        copy(file, output / ("meta-test" if is_meta_test(file) else "meta-train"))
    for file in task_files(superni, "test"):
        copy(file, output / "test-tasks")


def task_rows(file: Path) -> list[dict]:
    """A task's rows, with the definition in the prompt, and the labels as choices if they are few."""
    examples = list(read_examples(str(file)))
    labels = sorted({example.response for example in examples})
    keys, choices = (
        ("task", "prompt", "response", "references"),
        labels if len(labels) <= MOST_LABELS else None,
    )
    return [
        {key: getattr(example, key) or None for key in keys} | {"choices": choices} for example in examples
    ]


def characters(rows: list[dict]) -> float:
    return sum(len(row["prompt"] + row["response"]) for row in rows) / len(rows)


def named(file: Path, task: str) -> list[dict]:
    keys = ("prompt", "response", "choices")
    return [{"task": task} | {key: row[key] for key in keys} for row in read_lines(file)]


def write(file: Path, tasks: Iterable[list[dict]]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for rows in tasks for row in rows))


def copy(file: str | Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    shutil.copyfile(file, folder / Path(file).name)


if __name__ == "__main__":
    main()
