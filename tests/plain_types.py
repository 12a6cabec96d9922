"""Judge a finished run of any model type by plain transformers and PyTorch, one example at a time."""

import inspect

import pytest
import torch
import torch.nn.functional as F
import transformers

from dstrain.runs.folder import open_run
from dstrain.training.spec import build_run_spec
from tests.methods.diffusion import plain as diffusion
from tests.reference import logged, train_plainly
from tests.tiny_types import AUTO_CLASSES


def load_stock(folder, family):
    """With eager attention and experts, and with every weight from the folder."""
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    if type(transformers.AutoConfig.from_pretrained(folder)) not in AUTO_CLASSES[family]._model_mapping:
        family = "seq2seq"  # where transformers lists its speech models, whose text model is causal
    model, report = AUTO_CLASSES[family].from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **eager
    )
    assert not report["missing_keys"], f"{folder.name} lacks {min(report['missing_keys'])}"
    with torch.device("meta"):
        fresh = type(model)(model.config)
    for name, parameter in fresh.named_parameters():  # loading thaws sinusoidal positions
        model.get_parameter(name).requires_grad_(parameter.requires_grad)
    return model.eval()


def example_losses(model, example, start):
    """The summed cross-entropy of the example's answer, and transformers' own load-balancing loss."""
    ids, answer = torch.tensor(example.ids).long(), torch.tensor(example.answer)
    options = {"use_cache": False, **({"output_router_logits": True} if router_weight(model) else {})}
    if start is None:
        output = model(input_ids=ids[None], **options)
        logits = output.logits[0, :-1][answer[1:]]
    else:
        options |= {"labels": ids[answer][None]} if router_weight(model) else {}  # or there is no such loss
        inputs = F.pad(ids[answer][:-1], (1, 0), value=start)
        output = model(input_ids=ids[~answer][None], decoder_input_ids=inputs[None], **options)
        logits = output.logits[0]
    balance = sum(output.get(f"{side}aux_loss", 0) for side in ("", "encoder_", "decoder_"))
    return F.cross_entropy(logits.float(), ids[answer], reduction="sum"), balance


def router_weight(model):
    """The weight that transformers gives the load-balancing loss, when it is asked for that loss."""
    has_loss = hasattr(inspect.getmodule(model), "load_balancing_loss_func")
    has_experts = any("expert" in name or "moe" in name for name, _ in model.named_parameters())
    weight = getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", 0))
    return weight if has_loss and has_experts else 0


def step_losses(model, spec, step):
    """A step's loss and its router's loss."""
    examples, architecture = spec.step_source(step), spec.method.architecture
    if info := architecture.diffusion:
        plain = diffusion.Plain(model, info.mask_token_id, info.shift, info.block_size)
        return diffusion.step_loss(plain, examples, spec.config.train.seed, step), torch.zeros(())
    start = decoder_start(model) if architecture.family == "seq2seq" else None
    summed, balances = zip(*(example_losses(model, example, start) for example in examples), strict=True)
    balance = sum(len(example) * own for example, own in zip(examples, balances, strict=True))
    scored = sum(int(example.answer.sum()) for example in examples)
    return sum(summed) / scored, torch.as_tensor(balance / sum(map(len, examples)))


def decoder_start(model):
    """The token with which transformers begins to generate."""
    settings = model.generation_config
    return (
        settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    )


@torch.no_grad()
def assert_causal(model, family):
    """A model that sees the tokens which it is to predict has a loss that teaches it nothing."""
    ids = torch.arange(6, 25).repeat(2, 1)
    ids[1, 9:] += 30
    inputs = {"input_ids": ids} if family == "causal" else {"input_ids": ids % 30, "decoder_input_ids": ids}
    one, other = model(**inputs, use_cache=False).logits[:, :9]
    assert torch.allclose(one, other, atol=1e-3 * one.std().item()), "its logits depend on later tokens"


def assert_like_transformers(config, tolerance=1e-3):
    """The run's losses and gradients are those of plain training, and so is its export's loss."""
    spec, weight = build_run_spec(config), config.train.router_loss_weight
    family = spec.method.architecture.family
    model, losses = load_stock(spec.method.architecture.folder, family), []
    if not spec.method.architecture.diffusion:
        assert_causal(model, family)
    weight = router_weight(model) if weight is None else weight

    def step_loss(step):
        loss, balance = step_losses(model, spec, step)
        losses.append((loss.item(), balance.item()))
        return loss + weight * balance

    parameters = {name: own for name, own in model.named_parameters() if own.requires_grad}
    for parameter in parameters.values():  # dstrain gives an unused weight a zero gradient
        parameter.grad = torch.zeros_like(parameter)
    rates = [spec.schedule.rate(step) for step in range(1, spec.schedule.steps + 1)]
    trace = train_plainly(parameters, step_loss, rates, config.train)
    expected = {"loss": [loss for loss, _ in losses], "grad_norm": trace.grad_norms}
    if weight:
        expected["router_loss"] = [balance for _, balance in losses]
    for key, values in expected.items():
        ours = logged(config.output, key)
        assert ours == pytest.approx(values, rel=tolerance), f"{key} is {ours}, not {values}"
    with torch.no_grad():
        exported = load_stock(open_run(config.output).model, family)
        ours, theirs = (step_losses(one, spec, 1)[0].item() for one in (exported, model))
    assert ours == pytest.approx(theirs, rel=tolerance), f"the export's loss is {ours}, not {theirs}"
