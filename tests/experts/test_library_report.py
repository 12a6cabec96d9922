"""The report of a trained library, against what `evaluate` returned."""

import dstrain
from tests.experts.samples import TASKS
from tests.studies.pages import Page


def test_the_report_shows_what_evaluate_returned(copy, rows):
    scores = dstrain.evaluate(copy.path, rows, ["loss"], all_experts=True, bootstrap=40)
    page = Page(dstrain.report(copy.path))
    assert [row[:4] for row in page.tables["Experts: 3"][1:]] == [
        [name, "bottleneck", "6", "3"] for name in sorted(TASKS)
    ]
    assert page.tables["Each expert's loss on each task of rows.jsonl"][1:] == [
        [name, *(f"{scores['experts'][name][task]['loss']:#.4g}" for task in TASKS)] for name in sorted(TASKS)
    ]
    low, high = scores["intervals"]["loss"]
    assert page.tables["Scores"][1][1] == f"{scores['loss']:#.4g} [{low:#.4g}, {high:#.4g}]"
