import json
import re
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dstrain.config.instructions import Instructions
from dstrain.data.example import Cut, Example, Message
from dstrain.data.fitting import Limits, fit
from dstrain.data.instructions import InstructedLayout, Prompter
from dstrain.data.tally import ADDED_PART, Tally
from dstrain.data.tokens import Role, Tokens
from tests.data.samples import Letters, corpora, spelt, write
from tests.data.test_fitting import rows

LONG = "a b c d e f g h i j"
CONTEXT_CUT = "truncated: the context was cut, at max_length"
TURNS_CUT = "truncated: the conversation lost its oldest turns, at max_length"


def trained(row, max_length, **data):
    train, _ = corpora(write("rows.jsonl", [row | {"response": "R"}]), max_length, **data)
    return spelt(train)[0], train.example(0).cuts


@pytest.mark.parametrize("column", ["input", "context", "passage"])
def test_the_context_loses_its_end_and_the_instruction_stays(column):
    row = {"system": "S", "instruction": "Do it", column: LONG}
    assert trained(row, 19) == ("^S|Do it\n\na b c |R$", (Cut(16, "context", 13),))
    assert trained(row, 19, truncation="prompt_start") == (
        "^| d e f g h i j|R$",
        (Cut(1, "prompt", 1), Cut(2, "prompt", 12)),
    )


def test_an_instruction_that_just_fits_is_whole_and_a_longer_one_loses_its_middle():
    row = {"instruction": "Do it now", "context": LONG}
    assert trained(row, 13) == ("^Do it now|R$", (Cut(10, "context", 21),))
    assert trained(row, 9) == ("^Do ow|R$", (Cut(4, "prompt", 4), Cut(6, "context", 21)))


def test_a_context_inside_a_template_is_cut_there():
    text, _ = trained({"context": LONG, "question": "Why?"}, 23, template="Read: {context}\nQ: {question}")
    assert text == "^Read: a b c\nQ: Why?|R$"


def test_the_longer_of_two_contexts_is_cut_first():
    text, _ = trained({"instruction": "Do", "input": "x y", "context": LONG}, 20)
    assert text == "^Do\n\nx y\n\na b c d|R$"


@pytest.mark.parametrize(
    "row", [{"inputs": f"Task: {LONG} Why?"}, {"prompt": "", "input": f"Task: {LONG} Why?"}]
)
def test_an_undivided_prompt_keeps_both_ends(row):
    assert trained(row, 16) == ("^Task: j Why?|R$", (Cut(7, "prompt", 18),))


def test_the_system_text_stays_unless_it_crowds_the_question_out():
    assert trained({"system": "Be brief", "prompt": LONG}, 17)[0] == "^Be brief|a  j|R$"
    assert re.fullmatch(r"\^a b.*i j\|Why\|R\$", trained({"system": LONG, "prompt": "Why"}, 19)[0])


@pytest.mark.parametrize(
    "instructions", [None, {"positives": 1, "exemplar": "instance", "random_reference": True}]
)
def test_a_task_keeps_its_definition_and_its_closing(instructions):
    instances = [{"input": f"{number} {LONG} Why?", "output": list("VWXYZ")} for number in range(4)]
    task = {
        "Definition": ["Answer."],
        "Positive Examples": [{"input": "x", "output": "y"}],
        "Instances": instances,
    }
    name = write("task1.json", json.dumps(task))

    def texts(max_length):
        prompter = instructions and Prompter(Instructions.parse(instructions))
        return spelt(
            corpora(name, max_length, prompter and InstructedLayout(Letters(), prompter, max_length))[0]
        )

    head = "^Definition: Answer.\n\nNow complete the following example -\nInput: "
    for number, (cut, whole) in enumerate(zip(texts(88), texts(512), strict=True)):
        assert cut == f"{head}{number} a b  Why?\nOutput:{whole[-3:]}"


