"""Answer the harness's requests with a canvas or block model: by the ELBO, and with the sampler."""

from collections.abc import Sequence
from dataclasses import replace

from dstrain.data.tokens import Tokens
from dstrain.errors import UserError
from dstrain.inference.harness.backend import Backend, HarnessInference, Score, Stops
from dstrain.inference.harness.encoding import MarkedEncoding, PlainEncoding
from dstrain.inference.harness.queries import Query, TaskDecoding
from dstrain.methods.diffusion.defaults import most_new_tokens
from dstrain.methods.diffusion.layout import DiffusionLayout
from dstrain.methods.diffusion.method import Diffusion
from dstrain.methods.diffusion.passes import Denoiser
from dstrain.methods.diffusion.sampling.sample import Sample
from dstrain.methods.diffusion.settings import DiffusionDecoding

_GREEDY = {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "mbr": 1}


class DiffusionBackend(Backend):
    """A model that was causal, or has a chat template, gets the same tokens as a causal model would."""

    method: Diffusion

    def __init__(self, method: Diffusion, inference: HarnessInference) -> None:
        super().__init__(method, inference)
        self._greedy = method.decoding(inference.decoding | _GREEDY | {"steps": None})
        has_blocks, layout = bool(method.settings.block_size), getattr(method.layout, "inner", None)
        if isinstance(layout, DiffusionLayout):
            self.encoding = MarkedEncoding(layout, self.max_length, closes=not has_blocks)
        else:  # unlike a causal model, it reads the last token too
            self.encoding = PlainEncoding(method.architecture.tokenizer, self.max_length - 1, closes=False)
        # Full attention scores a text in the lengths of its training, as `evaluate` does.
        self.window = (self.max_length if has_blocks or inference.max_length else method.max_length) - 1

    def decoding(self, asked: TaskDecoding) -> DiffusionDecoding:
        given = self.inference.decoding
        values = {key: getattr(asked, key) for key in ("temperature", "top_p", "top_k")}
        values = values if asked.temperature else dict(_GREEDY)
        if asked.max_new_tokens and not (given.get("length") or given.get("gold_length")):
            values["max_new_tokens"] = asked.max_new_tokens
        decoding = self.method.decoding(values | given)
        if decoding.gold_length:
            raise UserError("The harness does not tell the gold length. Give --max-new-tokens or --length.")
        return decoding

    def score(self, network: Denoiser, pairs: Sequence[Tokens], queries: Sequence[Query]) -> list[Score]:
        bounds = self._bounds(network, [[tokens] for tokens in pairs], queries, self._greedy.guidance)
        return list(zip(bounds, self._are_greedy(network, pairs, queries), strict=True))

    def score_texts(
        self, network: Denoiser, texts: Sequence[list[Tokens]], queries: Sequence[Query]
    ) -> list[float]:
        return self._bounds(network, texts, queries, guidance=0.0)

    def write(
        self, network: Denoiser, queries: Sequence[Query], decoding: DiffusionDecoding, stops: Stops
    ) -> list[str]:
        writer = self.method.writer(network, decoding, decoding.may_end)
        length = decoding.length or most_new_tokens(decoding, self.method.settings.block_size)
        if decoding.may_end and (end_text := writer.sampler.model.end_text):
            stops = replace(stops, strings=(*stops.strings, end_text))
        prompts = [self.encoding.prompt(query, length) for query in queries]
        written = writer.continue_ids(prompts, length, self.request(queries, decoding), stops.found_in)
        return list(map(stops.text_of, written))

    def _bounds(
        self, network: Denoiser, texts: Sequence[list[Tokens]], queries: Sequence[Query], guidance: float
    ) -> list[float]:
        request = self.request(queries, self._greedy)
        return [elbo.total for elbo in self.method.estimator(network, request, guidance)(texts, request.keys)]

    def _are_greedy(self, network: Denoiser, pairs: Sequence[Tokens], queries: Sequence[Query]) -> list[bool]:
        """Decode each continuation at its own length, a token a pass, as far as the first wrong token."""
        sampler = self.method.writer(network, self._greedy, may_end=False).sampler
        samples = [
            sampler.start(tokens.ids, tokens.answer, query.key, copy=0)
            for tokens, query in zip(pairs, queries, strict=True)
        ]
        is_right = [True] * len(pairs)

        def after_step(index: int, sample: Sample) -> None:
            ids = pairs[index].ids
            if ((sample.ids[: len(ids)] != ids) & ~sample.masked[: len(ids)]).any():
                is_right[index] = False
                sample.stop()

        sampler.run(samples, self.inference.batch_tokens, after_step)
        return is_right
