"""What the process that ranks are forked from does once for all of them."""

import gc
import importlib

SLOW_IMPORTS = [
    "dstrain.training.trainer",
    "transformers.modeling_utils",
    "peft",
    "deepspeed",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # every engine imports it, and it imports Inductor
]

for name in SLOW_IMPORTS:
    importlib.import_module(name)
gc.freeze()  # DeepSpeed collects garbage for each engine, and would walk all that was imported
