"""Turn a model's name into a local folder, fetching from the Hub only the files that are needed."""

import json
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors as hub_errors

from dstrain.errors import UserError, first_line, similar_path

_DESCRIPTION = ["tokenizer*", "*.json", "*.jinja", "*.model", "*.txt"]
_WEIGHTS = (["model*.safetensors"], ["pytorch_model*.bin"])
_IN_SUBFOLDERS = ["*/*"]
_DSTRAIN_FILES = ["dstrain*"]
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_ADAPTER_FILES = ["adapter_model.*"]
GENERATION_FILE = "generation_config.json"
_USUAL_FILES = (
    *("config.json", GENERATION_FILE, "chat_template.jinja", "chat_template.json"),
    *(ADAPTER_CONFIG, *ADAPTER_WEIGHTS, "dstrain.json", "dstrain_heads.safetensors"),
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("spiece.model", "sentencepiece.bpe.model", "tokenizer.model"),
    *("tokenizer.json", "tokenizer_config.json"),  # last, since they mark a download as complete
)


class ModelName(NamedTuple):
    """A model's local folder or Hub name, and for the Hub an optional branch, tag or commit."""

    name: str
    revision: str | None = None


def fetch_metadata(name: str, revision: str | None = None) -> Path:
    """Return a local folder with the model's config and tokenizer, or with the whole of an adapter."""
    path = Path(name).expanduser()
    if path.is_file():
        raise UserError(f"The model {name} is a file. Give the folder that holds its config.json.")
    folder = (
        path if path.is_dir() else _download(name, revision, _DESCRIPTION + _DSTRAIN_FILES + _ADAPTER_FILES)
    )
    if not ((folder / "config.json").is_file() or is_adapter(folder)):
        raise UserError(f"{name} has no config.json, so it is not a transformers model.")
    return folder


def is_adapter(folder: Path) -> bool:
    """Return whether the folder holds an adapter rather than a whole model."""
    return (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file()


def read_json(path: Path) -> dict[str, Any]:
    """Read one of a model's JSON files, each of which holds an object."""
    try:
        values = json.loads(path.read_bytes())
        if not isinstance(values, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Download or copy it again.") from None
    return values


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Read the folder's `adapter_config.json`, and check that it names a base model."""
    path = folder / ADAPTER_CONFIG
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Export or copy it again.") from None
    if not (isinstance(config, dict) and isinstance(config.get("base_model_name_or_path"), str)):
        raise UserError(f"{path} does not name its base model. Set base_model_name_or_path there.")
    return config


def resolve_base_model(name: str, revision: str | None = None) -> ModelName:
    """Return the name of the model that has the full weights: this one, or an adapter's base model."""
    folder = fetch_metadata(name, revision)
    if not is_adapter(folder):
        return ModelName(name, revision)
    config = read_adapter_config(folder)
    base = ModelName(config["base_model_name_or_path"], config.get("revision"))
    try:
        if is_adapter(fetch_metadata(*base)):
            raise UserError(f"{base.name} is an adapter too.")
    except UserError as error:
        raise UserError(
            f"The adapter {name} needs its base model. {error} "
            f"If it has moved, change base_model_name_or_path in {folder / ADAPTER_CONFIG}."
        ) from None
    return base


def fetch_weights(name: str, revision: str | None = None) -> Path:
    """Return a local folder with the model's weights, preferably safetensors. An adapter gives its base's."""
    name, revision = resolve_base_model(name, revision)
    path = Path(name).expanduser()
    for patterns in _WEIGHTS:
        folder = (
            path if path.is_dir() else _download(name, revision, [*patterns, "*.index.json", GENERATION_FILE])
        )
        if any(folder.glob(patterns[0])):
            return folder
    raise UserError(
        f"{name} has no weights (model.safetensors or pytorch_model.bin). "
        "To train it from scratch, set model.init=random."
    )


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Return the Hub snapshot's folder, with the files that match `patterns`.

    The cache comes first: compute nodes may have no network, and a model must not change mid-run.
    """
    snapshot = partial(
        huggingface_hub.snapshot_download,
        name,
        revision=revision,
        allow_patterns=patterns,
        ignore_patterns=_IN_SUBFOLDERS,
    )
    try:
        with suppress(OSError):
            cached = Path(snapshot(local_files_only=True))
            if any(cached.glob(patterns[0])):
                return cached
        if by_name := _lacks_listing(name, revision):
            _download_by_name(name, revision, patterns)
        folder = snapshot(local_files_only=by_name)
    except hub_errors.HFValidationError:
        raise UserError(f"The model folder {name} does not exist.{similar_path(name)}") from None
    except hub_errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on the Hub, then run `hf auth login`.") from None
    except hub_errors.RevisionNotFoundError:
        raise UserError(f"{name} has no revision '{revision}' on the Hub.") from None
    except hub_errors.RepositoryNotFoundError:
        raise UserError(
            f"The model {name} is neither a folder nor on the Hub. "
            f"Check the name; a private model needs `hf auth login`.{similar_path(name)}"
        ) from None
    except (OSError, hub_errors.HfHubHTTPError) as error:
        raise UserError(
            f"The model {name} is not a folder, is not in the cache, and could not be fetched from the Hub. "
            f"Check the name and the network.{similar_path(name)} ({first_line(error)})"
        ) from None
    return Path(folder)


def _is_absent(error: BaseException) -> bool:
    """Whether the server lacks one file or listing, as opposed to the model, or to being out of reach."""
    cause = error.__cause__ if isinstance(error, hub_errors.LocalEntryNotFoundError) else error
    is_plain_404 = type(cause) is hub_errors.HfHubHTTPError and cause.response.status_code == 404
    return is_plain_404 or isinstance(cause, hub_errors.RemoteEntryNotFoundError)


def _lacks_listing(name: str, revision: str | None) -> bool:
    """Whether the server lists no files. `snapshot_download` hides that once any file is in the cache."""
    api = huggingface_hub.HfApi()
    try:
        commit = api.model_info(name, revision=revision).sha  # without a network, a listing retries for long
        api.list_repo_files(name, revision=commit)
    except Exception as error:  # the download that follows reports every other failure
        return _is_absent(error)
    return False


def _download_by_name(name: str, revision: str | None, patterns: list[str]) -> None:
    """Fill the cache from a mirror that lists no files, with the usual ones that match `patterns`."""
    files = [file for file in _USUAL_FILES if any(fnmatch(file, pattern) for pattern in patterns)]
    for file in files:
        try:
            path = Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
        except (hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError) as error:
            if _is_absent(error):
                continue
            raise
        if file.endswith(".index.json"):  # the loop goes on to its shards
            shards = set(read_json(path).get("weight_map", {}).values()) - set(files)
            files += sorted(shard for shard in shards if fnmatch(shard, patterns[0]))
