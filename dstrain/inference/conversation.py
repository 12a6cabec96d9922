"""A conversation with a model or a library of experts, one turn at a time."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import replace

from dstrain.data.example import Example, Message
from dstrain.data.message import split_thought
from dstrain.errors import UserError
from dstrain.inference.experts import Experts
from dstrain.inference.model import Model
from dstrain.inference.replicas import Inference, Loaded, Replicas
from dstrain.methods.base import Request

log = logging.getLogger(__name__)


class Conversation:
    """The turns so far, and the model that answers the next. Creating one loads it and checks the options."""

    def __init__(self, model: str | Loaded, inference: Inference, system: str | None = None) -> None:
        if inference.decoding.get("gold_length"):
            raise UserError("--gold-length needs rows with a response, and a chat has none. Use --length.")
        replicas = Replicas(model, inference)
        self._loaded, self._inference = replicas.loaded, inference
        self._opening = (Message("system", system),) if system else ()
        self._exchanges: list[Example] = []
        self._expert: str | None = None
        # Never reset, so that a question which is asked again gets a new sample.
        self._sampling_keys = itertools.count()
        replicas.choose_experts([])  # checks the routing options
        self._any_model().method.decoding(inference.decoding)

    @property
    def history(self) -> tuple[Message, ...]:
        """The system message, and every turn since the last `clear`."""
        turns = list(self._opening)
        for exchange in self._exchanges:
            turns += [Message("user", exchange.prompt), exchange.reply]
        return tuple(turns)

    def reply(self, prompt: str, show: Callable[[str], None] | None = None) -> str:
        """Answer the user's next turn. If that is interrupted, the history stays as it was.

        A model that writes in steps passes its text so far to `show`.
        """
        example = Example(prompt, history=self.history)
        model = self._model_for(example)
        request = Request(
            [example],
            [next(self._sampling_keys)],
            model.method.decoding(self._inference.decoding),
            self._inference.batch_tokens,
            on_step=(lambda _, text: show(text)) if show else None,
        )
        [generation] = model.answer(request)
        answer = split_thought(generation.text)[1] if generation.reasoning else generation.text
        self._exchanges.append(replace(example, response=answer, reasoning=generation.reasoning))
        return generation.text

    def clear(self) -> None:
        """Forget every turn but the system message."""
        self._exchanges.clear()

    def _model_for(self, example: Example) -> Model:
        """For a library, the conversation is one task, and the user's turns are its rows."""
        if not isinstance(self._loaded, Experts):
            return self._loaded
        expert = self._loaded.choose([*self._exchanges, example], self._inference)[-1]
        if expert != self._expert:
            log.info(f"The expert {expert!r} answers.")
            self._expert = expert
        return self._loaded.model(expert)

    def _any_model(self) -> Model:
        if not isinstance(self._loaded, Experts):
            return self._loaded
        return self._loaded.model(self._inference.expert or self._loaded.names[0])
