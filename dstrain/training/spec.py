"""Build and check everything about a run that needs no weights: method, data, example order and schedule."""

from dataclasses import dataclass

import numpy as np

from dstrain.config.schema import Config
from dstrain.data.corpus import Corpus
from dstrain.data.order import ExampleOrder
from dstrain.data.steps import CorpusSteps, StepSource
from dstrain.engine.ds_config import DeepSpeedConfig, ds_config_for
from dstrain.errors import UserError
from dstrain.evaluation.answers import BY_LIKELIHOOD
from dstrain.evaluation.metrics import check_metrics
from dstrain.methods.base import Method
from dstrain.methods.registry import create_method
from dstrain.models.hf.added_tokens import has_surplus_tokens, refuse_surplus_tokens
from dstrain.models.hf.model_types import size_of
from dstrain.models.meta_model import MetaModel
from dstrain.runs.base_model import base_architecture, base_files, base_meta_model
from dstrain.runs.data_rules import with_data_rules
from dstrain.runs.record import RunRecord
from dstrain.training.schedule import Schedule


@dataclass(frozen=True)
class RunSpec:
    """A run's config, with the method, tokenised data, example order and schedule that follow from it.

    Building one needs only the model's config and tokenizer, not its weights.
    """

    config: Config
    method: Method
    train: Corpus
    valid: Corpus | None
    order: ExampleOrder
    schedule: Schedule

    @property
    def step_source(self) -> StepSource:
        """The function from a step's number to the examples of that step, for all ranks together."""
        return CorpusSteps(self.train, self.order)

    @property
    def resolved_config(self) -> Config:
        """The config with the method's defaults filled in, so that later releases cannot change them."""
        method = {"name": self.config.method.name, **self.method.settings.model_dump(mode="json")}
        return self.config.model_copy(update={"method": self.config.method.parse(method)})

    def meta_model(self) -> MetaModel:
        """Build the untrained network on the meta device, fetching the base model's files to check shapes."""
        return base_meta_model(self.config, self.method, base_files(self.config.model))

    def ds_config(self, precision: str) -> DeepSpeedConfig:
        """Return the DeepSpeed config that the run names, completed for this model and `precision`."""
        width = size_of(self.method.architecture.config, "hidden_size")
        return ds_config_for(self.config.deepspeed, self.config.train, precision, width)

    def record(self, precision: str, base: str | None, needs_base: bool) -> RunRecord:
        """Build the `RunRecord` that the run's checkpoints store. The arguments are fields of that class."""
        valid_data = f"{self.valid.fingerprint} {self.config.validation.max_examples}" if self.valid else None
        return RunRecord(
            config=self.resolved_config.model_dump(mode="json"),
            steps=self.schedule.steps,
            batch_size=self.config.train.examples_per_step,
            max_length=self.method.max_length,
            precision=precision,
            data=self.train.fingerprint,
            data_summary=self.train.summary,
            valid_data=valid_data,
            base=base,
            needs_base=needs_base,
            corrections=self.method.corrections(self.train),
        )

    def used_ids(self) -> np.ndarray:
        """Return the sorted token ids that `model.trim_vocab` keeps: the training data's and the special."""
        architecture = self.method.architecture
        special = [
            token for token in architecture.tokenizer.special_ids if token < architecture.config.vocab_size
        ]
        special += architecture.added_ids
        special += [architecture.diffusion.mask_token_id] if architecture.diffusion else []
        return np.union1d(self.train.used_ids(), special).astype(np.int64)


def example_order(train: Corpus, config: Config) -> ExampleOrder:
    """Return the order in which a config takes the examples of its training corpus."""
    own = config.train
    return ExampleOrder(train, own.seed, own.examples_per_step, own.batch_tokens, config.data.order)


def build_run_spec(config: Config) -> RunSpec:
    """Create the config's method, and load its data. Data that is not cached is tokenised, which is slow."""
    config = with_data_rules(config)
    check_metrics(config.validation.metrics, BY_LIKELIHOOD)
    method = create_method(config.method, base_architecture(config.model), config.max_length)
    if config.validation.probes and method.output_loss() is None:
        raise UserError(f"validation.probes is for sft, not for {config.method.name}. Set it to 0.")
    train, valid = method.load_data(config.data)
    if has_surplus_tokens(method.architecture):
        for corpus, where in ((train, "The training data"), (valid, "The validation data")):
            if corpus:
                refuse_surplus_tokens(method.architecture, corpus.used_ids(), where)
    order = example_order(train, config)
    return RunSpec(config, method, train, valid, order, Schedule.of(config.train, order.steps_per_epoch))
