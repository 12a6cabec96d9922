"""Tiny random models and synthetic data, built on the spot so that the tests need no download."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from dstrain.models.hf.model_types import MODEL_TYPES, types_in

WORDS = {
    "eins": "one", "zwei": "two", "drei": "three", "vier": "four", "rot": "red", "blau": "blue",
    "gelb": "yellow", "Hund": "dog", "Katze": "cat", "Maus": "mouse", "und": "and", "oder": "or",
}  # fmt: skip
UNUSED_WORDS = ["Zebra", "zebra", "Tiger", "tiger", "Kamel", "camel"]

RELATIVES = ["data2vec-text", "ernie", "eurobert", "gte", "jina_embeddings_v3", "nomic_bert"]
RELATIVES += ["roberta-prelayernorm"]
"""Masked LMs that are close to others, and that only the tests of packing run."""
MASKED_TYPES = [name for name in types_in("masked") if name not in RELATIVES]
REPLACEABLE_TYPES = [name for name in MASKED_TYPES if MODEL_TYPES[name].replaceable_attention]
"""The masked LMs whose attention a method can replace."""

MASKED_SETTINGS = {
    "deberta-v2": {  # as in microsoft/deberta-v2-xlarge
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
        "conv_kernel_size": 3,
    },
    "electra": {"embedding_size": 12},
    "esm": {"position_embedding_type": "rotary", "token_dropout": True},
    "eurobert": {"mask_token_id": 3},
    # A window that the examples outgrow.
    "modernbert": {"local_attention": 6, "cls_token_id": 0, "sep_token_id": 2},
}


def make_rows(count, seed=0, longest=9):
    """Word-for-word translations of varied length."""
    generator = random.Random(seed)
    prompts = [generator.choices(list(WORDS), k=generator.randint(1, longest)) for _ in range(count)]
    return [{"prompt": " ".join(words), "response": " ".join(map(WORDS.get, words))} for words in prompts]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_tokenizer():
    """A unigram tokenizer which, like XLM-R's, also has its special tokens as ordinary pieces."""
    characters = [chr(code) for code in range(33, 127)] + ["▁", "\n"]
    words = [f"▁{word}" for word in (*UNUSED_WORDS, *WORDS, *WORDS.values())]
    pieces = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [(word, -2.0) for word in words] + [(character, -6.0) for character in characters]
    backend = Tokenizer(models.Unigram([*pieces, ("<mask>", 0.0)], unk_id=3))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    special = {"bos": "<s>", "cls": "<s>", "eos": "</s>", "sep": "</s>"}
    special |= {"pad": "<pad>", "unk": "<unk>", "mask": "<mask>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, **{f"{name}_token": token for name, token in special.items()}
    )


def make_protein_tokenizer(folder):
    """ESM's own class, which has no `tokenizers` backend, with a token for each amino acid."""
    folder.mkdir(parents=True, exist_ok=True)
    tokens = ["<cls>", "<pad>", "<eos>", "<unk>", *"ACDEFGHIKLMNPQRSTVWY.-", "<null_1>", "<mask>"]
    (folder / "vocab.txt").write_text("\n".join(tokens))
    return transformers.EsmTokenizer(str(folder / "vocab.txt"), sep_token="<eos>")


def save_model(folder, auto_class, config, tokenizer, seed=0):
    """Biases and norms are random too, so that a weight which failed to load shows."""
    torch.manual_seed(seed)
    model = auto_class.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_masked_model(folder, model_type="xlm-roberta", seed=0, tokenizer=None, **settings):
    tokenizer = tokenizer or make_tokenizer()
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 22}
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    if model_type == "esm":
        ids["mask_token_id"] = tokenizer.mask_token_id
    values = {
        **sizes,
        **ids,
        "max_position_embeddings": 66,
        **MASKED_SETTINGS.get(model_type, {}),
        **settings,
    }
    config = transformers.AutoConfig.for_model(model_type, **values)
    return save_model(folder, transformers.AutoModelForMaskedLM, config, tokenizer, seed)
