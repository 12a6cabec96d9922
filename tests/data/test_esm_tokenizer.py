"""ESM's tokenizer, for which dstrain builds the backend that transformers lacks."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dstrain.data.tokenizer import Tokenizer
from tests import tiny


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(tiny.make_protein_tokenizer(tmp_path_factory.mktemp("proteins")))


@given(st.lists(st.sampled_from([*"ACDKM.- \n\tJjké<>", "<null_1>"])).map("".join))
def test_ids_equal_the_stock_tokenizers(tokenizer, text):
    assert tokenizer.encode([text]) == [tokenizer.stock(text, add_special_tokens=False).input_ids]


@given(st.lists(st.sampled_from(["A", " ", "<mask>", "<eos>", "<cls>", "<pad>"])).map("".join))
def test_text_never_gives_a_control_token(tokenizer, text):
    residue, unknown = tokenizer.stock.convert_tokens_to_ids(["A", "<unk>"])
    [ids] = tokenizer.encode([text])
    assert [token for token in ids if token != unknown] == [residue] * text.count("A")


def test_a_template_does_give_control_tokens(tokenizer):
    [spans] = tokenizer.encode_template(["A<mask>C"])
    assert [token for token, _, _ in spans] == tokenizer.stock.convert_tokens_to_ids(["A", "<mask>", "C"])


def test_decoding_joins_the_residues(tokenizer):
    assert tokenizer.decode(tokenizer.stock("MK T-A").input_ids) == "MKT-A"


def test_a_pickled_copy_is_the_same(tokenizer):
    texts = ["MK<mask>T"]
    expected, copy = tokenizer.encode(texts), pickle.loads(pickle.dumps(tokenizer))
    assert (copy.encode(texts), copy.fingerprint) == (expected, tokenizer.fingerprint)
