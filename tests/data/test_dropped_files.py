"""A run that the release began on a folder, some of whose files it dropped."""

from types import SimpleNamespace

from dstrain.methods.base import Method
from dstrain.runs.record import RunRecord
from tests.data.formats.packing import workbook
from tests.data.samples import Letters, corpora, numbered, write


def record():
    corpus, _ = corpora("set")
    return RunRecord.model_construct(
        config={"data": {"train": "set", "order": "shuffled"}},
        steps=1,
        batch_size=1,
        max_length=512,
        base=None,
        data=corpus.fingerprint,
        data_summary=corpus.summary,
        corrections=Method.corrections(SimpleNamespace(layout=Letters()), corpus),
    )


def test_a_resume_says_which_file_was_left_out():
    write("set/a.jsonl", numbered(1))
    released = record()
    assert not released.corrections
    workbook("set/b.xlsx", Data=[["prompt", "response"], ["a", "b"]])
    assert record().changes_since(released)[-1].endswith("workbooks were left out, such as b.xlsx")
