"""After any history, a run loads as its last checkpoint, has all that it was to keep, and logs steps once."""

import os
import shutil
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import dstrain
from dstrain.checkpoint.manifest import read_manifest
from dstrain.errors import RankLost
from dstrain.runs.folder import RunFolder
from tests.cluster import faults, phases
from tests.launching import train_here
from tests.reference import logged, saved_tensors

STEPS = 10
SETTINGS = {
    "checkpoint.every_steps": [1, 2, "null"],
    "checkpoint.keep": [1, 2, 3],
    "checkpoint.keep_every": [2, 3, "null"],
    "checkpoint.keep_best": [True, False],
    "validation.every_steps": [1, 2],
    "validation.max_examples": [5, 3],
    "train.micro_batch_tokens": [400, 40],
    "deepspeed": ["zero3", "zero3_resident"],
    "train.lr": [0.3, 0.01],  # not free to change, so that a step can get other weights than it had
}
CHANGES = [(key, value) for key, values in SETTINGS.items() for value in values]
FILES = ["manifest.json", "rank-00000.safetensors", "extras.safetensors"]
INCIDENTS = st.one_of(
    st.tuples(st.just("roll_back")),
    st.tuples(st.just("change"), st.lists(st.sampled_from(CHANGES), min_size=2, max_size=4)),
    st.tuples(st.just("damage"), st.integers(-2, -1), st.sampled_from(FILES), st.booleans()),
)
RANKS = st.sampled_from([1, 1, 2])
STARTS = st.one_of(
    st.tuples(st.just("stop"), st.sampled_from([1, 2, 3, STEPS]), RANKS),
    st.tuples(st.just("kill"), st.sampled_from([2, 3, "validating", "saving", "exporting"]), RANKS),
)
ROUNDS = st.lists(st.tuples(STARTS, st.lists(INCIDENTS, max_size=2)), min_size=3, max_size=4)


class History:
    """Does things to a run, and keeps its own account of what must be true of it."""

    def __init__(self, configure):
        self.configure, self.run = configure, RunFolder(Path("run"))
        self.settings = {key: values[0] for key, values in SETTINGS.items()}
        self.weights, self.damaged = {}, set()
        self.multiples, self.best = set(), {}
        self.exported = None

    @property
    def intact(self):
        return sorted(self.weights.keys() - self.damaged)

    def change(self, changes):
        self.settings.update(changes)

    def stop(self, steps, ranks):
        done = max(self.intact, default=0)
        config = self.config(f"train.stop_after={done + steps}")
        if ranks == 1:
            train_here(config, accept_changes=True)
        else:
            dstrain.train(config, ranks=ranks, accept_changes=True)
        self.take_stock(done, has_ended=True)
        assert self.intact[-1] == min(done + steps, STEPS) == logged("run", "step")[-1]

    def kill(self, moment, ranks):
        done, outcome = max(self.intact, default=0), None
        fault = faults.plan(done + moment if isinstance(moment, int) else moment, "SIGKILL", 0)
        with mock.patch.dict(os.environ, fault), suppress(RankLost):
            outcome = dstrain.train(self.config(), ranks=ranks, accept_changes=True)
        self.take_stock(done, has_ended=bool(outcome))

    def roll_back(self):
        if len(self.intact) > 1:
            step = max(self.weights)
            shutil.rmtree(self.run.checkpoint(step))
            self.give_up(step)
            self.damaged.discard(step)
            del self.weights[step]

    def damage(self, place, name, is_cut):
        # A resume finds an altered byte only in the checkpoint that it reads.
        if len(self.intact) > 1:
            file = self.run.checkpoint(step := self.intact[place]) / name
            content = file.read_bytes()
            file.write_bytes(content[:-9] + (b"" if is_cut or place != -1 else b"#" * 9))
            self.damaged.add(step)
            self.give_up(step)

    def give_up(self, step):
        self.multiples.discard(step)
        self.best = {way: best for way, best in self.best.items() if best[1] != step}

    def config(self, *more):
        return self.configure(*(f"{key}={value}" for key, value in self.settings.items()), *more)

    def take_stock(self, done, has_ended):
        steps = self.run.checkpoint_steps()
        last = max(steps, default=0)
        self.damaged = {step for step in self.damaged if step < done and step in steps}
        self.weights = {
            step: self.weights[step] if step <= done else saved_tensors("run", step=step) for step in steps
        }
        if has_ended and last == STEPS:
            self.exported = self.weights[STEPS]
        if last > done and (every := self.settings["checkpoint.keep_every"]) != "null":
            self.multiples |= {step for step in [*self.intact, *range(done + 1, last)] if step % every == 0}
        if last > done and self.settings["checkpoint.keep_best"]:
            way, losses = self.settings["validation.max_examples"], logged("run", "valid_loss")
            scored = [(losses[step - 1], step) for step in range(done + 1, last + has_ended)]
            scored = [pair for pair in [*scored, self.best.get(way, (None, 0))] if pair[0] is not None]
            records = [read_manifest(self.run.checkpoint(step)) for step in self.intact]
            # One that was saved before keep_best was set may be better still.
            earlier = [
                (saved.run["valid_loss"], saved.step)
                for saved in records
                if saved.run["valid_loss"] and saved.run["valid_data"].endswith(f" {way}")
            ]
            if scored:
                self.best[way] = min(scored + earlier)

    def check(self):
        steps = logged("run", "step")
        assert steps == list(range(1, len(steps) + 1))
        assert len(steps) >= max(self.intact, default=0)
        assert {*self.multiples, *(step for _, step in self.best.values())} <= set(
            self.run.checkpoint_steps()
        )
        if self.intact:
            # The export stands in for its own checkpoint, should that be damaged.
            is_exported = self.weights[max(self.weights)] is self.exported
            expected = self.exported if is_exported else self.weights[self.intact[-1]]
            torch.testing.assert_close(dstrain.load("run").network.weights(), expected, rtol=0, atol=0)


@settings(max_examples=int(os.environ.get("TEST_HISTORIES", 6)), phases=[Phase.explicit, Phase.generate])
@example(
    [
        (("stop", 3, 1), [("change", [("validation.max_examples", 3), ("checkpoint.keep_every", 3)])]),
        (("stop", STEPS, 2), [("roll_back",), ("change", [("train.lr", 0.01)])]),
        (("kill", "exporting", 1), [("damage", -1, "manifest.json", True)]),
    ]
)
@given(ROUNDS)
def test_any_history_leaves_the_run_whole(make_config, pairs, rounds):
    def configure(*overrides):
        validation = f"data.valid={pairs / 'valid.jsonl'}", "validation={samples: 0, at_start: false}"
        return make_config("run", f"train.steps={STEPS}", phases.METHOD, *validation, *overrides)

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        history = History(configure)
        events = [event for start, incidents in rounds for event in (start, *incidents)]
        for name, *arguments in [*events, ("stop", STEPS, 1)]:
            getattr(history, name)(*arguments)
            history.check()
        exported = dstrain.load("run/model").network.weights()
        torch.testing.assert_close(exported, saved_tensors("run"), rtol=0, atol=0)
        assert not list(Path("run").glob(".*"))
