"""A folder's tokenizer files: look up special tokens in them, or load them on a stock class."""

from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from dstrain.models.hf.hub import read_json

AS_SAVED = "dstrain_load_as_saved"
"""A tokenizer setting. For types such as Qwen2, transformers would rebuild any tokenizer as that type's."""
_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.*.json",
    "*vocab*",
    "*.model*",
    "*.spm",
    "*tiktoken*",
    "tekken.json",
)


class TokenizerFiles:
    """The tokenizer of a model folder. All but `load` only read its JSON files, which is much quicker."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, config: Any) -> Any:
        """Load the transformers tokenizer for a model's `config`. Code in the folder is never imported."""
        if self._settings.get(AS_SAVED):
            return transformers.PreTrainedTokenizerFast.from_pretrained(self._folder)
        is_dream = self._settings.get("tokenizer_class") == "DreamTokenizer"  # a renamed copy of Qwen2's
        stock = transformers.AutoTokenizer.from_pretrained(
            self._folder, config=config, tokenizer_type="qwen2" if is_dream else None, trust_remote_code=False
        )
        stock.init_kwargs.pop("auto_map", None)  # or a saved copy would name code that it lacks
        if not stock.chat_template:  # a multimodal model's processor may hold it
            stock.chat_template = self._read("chat_template.json").get("chat_template")
        return stock

    @property
    def has_vocabulary(self) -> bool:
        """Whether any file holds a vocabulary. `tokenizer_config.json` alone has none."""
        return any(any(self._folder.glob(pattern)) for pattern in _VOCABULARIES)

    @property
    def chat_template(self) -> str:
        """The source of the chat template, or "" if there is none."""
        if (path := self._folder / "chat_template.jinja").is_file():
            return path.read_text(encoding="utf-8", errors="replace")
        return str(self._settings.get("chat_template") or "")

    def special_id(self, role: str) -> int | None:
        """Return the id of the token that has a role such as `mask_token`, or None if no token has it."""
        token = self._settings.get(role) or self._read("special_tokens_map.json").get(role)
        return self.added_ids.get(token["content"] if isinstance(token, dict) else token or "")

    @cached_property
    def added_ids(self) -> dict[str, int]:
        """The id of each added token, which the special ones are."""
        if listed := self._settings.get("added_tokens_decoder"):
            return {token["content"]: int(key) for key, token in listed.items()}
        if listed := self._read("tokenizer.json").get("added_tokens"):
            return {token["content"]: token["id"] for token in listed}
        return self._read("added_tokens.json")

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return self._read("tokenizer_config.json")

    def _read(self, name: str) -> dict[str, Any]:
        return read_json(self._folder / name) if (self._folder / name).is_file() else {}
