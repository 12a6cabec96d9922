from dataclasses import dataclass

import pytest
from tokenizers import Regex, models, normalizers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from dstrain.data.tokenizer import Tokenizer
from dstrain.data.tokens import Role, Tokens
from tests import tiny, tiny_lms
from tests.data.samples import corpora, numbered, write


@dataclass(frozen=True)
class Plain:
    tokenizer: Tokenizer

    @property
    def fingerprint(self):
        return self.tokenizer.fingerprint

    def __call__(self, examples):
        encoded = (self.tokenizer.encode([example.prompt, example.response]) for example in examples)
        return [Tokens.join((prompt, Role.PROMPT), (response, Role.RESPONSE)) for prompt, response in encoded]


def without_unknown_token():
    vocabulary = {letter: number for number, letter in enumerate("abcdefghijklmnopqrstuvwxyz \n")}
    return PreTrainedTokenizerFast(tokenizer_object=Backend(models.BPE(vocabulary, [])))


def warnings_of(stock, rows, caplog):
    write("rows.jsonl", [{"prompt": prompt, "response": response} for prompt, response in rows])
    for _ in range(2):  # the second start has it from the cache
        caplog.clear()
        corpora("rows.jsonl", layout=Plain(Tokenizer(stock)))
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


ROWS = [("a cat", "a dog"), ("say it", "he said 你好 to me"), ("你 too", "yes"), *[("a", "b")] * 5]


@pytest.mark.parametrize(("stock", "lost"), [(tiny.make_tokenizer, "你好"), (without_unknown_token, "你")])
def test_the_share_of_rows_that_lose_text_is_given_with_an_example(stock, lost, caplog):
    [warning] = warnings_of(stock(), ROWS, caplog)
    assert warning.startswith("rows.jsonl: 2 of 8 rows (25.0%) with text that the tokenizer cannot spell.")
    assert f"rows.jsonl, line 2: '{lost}' in 'say it\\nhe said 你好 to me'" in warning


def test_a_tokenizer_of_bytes_loses_nothing(caplog):
    rows = [*ROWS, ("code", "if a:\n\t{b} <unk> \u200b\ufffd é 🙂")]
    assert warnings_of(tiny_lms.make_byte_tokenizer(), rows, caplog) == []


def test_line_breaks_count_only_within_a_response(caplog):
    rows = [("a\n\nb", "c"), ("a", "b\n"), ("a", "one\n  two"), ("a", "b")]
    stock = tiny.make_tokenizer()
    stock.backend_tokenizer.normalizer = normalizers.Replace(Regex(r"\s+"), " ")  # as T5's does
    [warning] = warnings_of(stock, rows, caplog)
    assert "1 of 4 rows (25.0%) with line breaks in the response" in warning
    assert "line 3: '\\n' in 'one\\n  two'" in warning


def test_a_large_source_does_not_hide_a_small_one_that_is_all_lost(caplog):
    large = write("large.jsonl", [*numbered(99), {"prompt": "é", "response": "a"}])
    small = write("small.jsonl", numbered(2, "你"))
    corpora([large, small], layout=Plain(Tokenizer(tiny.make_tokenizer())))
    assert "small.jsonl: 2 of 2 rows (100.0%) with text that" in caplog.text
    assert "and 1 in other sources" in caplog.text
