"""Load an unsharded model into this process, for inference."""

import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, overload

import torch
import xxhash

from dstrain.config.arguments import checked
from dstrain.config.schema import MethodConfig
from dstrain.data.example import Example
from dstrain.data.memory.prompts import Prompt, read_prompts
from dstrain.data.memory.tables import Rows
from dstrain.distributed.devices import check_device, choose_precision, usable_gpus
from dstrain.distributed.memory import keeping_freed_memory
from dstrain.errors import UserError
from dstrain.evaluation.asking import generated, naming_the_row
from dstrain.methods.base import Generation, Method, Request
from dstrain.methods.diffusion.method import Diffusion
from dstrain.methods.diffusion.passes import Denoiser
from dstrain.methods.diffusion.sampling.writing import Gapped
from dstrain.methods.registry import create_method, recorded_method, untuned_method
from dstrain.models.adapters.bottleneck import Bottlenecks
from dstrain.models.adapters.files import Adapter
from dstrain.models.finite import check_tensors, checking_logits
from dstrain.models.hf.added_tokens import has_surplus_tokens, refuse_surplus_tokens
from dstrain.models.hf.architecture import Architecture, load_architecture
from dstrain.models.hf.export_info import ExportInfo, read_export_info
from dstrain.models.hf.weight_files import open_weights
from dstrain.models.meta_model import build_meta_model
from dstrain.models.network import Network
from dstrain.models.stored_weights import Additions, StoredWeights
from dstrain.storage.tensors import DTYPES

log = logging.getLogger(__name__)

Check = Callable[[Method], object]
"""Refuses a model by its method, before its weights load."""


@dataclass(frozen=True)
class Model:
    """An unsharded model, loaded for inference. `dstrain.load` returns one."""

    method: Method
    """The method that trained the model, which also decodes it."""
    network: Network
    """The weights, in eval mode. `network.model` is the transformers model."""
    export_info: ExportInfo | None = None
    """Internal: which step of which run the weights are from, if dstrain trained them."""

    @overload
    def generate(self, prompts: str, **decoding: Any) -> str: ...
    @overload
    def generate(self, prompts: Sequence[str | Example], **decoding: Any) -> list[str]: ...
    @overload
    def generate(self, prompts: Prompt | Rows, **decoding: Any) -> str | list[str]: ...
    def generate(self, prompts: Prompt | Rows, **decoding: Any) -> str | list[str]:
        """Generate a response to each prompt.

        Args:
            prompts: One prompt, or a list, a DataFrame or a Dataset of them. A prompt is a text, a list of
                messages, an `Example`, or a row as a dict, which is read as a file's row is.
            **decoding: Settings that replace those in `method.decoding` of the model's run, such as `steps`,
                `max_new_tokens` or `temperature`. Which there are depends on the method.

        Returns:
            One response for one prompt, and otherwise a list of responses in the prompts' order.

        Example:
            >>> model = dstrain.load("runs/de-en")
            >>> model.generate(["Hund und Katze", "rot oder blau"], steps=4)
            ['dog and cat', 'red or blue']
            >>> model.generate([{"role": "user", "content": "rot oder blau"}])
            'red or blue'
        """
        examples, is_single = read_prompts(prompts)
        request = Request(examples, range(len(examples)), self.method.decoding(decoding))
        texts = [generation.text for generation in self.answer(request)]
        return texts[0] if is_single else texts

    @checked
    @torch.no_grad()
    def infill(
        self,
        texts: Gapped | Sequence[Gapped],
        *,
        length: int | None = None,
        batch_tokens: int = 4096,
        **decoding: Any,
    ) -> str | list[str]:
        """Fill in gaps of fixed lengths with a diffusion model. A block model can only continue a prefix.

        Args:
            texts: A text in parts, or a sequence of those. A part is a text, or a gap's number of tokens.
            length: With this, each text is a pair of a prefix and a suffix, with so many tokens between them.
            batch_tokens: The most tokens in one forward pass.
            **decoding: Settings of the sampler, such as `steps`, `remasking` or `temperature`.

        Returns:
            The whole text, with its given parts as they came, or a list of those for a sequence of texts.

        Example:
            >>> text = dstrain.load("runs/de-en").infill(["Hund", 1, "Katze", 2])
            >>> text.startswith("Hund") and "Katze" in text
            True
        """
        is_one = any(isinstance(part, str | int) for part in texts)
        several: list[Any] = [texts] if is_one else list(texts)
        if length is not None:
            if any(len(parts) != 2 for parts in several):
                raise UserError("With a length, each text to fill in is a pair of a prefix and a suffix.")
            several = [(prefix, length, suffix) for prefix, suffix in several]
        method = as_diffusion(self.method, "Infilling")
        settings = method.infill_decoding(several, decoding)
        with keeping_freed_memory(self.network.device.type), checking_logits(self.network):

            def fill(rows: slice) -> list[str]:
                return method.infill(cast(Denoiser, self.network), several[rows], settings, batch_tokens)

            filled = naming_the_row(fill, [f"text {row + 1}" for row in range(len(several))], method)
        return filled[0] if is_one else filled

    @torch.no_grad()
    def answer(self, request: Request) -> list[Generation]:
        """Run `Method.generate` on a `Request` without gradients, and return a `Generation` for each row."""
        with keeping_freed_memory(self.network.device.type):
            return generated(self.method, self.network, request)


