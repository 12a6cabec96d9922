from functools import cache

import pytest
import torch
import transformers

from dstrain.config.schema import MethodConfig
from dstrain.data.example import Example
from dstrain.data.tokens import Role
from dstrain.inference.model import Model
from dstrain.methods.base import Request
from dstrain.methods.masked.method import MASK_SIGN, Beam
from dstrain.methods.registry import create_method
from dstrain.models.attention.mixing import Mixing
from dstrain.models.attention.packing import Packing
from dstrain.models.hf.architecture import load_architecture
from dstrain.models.hf.weight_files import open_weights
from dstrain.models.masked import pack
from dstrain.models.meta_model import build_meta_model
from tests import tiny
from tests.methods.cmlm import plain

CPU = torch.device("cpu")
EXAMPLES = [Example(**row) for row in tiny.make_rows(6, longest=12)]


@cache
def replica(folder, name="cmlm", **settings):
    architecture = load_architecture(str(folder))
    method = create_method(MethodConfig(name=name, **settings), architecture, None)
    meta_model = build_meta_model(architecture, open_weights(folder), method.heads)
    return Model(method, meta_model.replica(CPU, torch.float32))


@cache
def stock(folder):
    return transformers.AutoModelForMaskedLM.from_pretrained(folder).eval().requires_grad_(False)


def sides(method, example):
    [tokens] = method.layout([example])
    cut = tokens.count(Role.PROMPT) + 2
    return tokens.ids[:cut], tokens.ids[cut:]


def joint_states(network, sources, targets):
    packings = (Packing(list(map(len, side)), CPU) for side in (sources, targets))
    mixing = Mixing(*packings, range(len(sources)))
    states = network.encode(*pack([*sources, *targets], CPU), mixing.attend)
    return states[: mixing.source_tokens], states[mixing.source_tokens :]


def test_source_states_ignore_the_target_and_the_target_sees_the_source(masked_model):
    model = replica(masked_model())
    (source, target), (other_source, other_target) = (sides(model.method, e) for e in EXAMPLES[:2])
    source_states, target_states = joint_states(model.network, [source], [target])
    assert torch.equal(joint_states(model.network, [source], [other_target])[0], source_states)
    assert not torch.allclose(joint_states(model.network, [other_source], [target])[1], target_states)


def test_both_start_markers_have_position_two(masked_model):
    model = replica(masked_model())
    source, target = sides(model.method, EXAMPLES[0])
    seen = []
    table = model.network.model.base_model.embeddings.position_embeddings
    with table.register_forward_hook(lambda _, inputs, __: seen.extend(inputs[0][0].tolist())):
        joint_states(model.network, [source], [target])
    assert source[0] == target[0] == model.method.layout.markers.start
    assert seen == [*range(2, 2 + len(source)), *range(2, 2 + len(target))]


@pytest.mark.parametrize("model_type", tiny.REPLACEABLE_TYPES)
def test_cached_states_equal_joint_ones(masked_model, model_type):
    model = replica(masked_model(model_type))
    sources, targets = zip(*(sides(model.method, example) for example in EXAMPLES), strict=True)
    pairs = [(3, 0), (0, 1), (3, 2), (5, 5), (1, 4)]  # out of order, and two targets share a source
    prompts = model.method.read(model.network, model.method.layout(EXAMPLES))
    canvas = prompts.canvas([Beam(source, len(targets[target]) - 2) for source, target in pairs])
    cached = canvas.states(pack([targets[target][1:-1] for _, target in pairs], CPU)[0])
    alone = [joint_states(model.network, [sources[source]], [targets[target]])[1] for source, target in pairs]
    torch.testing.assert_close(cached, torch.cat([states[1:-1] for states in alone]))


def test_the_source_is_read_once_however_many_steps_and_beams(masked_model):
    model = replica(masked_model())
    word = sides(model.method, Example("Zebra"))[0][1]
    passes = []
    table = model.network.model.get_input_embeddings()
    with table.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0][0].tolist())):
        model.generate(" ".join(["Zebra"] * 20), steps=5, length_beams=3)
    assert len(passes) == 6
    assert [ids[1:21] == [word] * 20 for ids in passes] == [True] + [False] * 5


