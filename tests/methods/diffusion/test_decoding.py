import math

import pytest
import torch
import transformers

import dstrain
from dstrain.data.example import Example
from dstrain.inference.model import Model
from dstrain.methods.base import Request
from dstrain.methods.masked.decoding import lowest, masks_left
from tests import tiny
from tests.launching import train_here
from tests.loading import untrained

PROMPTS = [row["prompt"] for row in tiny.make_rows(4, seed=5)]


@pytest.fixture(scope="module")
def model(make_config):
    return Model(*untrained(make_config("unused", "data.max_length=24")))


def decode_plainly(stock, tokenizer, prompt, length, steps, schedule):
    """The paper's decoder on one prompt, with every logit. Returns the ids and their mean score."""
    mask, head = tokenizer.mask_token_id, tokenizer(prompt).input_ids
    response, scores = [mask] * length, [0.0] * length
    for step in range(1, steps + 1):
        logits = stock(torch.tensor([[*head, *response, tokenizer.sep_token_id]])).logits[0, len(head) : -1]
        logits[:, mask] = -math.inf
        new_scores, new_ids = (values.tolist() for values in logits.log_softmax(-1).max(-1))
        share = math.cos(math.pi * step / (2 * steps)) if schedule == "cosine" else 1 - step / steps
        again = sorted(range(length), key=new_scores.__getitem__)[: math.floor(length * share + 1e-9)]
        for position in range(length):
            if position in again:
                response[position] = mask
            elif response[position] == mask:
                response[position], scores[position] = new_ids[position], new_scores[position]
    return response, sum(scores) / length


def test_the_schedules_leave_the_papers_number_of_masks():
    assert [masks_left(10, step, 4, "cosine") for step in (1, 2, 3, 4)] == [9, 7, 3, 0]
    assert [masks_left(8, step, 4, "linear") for step in (1, 2, 3, 4)] == [6, 4, 2, 0]


def test_ties_mask_no_fewer():
    assert lowest(torch.zeros(7), [4, 3], [2, 1]).tolist() == [True, True, False, False, True, False, False]


@pytest.mark.parametrize("model_type", tiny.MASKED_TYPES)
@pytest.mark.parametrize(("steps", "schedule"), [(1, "cosine"), (4, "cosine"), (3, "linear"), (15, "linear")])
def test_decoding_equals_a_plain_loop(make_config, masked_model, model_type, steps, schedule):
    folder = masked_model(model_type)
    model = Model(*untrained(make_config("unused", f"model.name={folder}", "data.max_length=24")))
    stock = transformers.AutoModelForMaskedLM.from_pretrained(folder).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    examples = model.method.layout([Example(prompt) for prompt in PROMPTS])
    model.network.heads["length"].classifier[2].bias[12:] = -99  # so that no prompt is cut
    beams = model.method.read(model.network, examples).length_logits().topk(3).indices + 1

    expected = []
    for prompt, lengths in zip(PROMPTS, beams.tolist(), strict=True):
        drafts = [decode_plainly(stock, tokenizer, prompt, length, steps, schedule) for length in lengths]
        best, _ = max(drafts, key=lambda draft: draft[1])
        expected.append(tokenizer.decode(best, skip_special_tokens=True).strip())
    assert model.generate(PROMPTS, steps=steps, schedule=schedule, length_beams=3) == expected


def test_steps_show_the_masks_going(model):
    request = Request(
        [Example(PROMPTS[0])], [0], model.method.decoding({"length": 10, "steps": 4}), keep_steps=True
    )
    [generation] = model.answer(request)
    assert [text.count("▒") for text in generation.steps] == [9, 7, 3, 0]
    assert generation.steps[-1] == generation.text


def test_the_gold_length_is_the_responses_own(model):
    examples = [Example(PROMPTS[0], "one two three"), Example(PROMPTS[1], "red")]
    expected = [model.generate(PROMPTS[0], length=3), model.generate(PROMPTS[1], length=1)]
    assert model.generate(examples, gold_length=True) == expected


def test_samples_follow_the_seed_and_not_the_batching(model):
    def sample(seed, batch_tokens):
        decoding = model.method.decoding({"temperature": 1.0, "seed": seed, "length": 8})
        return model.answer(Request([Example("eins")] * 3, [0, 1, 2], decoding, batch_tokens))

    assert sample(1, 4096) == sample(1, 1) != sample(2, 4096)
    assert len(set(sample(1, 4096))) == 3
    assert model.generate(PROMPTS, temperature=1e-6) == model.generate(PROMPTS)


def test_a_prompt_longer_than_the_model_loses_its_middle(model):
    read, tokenizer = [], model.method.architecture.tokenizer.stock
    table = model.network.model.get_input_embeddings()
    with table.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].flatten().tolist())):
        model.generate("Hund " * 200 + "eins " * 16 + "zwei", length=4)
    expected = ["<s>", *["▁Hund"] * 9, *["▁eins"] * 7, "▁zwei", "</s>", *["<mask>"] * 4, "</s>"]  # 24 tokens
    assert tokenizer.convert_ids_to_tokens(read[0]) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 99}, "room for 21"),
        ({"gold_length": True}, "needs a response"),
        ({"step": 2}, "no decoding option 'step'"),
    ],
)
def test_bad_options_are_explained(model, options, message):
    with pytest.raises(dstrain.UserError, match=message):
        model.generate(PROMPTS, **options)


def test_a_model_learns_to_answer_with_lengths_of_its_own(tmp_path, make_config):
    rows = [{"prompt": "eins", "response": "one"}, {"prompt": "rot Hund", "response": "red dog and cat"}]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows * 8)
    settings = ("train.steps=50", "train.batch_size=16", "train.lr=0.03", "method.weighting=constant")
    outcome = train_here(
        make_config(tmp_path / "run", f"data.train={data}", "method.length_weight=5", *settings)
    )
    assert dstrain.load(outcome.model).generate(["eins", "rot Hund"], length_beams=1) == [
        "one",
        "red dog and cat",
    ]
