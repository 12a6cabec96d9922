"""Bench a step of XLM-R-XL's shape on one device, with synthetic weights and data.

    python benchmarks/xl_step.py

It trains in full where the plan says that the device holds that, and otherwise with LoRA.
"""

import json
import sys

import torch

import dstrain
from dstrain.scheduler.site import Site

RECIPE = "diffusion-xlmr-xl"
STEP = ["train.batch_size=8", "train.micro_batch_tokens=4096", "train.precision=auto"]
LIGHTER = ["model.adapter={kind: lora}", "train.gradient_checkpointing=true"]


def main(overrides: list[str]) -> None:
    site, settings = Site(gpus_per_node=int(torch.cuda.is_available())), [*STEP, *overrides]
    if not dstrain.plan(RECIPE, settings, site=site, synthetic=True).fits:
        settings += LIGHTER
    result = dstrain.bench(RECIPE, settings, ranks=1, steps=3, synthetic=True)
    print(json.dumps({"settings": settings, **result}, indent=2))


if __name__ == "__main__":
    main(sys.argv[1:])
