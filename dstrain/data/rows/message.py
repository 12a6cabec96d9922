"""Read one turn of a conversation: its role, its content in parts, its reasoning, calls and weight."""

import math
from typing import Any

from dstrain.data.formats.record import BadRow
from dstrain.data.message import Message, Speaker, ToolCall
from dstrain.data.rows.cells import as_flag, as_text, first_of, is_blank, normal
from dstrain.data.rows.tools import as_calls, as_json, without_filled_nulls

_CALLERS = ("function_call", "tool_call")
_ROLES: dict[str, Speaker] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "function_response"), "tool"),
}
_SPEAKER = ("role", "from")
_CONTENT = ("content", "value", "text", "parts", "refusal")
REASONING = ("reasoning_content", "thinking", "reasoning")
_THOUGHT = (*REASONING, "tool_plan")
_CALLS = ("tool_calls", "function_call", "function_calls")
TOOLS = ("tools", "functions")
_WEIGHTS = ("weight", "loss_weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
_PARTIAL_WEIGHTS = ("train_detail", "training_detail")
MEDIA = (
    *(
        "image",
        "images",
        "image_url",
        "image_urls",
        "image_path",
        "image_paths",
        "img",
        "picture",
        "pictures",
    ),
    *(
        "audio",
        "audios",
        "audio_url",
        "audio_path",
        "input_audio",
        "video",
        "videos",
        "video_url",
        "video_path",
    ),
)
_KNOWN = {*_SPEAKER, *_CONTENT, *_THOUGHT, *_CALLS, *TOOLS, *_WEIGHTS, "masked", "name", "tool_call_id"}

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THOUGHT_PARTS = ("thinking", "reasoning", "think")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")


def read_turn(turn: Any, place: str) -> list[Message]:
    """Return a turn's message. Tool results that are parts of it come first, as messages of their own."""
    role, content = first_of(turn, *_SPEAKER), first_of(turn, *_CONTENT)
    usual = _ROLES.get(role) if isinstance(role, str) and role not in _CALLERS else None
    if usual and isinstance(content, str) and len(turn) == 2:  # as most turns are
        return [Message(usual, as_text(content, place))]
    calls = tuple(call for key in _CALLS for call in as_calls(first_of(turn, key), place))
    thought = next(filter(None, (as_text(first_of(turn, key), f"{place}.{key}") for key in _THOUGHT)), "")
    if role is None or (content is None and not (calls or thought)):
        raise BadRow(f"'{place}' must have a role and a content, or ShareGPT's from and value.")
    if (speaker := _ROLES.get(spelt := normal(as_text(role, place)))) is None:
        raise BadRow(f"'{place}' has the role '{role}', which is not system, user, assistant or tool.")
    _check_only_text(turn, place)
    if spelt in _CALLERS:
        content, calls = "", calls or as_calls(content, place)
    elif speaker == "tool":
        content = _result(content, place)
    results, message = _from_parts(speaker, content, place)
    message = message.changed(
        reasoning=thought if thought.strip() else message.reasoning,
        tool_calls=message.tool_calls or calls,
        weight=_weight(turn, place) if speaker == "assistant" else 1.0,
        name=as_text(first_of(turn, "name"), place),
        call_id=as_text(first_of(turn, "tool_call_id"), place),
    )
    if speaker != "assistant" and (message.reasoning or message.tool_calls):
        raise BadRow(f"'{place}' has reasoning or tool calls, which only an assistant's turn can have.")
    return results if results and message.is_empty else [*results, message]


def unused_keys(turn: Any) -> list[str]:
    """Return the keys of a turn that have a value, and that `read_turn` makes no use of."""
    if not isinstance(turn, dict) or len(turn) < 3:
        return []
    unused = [key for key, value in turn.items() if normal(str(key)) not in _KNOWN and not is_blank(value)]
    if _ROLES.get(normal(str(first_of(turn, *_SPEAKER)))) != "assistant":
        unused += [f"{key} outside an assistant's turn" for key in _WEIGHTS if as_flag(first_of(turn, key))]
    return unused


def _check_only_text(turn: dict[str, Any], place: str) -> None:
    for key, value in turn.items():
        if normal(str(key)) in MEDIA and not is_blank(value):
            raise BadRow(f"'{place}' has '{key}', and only text can be trained on.")
        if normal(str(key)) in _PARTIAL_WEIGHTS and not is_blank(value):
            raise BadRow(f"'{place}' has '{key}', but only a whole turn can have a weight. Remove the key.")


def _weight(turn: dict[str, Any], place: str) -> float:
    """Return the product of a turn's weights and flags."""
    weight = 0.0 if as_flag(first_of(turn, "masked")) else 1.0
    for key in _WEIGHTS:
        if is_blank(value := first_of(turn, key)):
            continue
        try:
            factor = float(value if (flag := as_flag(value)) is None else flag)
        except (TypeError, ValueError, OverflowError):
            factor = math.nan
        if not 0 <= factor < 1e6:
            raise BadRow(
                f"'{place}.{key}' is {str(value)[:40]}. It must be true, false or a weight from 0 up."
            )
        weight *= factor
    return weight


def _result(content: Any, place: str) -> Any:
    """Return a tool's result as text or as parts. Any other object or list is written as JSON."""
    kinds = [first_of(part, "type") for part in content] if isinstance(content, list) else []
    in_parts = kinds and all(kind in (*_TEXT_PARTS, *MEDIA, "tool_result") for kind in kinds)
    if isinstance(content, dict | list) and not in_parts:
        return as_json(without_filled_nulls(content), place)
    return content


def _from_parts(speaker: Speaker, content: Any, place: str) -> tuple[list[Message], Message]:
    """Return the tool results among a content's parts, and the message that its other parts make."""
    texts, thoughts, results = [], [], []
    calls: list[ToolCall] = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            texts.append(as_text(part, place))
            continue
        if any(as_flag(first_of(part, key)) is False for key in _WEIGHTS):
            raise BadRow(f"'{place}' has a part with a weight, which only a whole turn can have.")
        kind = first_of(part, "type") or next((key for key in MEDIA if first_of(part, key)), "text")
        if kind in _TEXT_PARTS:
            texts.append(_part_text(part, place, "text", "value", "content", "refusal"))
        elif kind in _THOUGHT_PARTS:
            thoughts.append(_part_text(part, place, "text", "value", kind))
        elif kind in _CALL_PARTS:
            calls += as_calls(first_of(part, "value", kind) or part, place)
        elif kind == "tool_result":
            _, result = _from_parts("tool", _result(first_of(part, "content", "value"), place), place)
            results.append(result.changed(call_id=as_text(first_of(part, "tool_use_id"), place)))
        else:
            raise BadRow(f"'{place}' has a part of type '{kind}', and only text can be trained on.")
    return results, Message(speaker, "".join(texts), reasoning="\n".join(thoughts), tool_calls=tuple(calls))


def _part_text(part: dict[str, Any], place: str, *keys: str) -> str:
    if (text := first_of(part, *keys)) is None:
        raise BadRow(
            f"'{place}' has a part without the key 'text' or 'value'. Its keys are: {', '.join(part)}."
        )
    return as_text(text, place)
