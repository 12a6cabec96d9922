"""Three synthetic tasks with words of their own, a tiny embedder, and a way to fill a library quickly."""

import itertools
import os
from unittest import mock

from dstrain.config.loading import load_config
from dstrain.experts.outcome import LibraryOutcome
from dstrain.experts.trainer import train_on_rank
from tests import tiny
from tests.launching import only_rank

TASKS = {
    "numbers": ("eins", "zwei", "drei"),
    "../colours: ä": ("rot", "blau", "gelb"),  # a name is data, and never a path
    "animals": ("Hund", "Katze", "Maus"),
}
NUMBERS, COLOURS, ANIMALS = TASKS


def rows_of(*tasks):
    return [
        {"prompt": " ".join(words), "response": " ".join(map(tiny.WORDS.get, words)), "task": task}
        for task in tasks
        for words in itertools.permutations(TASKS[task])
    ]


def save_embedder(folder, seed=0):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize

    encoder = tiny.save_masked_model(folder / "encoder", "bert", seed, max_position_embeddings=128)
    model = SentenceTransformer(str(encoder), device="cpu", local_files_only=True)
    model.append(Normalize())
    model.save(str(folder / "embedder"), create_model_card=False)
    return folder / "embedder"


def library_config(output, model, data, embedder, *overrides):
    values = {
        "output": str(output),
        "model": {"name": str(model), "dropout": 0.0, "adapter": {"kind": "bottleneck", "reduction": 4}},
        "method": {"name": "sft", "decoding": {"max_new_tokens": 4}},
        "data": {"train": str(data)},
        "train": {"steps": 3, "batch_size": 4, "lr": 3e-2, "precision": "fp32"},
        "experts": {"embedder": str(embedder)},
    }
    return load_config(values, overrides)


def fill_here(config, *overrides, **options):
    values = load_config(config, overrides).model_dump(mode="json")
    with mock.patch.dict(os.environ):
        return LibraryOutcome(**train_on_rank(only_rank(), values, **options))


def on_each_rank(ranks, configs):
    return [train_on_rank(ranks, config) for config in configs]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