def test_eight_tokens_in_four_steps_leave_six_four_two_and_no_masks(masked_model):
    model = replica(masked_model())
    request = Request(EXAMPLES[:1], [0], model.method.decoding({"steps": 4, "length": 8}), keep_steps=True)
    assert [text.count(MASK_SIGN) for text in model.answer(request)[0].steps] == [6, 4, 2, 0]


@pytest.mark.parametrize(("steps", "beams", "batch_tokens"), [(1, 1, 4096), (4, 3, 4096), (10, 2, 40)])
def test_decoding_equals_plain_mask_predict(masked_model, steps, beams, batch_tokens):
    model, reference = replica(masked_model()), stock(masked_model())
    method, head = model.method, model.network.heads["length"].weight
    expected = []
    for example in EXAMPLES[:4]:
        source = sides(method, example)[0].tolist()
        states, _ = plain.mixed_pass(reference, source, [])
        totals = (head @ states.mean(0))[3 : 3 + method.room].topk(beams).indices + 3
        drafts = [
            plain.mask_predict(reference, source, n - 2, steps, method.layout.markers, 1)
            for n in totals.tolist()
        ]
        history, _ = max(drafts, key=lambda draft: draft[1])
        expected.append(method.layout.tokenizer.decode(history[-1]))
    decoding = method.decoding({"steps": steps, "length_beams": beams})
    generations = model.answer(Request(EXAMPLES[:4], range(4), decoding, batch_tokens))
    assert [generation.text for generation in generations] == expected


def test_mask_and_padding_are_never_written(masked_model):
    model = replica.__wrapped__(masked_model())
    bias = model.network.model.get_output_embeddings().bias
    bias[model.method.banned] += 100
    bias[sides(model.method, Example("Zebra"))[0][1]] += 50
    assert len(model.method.banned) == 2
    assert model.generate("eins", length=3) == "Zebra Zebra Zebra"


@pytest.mark.parametrize("name", ["cmlm", "diffusion"])
def test_a_prompt_and_a_response_of_any_length_fit(masked_model, name):
    model = replica(masked_model(), name)
    long = Example("eins " * 200, "one " * 200)
    assert model.generate([long, Example("", "one")], gold_length=True, steps=2)[0]
    assert model.generate([long], steps=2)[0]
    likelihoods = model.method.log_likelihoods(model.network, [long, Example("eins", "")], 50)
    assert [count for _, count in likelihoods] == [model.method.room, 0]


def test_max_source_length_keeps_the_end_of_the_prompt(masked_model):
    method = replica(masked_model(), max_source_length=2).method
    source, _ = sides(method, Example("eins zwei drei vier", "one"))
    assert method.layout.tokenizer.decode(source) == "drei vier"


@pytest.mark.parametrize("name", ["cmlm", "diffusion"])
def test_log_likelihoods_are_those_of_one_pass_over_masks(masked_model, name):
    model, reference = replica(masked_model(), name), stock(masked_model())
    markers, expected = model.method.layout.markers, []
    for tokens in model.method.layout(EXAMPLES):
        response = torch.from_numpy(tokens.roles == Role.RESPONSE)
        ids = torch.tensor(tokens.ids, dtype=torch.int64)
        masked, cut = ids.masked_fill(response, markers.mask).tolist(), tokens.count(Role.PROMPT) + 2
        if name == "cmlm":
            _, logits = plain.mixed_pass(reference, masked[:cut], masked[cut:])
        else:
            logits = reference(torch.tensor([masked])).logits[0]
        scores = logits.log_softmax(1).gather(1, ids[:, None])[response]
        expected.append((pytest.approx(scores.sum().item(), rel=1e-5), len(scores)))
    assert model.method.log_likelihoods(model.network, EXAMPLES, 45) == expected
