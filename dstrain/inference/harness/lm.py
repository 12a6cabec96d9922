"""The model as the harness sees it: a single process, so that no prompt or score depends on the ranks."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import jinja2
import xxhash
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from dstrain.data.message import Message
from dstrain.errors import UserError, first_line
from dstrain.inference.harness.answering import HarnessReplicas
from dstrain.inference.harness.queries import GENERATION, LIKELIHOOD, ROLLING, Query, TaskDecoding
from dstrain.methods.base import Method
from dstrain.models.hf.warning import warn_once

log = logging.getLogger(__name__)


class DstrainLM(LM):
    """Turns the harness's requests into queries for `replicas`. `method` supplies the chat template."""

    def __init__(self, replicas: HarnessReplicas, method: Method) -> None:
        super().__init__()
        self._replicas, self._method = replicas, method
        self.kinds: list[str] = []
        """The types of request that have come so far."""

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        choices = defaultdict(list)  # a row's choices stay together, on one rank and in one batch
        for request in requests:
            choices[request.task_name, request.doc_id, request.args[0]].append(request)
        queries = [_query(own[0], choices=tuple(one.args[1] for one in own)) for own in choices.values()]
        scores = dict(zip(choices, map(iter, self._respond(LIKELIHOOD, queries)), strict=True))
        return [tuple(next(scores[one.task_name, one.doc_id, one.args[0]])) for one in requests]

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        return self._respond(ROLLING, list(map(_query, requests)))

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        queries, seen = [], Counter[tuple[str, int]]()
        for request in requests:  # a task with `repeats` asks again, for another sample
            row = request.task_name, request.doc_id
            queries.append(_query(request, seen[row], decoding=TaskDecoding.of(request.args[1])))
            seen[row] += 1
        return self._respond(GENERATION, queries)

    @property
    def tokenizer_name(self) -> str:
        return self._method.architecture.name.replace("/", "__")

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        try:
            return self._rendered(chat_history, add_generation_prompt)
        except jinja2.TemplateError as error:
            others = [turn for turn in chat_history if turn["role"] != "system"]
            if others == chat_history:
                raise UserError(f"The chat template refuses a task's prompt: {first_line(error)}") from None
        warn_once(log, "The chat template takes no system message, so that is left out, as in the harness.")
        return self.apply_chat_template(others, add_generation_prompt)

    def _rendered(self, turns: list[dict[str, Any]], opens_reply: bool) -> str:
        chat: Any = getattr(self._method.layout, "chat", None)
        if opens_reply and getattr(
            chat, "prefills", False
        ):  # its replies begin with text that it never wrote
            return chat.prompt([Message(turn["role"], turn["content"]) for turn in turns]).text
        return self._method.architecture.tokenizer.stock.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=opens_reply, continue_final_message=not opens_reply
        )

    def _respond(self, kind: str, queries: list[Query]) -> list[Any]:
        self.kinds.append(kind)
        return self._replicas.respond(kind, queries)


def _query(request: Instance, repeat: int = 0, **fields: Any) -> Query:
    task, row, context = request.task_name, request.doc_id, request.args[0]
    origin = f"{task}, doc_id {row}"
    if not all(isinstance(text, str) for text in (context, *fields.get("choices", ()))):
        raise UserError(f"{origin}: the task gives {request.args!r:.200}, where it should give texts.")
    key = xxhash.xxh32_intdigest(ascii((task, row, repeat)).encode())
    return Query(context, task=task, origin=origin, key=key, **fields)