def test_a_long_conversation_becomes_several_examples_and_each_turn_is_trained_once():
    train, _ = corpora(rows("ab|CD$ef|GH$ij|KL"), max_length=13)
    assert spelt(train) == ["^ab|CD$", "^ef|GH$ij|KL$"]
    assert train.counts == {TURNS_CUT: 1, ADDED_PART: 1}
    assert [train.example(index).origin for index in (0, 1)] == [
        "rows.jsonl, line 1, turn 1",
        "rows.jsonl, line 1",
    ]
    assert train.example(1).cuts == (Cut(1, "turns", 2),)


def test_a_turn_that_cannot_fit_is_counted_and_costs_no_other():
    train, _ = corpora(rows("a|B$c|DDDDDDDD$e|F"), max_length=8)
    assert spelt(train) == ["^a|B$", "^e|F$"]
    [portion] = train.portions
    dropped = "dropped: the response leaves no room for the prompt within max_length"
    assert portion.entry.manifest.tally.samples[dropped] == ["rows.jsonl, line 1, turn 2"]


def test_responses_are_cut_to_their_limit_before_turns_go():
    train, _ = corpora(rows("a|BBBB$c|DDDD$e|FFFF"), max_length=11, max_response_length=2)
    assert spelt(train) == ["^a|BB$", "^c|DD$e|FF$"]


@dataclass(frozen=True)
class Reversed:
    """A plug-in's layout that knows nothing of truncation: it writes the last turn's prompt backwards."""

    fingerprint: str = "reversed"

    def __call__(self, examples):
        return [
            Tokens.join((list(map(ord, row.prompt[::-1])), Role.PROMPT), ([ord(row.response)], Role.RESPONSE))
            for row in examples
        ]


def test_a_plug_ins_layout_keeps_the_instruction_wherever_it_puts_it():
    text, _ = trained({"instruction": "Do it", "context": LONG}, 12, layout=Reversed())
    assert len(text) == 12 and text.endswith("\n\nti oDR")


def words(alphabet, most):
    return st.lists(st.text(alphabet, min_size=1, max_size=3), min_size=1, max_size=most).map(" ".join)


@given(
    system=st.none() | words("st", 2),
    earlier=st.lists(st.tuples(words("qr", 4), words("AB", 3)), max_size=5),
    instruction=words("ij", 4),
    context=words("cd", 20),
    response=words("YZ", 3),
    max_length=st.integers(5, 70),
)
def test_any_cut_is_within_the_limit_and_keeps_the_task(
    system, earlier, instruction, context, response, max_length
):
    opening = [Message("system", system)] * bool(system)
    history = opening + [
        Message(*turn) for pair in earlier for turn in zip(("user", "assistant"), pair, strict=True)
    ]
    row = Example(f"{instruction}\n\n{context}", response, tuple(history), passages=((len(context), 0),))
    [whole], tally = Letters()([row]), Tally()
    fitted = fit(row, whole, Letters(), Limits(max_length), tally)
    texts = ["".join(map(chr, tokens.ids)) for _, tokens in fitted]
    assert all(len(text) <= max_length for text in texts)
    assert (texts == ["".join(map(chr, whole.ids))] and not tally.counts) == (len(whole) <= max_length)

    dropped = sum(count for reason, count in tally.counts.items() if reason.startswith("dropped"))
    answers = [answer for text in texts for answer in re.findall(r"\|([A-Z ]+)\$", text)]
    expected = [*(answer for _, answer in earlier), response]
    assert len(answers) + dropped == len(expected) and (dropped or answers == expected)

    start = "^" + (f"{system}|" if system else "")
    if all(
        len(f"{start}{asked}|{answer}$") <= max_length
        for asked, answer in [*earlier, (instruction, response)]
    ):
        assert all(text.startswith(start) for text in texts)
        assert all(any(f"{asked}|{answer}$" in text for text in texts) for asked, answer in earlier)
        [kept] = re.findall(rf"[\^|$]{instruction}(?:\n\n([cd ]+))?\|{response}\$$", texts[-1])
        assert context.startswith(kept.rstrip("cd"))
