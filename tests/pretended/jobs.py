"""What the tests of this folder do on each rank. All of it shares one launch."""

import logging
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import dstrain
from dstrain.config.loading import load_config
from dstrain.kernels import cross_entropy, cross_entropy_hessian, masking, neumann
from dstrain.models.attention.packed import attend
from dstrain.models.attention.packing import Packing
from dstrain.preflight.machine import run_checks
from dstrain.profiling import benchmark, hardware
from dstrain.training.dry_run import dry_loop
from dstrain.training.spec import build_run_spec
from dstrain.training.trainer import Trainer
from tests.inference.harness.samples import as_lm, ask
from tests.pretended.events import counted


def everything(ranks, runs, counted_runs, harness_runs, scratch):
    ranks.connect()
    with mock.patch.object(logging.getLogger("dstrain.kernels.self_check"), "warning") as fell_back:
        results = {
            "doctor": run_checks(ranks, scratch),
            "planted": planted_faults(ranks.device),
            "other GPU": launches_on_the_other_gpu(ranks.device),
            "runs": {name: train_resume_and_generate(ranks, config) for name, config in runs.items()},
            "harness": {
                name: harness_answers(dstrain.load(runs[name]["output"], device=other_than(ranks.device)))
                for name in harness_runs
            },
            "waits": {name: waits(ranks, config) for name, config in counted_runs.items()},
            "bench": bench(ranks, counted_runs["diffusion"], Path(scratch, "trace.json")),
            "head": head(ranks.device),
            "attention": attention_kernels(ranks.device),
        }
    return results | {"fallbacks": [call.args[0] for call in fell_back.call_args_list]}


def other_than(device):
    return torch.device("cuda", 1 - device.index)


def planted_faults(device):
    host, own = torch.ones(8), torch.ones(8, device=device)

    class HostTensorInBackward(torch.autograd.Function):
        forward = staticmethod(lambda ctx, values: values.clone())
        backward = staticmethod(lambda ctx, grad: grad * host)

    def launch_without_a_guard():
        with mock.patch.object(neumann, "device_of", lambda tensor: torch.cuda.device(device)):
            neumann.self_check(other_than(device))

    faults = {
        "kernel": lambda: neumann.launch(own.clone(), own.clone(), host, 0.1, 1),
        "collective": lambda: dist.all_reduce(host),
        "matmul": lambda: own @ host,
        "wrong GPU": launch_without_a_guard,
        "backward": lambda: HostTensorInBackward.apply(own.clone().requires_grad_()).sum().backward(),
        "numpy": lambda: own.numpy(),
    }
    return {name: error_of(fault) for name, fault in faults.items()}


def error_of(work):
    try:
        work()
    except (RuntimeError, TypeError) as error:
        return str(error)
    return None


def launches_on_the_other_gpu(device):
    with counted() as events:
        for kernel in (masking, cross_entropy, cross_entropy_hessian, neumann):
            kernel.self_check(other_than(device))
    return events


def train_resume_and_generate(ranks, config):
    with counted() as training:
        for stop in (1, None):
            outcome = Trainer(load_config(config, [f"train.stop_after={stop or 'null'}"]), ranks).run(False)
    model = dstrain.load(outcome.model, device=other_than(ranks.device))
    with counted() as generating:
        texts = model.generate(["eins zwei", "Hund"])
    return {"training": training, "generating": generating, "texts": texts}


def harness_answers(model):
    """Two choices that share their context, and a generation."""
    lm = as_lm(model, draws=2)
    scores = ask(lm, "loglikelihood", [("Hund und Katze", " dog and"), ("Hund und Katze", " cat")], [0, 0])
    texts = ask(lm, "generate_until", [("Hund", {"until": ["o"], "max_gen_toks": 2})])
    return {"likelihoods": [log_p for log_p, _ in scores], "texts": texts}


def waits(ranks, config):
    """In each micro-batch of a third step, and in the rest of it."""
    spec = build_run_spec(config := load_config(config))
    loop = dry_loop(spec, spec.meta_model(), ranks, 3)
    loop.take_step(1)
    loop.take_step(2)
    engine, passes = loop.train_module.engine, []

    def watched(work):
        def run(argument):
            with counted() as events:
                result = work(argument)
            passes.append(events)
            return result

        return run

    engine.forward, engine.backward = watched(engine.forward), watched(engine.backward)
    with counted() as step:
        loop.take_step(3)
    engine.close()
    micro_batches = [forward + backward for forward, backward in zip(passes[::2], passes[1::2], strict=True)]
    return {"micro-batches": micro_batches, "rest": step - sum(micro_batches, Counter())}


def bench(ranks, config, trace):
    with mock.patch.multiple(hardware, _SIDES=(16,), _LEAST_SECONDS=0.01):
        config = load_config(config)
        sizes = [config.train.micro_batch_tokens]
        return asdict(benchmark.run_benchmark(config, None, ranks, sizes, 1, 1, str(trace)))


def head(device):
    """A vocabulary of 21 in three chunks, by its first and second derivatives, beside fp32 on the host."""
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator).bfloat16() for shape in ((9, 8), (21, 8), (21,))]
    targets = torch.randint(21, (9,), generator=generator)

    def derivatives(place, dtype):
        inputs = [part.to(place, dtype).requires_grad_() for part in values]
        labels = targets.to(place), torch.ones(9, device=place)
        loss = cross_entropy_hessian.twice_differentiable_cross_entropy(*inputs, *labels, chunk_bytes=130)
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        slope = sum((grad * part.detach()).sum() for grad, part in zip(first, inputs, strict=True))
        return [part.detach().float().cpu() for part in (loss, *first, *torch.autograd.grad(slope, inputs))]

    with counted() as events:
        ours = derivatives(device, torch.bfloat16)
    pairs = zip(ours, derivatives(torch.device("cpu"), torch.float32), strict=True)
    return {"events": events, "errors": [float((got - right).norm() / right.norm()) for got, right in pairs]}


def attention_kernels(device):
    kernels = {}
    for width, dtype in ((256, "bfloat16"), (264, "bfloat16"), (12, "bfloat16"), (8, "float32")):
        states = torch.ones(3, 5, 1, width, device=device, dtype=getattr(torch, dtype))
        with counted() as events:
            attend(*states, Packing([2, 3], device), dropout=0.1)
        kernels[f"{width} {dtype}"] = [key for key in events if key.startswith("kernel ")]
    return kernels
