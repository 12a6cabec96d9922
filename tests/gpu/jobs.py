"""What the tests of this folder do on each rank."""

import logging
import traceback
from unittest import mock

import dstrain
from dstrain.config.loading import load_config
from dstrain.training.trainer import Trainer


def each_run(ranks, runs):
    """A run that fails gives its traceback, so that one launch shows every failure."""
    results = {}
    for name, config in runs.items():
        with mock.patch.object(logging.Logger, "warning") as warning:
            try:
                results[name] = {"texts": train_resume_and_generate(ranks, config), "error": None}
            except Exception:
                results[name] = {"error": traceback.format_exc()}
        results[name]["warnings"] = [str(call.args[0]) for call in warning.call_args_list]
    return results


def train_resume_and_generate(ranks, config):
    for stop in (1, None):
        outcome = Trainer(load_config(config, [f"train.stop_after={stop or 'null'}"]), ranks).run(False)
    return dstrain.load(outcome.model, device=ranks.device).generate(["eins zwei", "Hund"])