def model_fingerprint(model: Model) -> str:
    """Hash all that a model's answers depend on: its method, config, tokenizer and every weight."""
    method, network = model.method, model.network
    config = network.model.config.to_dict() | {"_name_or_path": None}
    about = type(method), method.settings, method.max_length, method.layout.fingerprint, config
    content = xxhash.xxh3_128(ascii((*about, network.vocabulary.kept.tolist())).encode())
    for weight in network.parameters():
        content.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return content.hexdigest()


def as_diffusion(method: Method, purpose: str) -> Diffusion:
    """Return the method, or raise `UserError` if it is not `diffusion`, which `purpose` needs."""
    if not isinstance(method, Diffusion):
        raise UserError(f"{purpose} is for diffusion models, and {method.architecture.name} is not one.")
    return method


def placement(device: str | int | torch.device | None, precision: str) -> tuple[torch.device, torch.dtype]:
    """Resolve and check the `device` and `precision` arguments of `dstrain.load`."""
    try:
        place = torch.device(device or ("cuda" if usable_gpus() else "cpu"))
    except RuntimeError:
        raise UserError(
            f"The device is '{device}', but it must be one such as cpu, cuda or cuda:1."
        ) from None
    check_device(place)
    if precision not in ("auto", "bf16", "fp32"):
        raise UserError(f"The precision is '{precision}', but it must be auto, bf16 or fp32.")
    return place, DTYPES[choose_precision(precision, place)]


def load_folder(name: str, device: torch.device, dtype: torch.dtype, check: Check | None = None) -> Model:
    """Load an exported folder, an adapter or a Hub model, with all its weights on `device`."""
    architecture = load_architecture(name)

    def stored() -> StoredWeights:
        return StoredWeights(open_weights(name), Additions.in_folder(architecture.folder, name))

    return load_stored(architecture, stored, device, dtype, check)


def load_stored(
    architecture: Architecture,
    stored: Callable[[], StoredWeights],
    device: torch.device,
    dtype: torch.dtype,
    check: Check | None = None,
) -> Model:
    """Load the model that `architecture` describes. `stored` opens its weights, once `check` has passed."""
    name, info, method = architecture.name, read_export_info(architecture.folder), method_of(architecture)
    if check:
        check(method)
    files, additions = stored()
    if saved := additions.adapter:
        check_adapter(saved, dtype, name)
        if info and info.base_fingerprint not in (None, files.fingerprint):
            log.warning(
                f"The base model of the adapter {name} no longer has the weights that it was trained on."
            )
    meta_model = build_meta_model(
        architecture,
        files,
        method.heads,
        adapter=saved.config if isinstance(saved, Bottlenecks) else None,  # LoRA is folded in
        new_heads=False,
        prepare=method.prepare_network,
        additions=additions,
    )
    if info and info.kept_ids:
        meta_model.network.vocabulary.kept = torch.tensor(info.kept_ids)
    if has_surplus_tokens(architecture):
        meta_model.network.vocabulary.check = lambda ids: refuse_surplus_tokens(
            architecture, ids.cpu().numpy(), "The input"
        )
    return Model(method, meta_model.replica(device, dtype), info)


def check_adapter(adapter: Adapter, dtype: torch.dtype, name: str) -> None:
    """Refuse an adapter whose own weights are not finite, before they are mixed with its base model's."""
    check_tensors(adapter.tensors if isinstance(adapter, Bottlenecks) else adapter.factors, dtype, name)


def method_of(architecture: Architecture) -> Method:
    """Create the method that trained the model, or its family's default if dstrain did not train it."""
    if info := read_export_info(architecture.folder):
        refuse_untrusted_method(MethodConfig.parse(info.method).name, architecture.name)
        method = create_method(recorded_method(info.method), architecture, info.max_length)
    else:
        method = create_method(MethodConfig.parse(untuned_method(architecture)), architecture, None)
    _ = method.layout  # reads the tokenizer now: the folder may be a temporary one
    return method


def refuse_untrusted_method(method: str, model: str) -> None:
    """Refuse a Hub model whose method would import a module that the user has not imported already."""
    module, is_custom, _ = method.partition(":")
    if is_custom and module not in sys.modules and not Path(model).expanduser().is_dir():
        raise UserError(
            f"{model} asks to import {module}. If you trust it, download the model to a folder first."
        )
