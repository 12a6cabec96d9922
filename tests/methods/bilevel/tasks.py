"""A synthetic folder in the layout of Super-NaturalInstructions."""

import json

from tests import tiny

CATEGORIES = {"task1_a": "Colours", "task2_b": "Animals", "task3_c": "Text Matching", "task4_d": "Unseen"}


def write_tasks(folder, rows=5):
    (folder / "tasks").mkdir()
    for seed, (name, category) in enumerate(CATEGORIES.items()):
        pairs = [
            {"input": f"{row['prompt']} {number}", "output": row["response"]}
            for number, row in enumerate(tiny.make_rows(rows + 3, seed, longest=3))
        ]
        task = {
            "Definition": [f"rot {seed}"],
            "Categories": [category],
            "Positive Examples": [pair | {"explanation": "gut"} for pair in pairs[:2]],
            "Negative Examples": [pairs[2] | {"explanation": "schlecht"}],
            "Instances": [pair | {"output": [pair["output"]]} for pair in pairs[3:]],
        }
        (folder / "tasks" / f"{name}.json").write_text(json.dumps(task))
    (lists := folder / "splits" / "default").mkdir(parents=True)
    *train, test = CATEGORIES
    (lists / "train_tasks.txt").write_text("\n".join(train))
    (lists / "test_tasks.txt").write_text(test)
    return folder
