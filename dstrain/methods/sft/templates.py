"""The built-in chat templates, and the choice of a run's template."""

from typing import Any

from dstrain.data.tokenizer import Tokenizer
from dstrain.errors import UserError

_NEWLINE = "{{ '\\n' }}"  # transformers trims a bare one after a tag

NAMED = {
    "plain": (
        "{% for message in messages %}{{ message['content'] }}"
        "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}" + _NEWLINE + "{% endfor %}"
    ),
    "tulu": (
        "{% for message in messages %}{{ '<|' + message['role'] + '|>\\n' + message['content'] }}"
        "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}" + _NEWLINE + "{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
    ),
    "chatml": (
        "{% for message in messages %}"
        "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
}


def choose_template(wanted: str, tokenizer: Tokenizer) -> str:
    """Return the Jinja text for `wanted`, a value of the setting `chat_template`.

    `auto` gives the tokenizer's own template, or `plain` if it has none. A built-in template gains a leading
    BOS if the tokenizer usually adds one. Any other value is Jinja text already.
    """
    stock = tokenizer.stock
    if wanted == "auto" and stock.chat_template:
        return _own_template(stock)
    name = "plain" if wanted == "auto" else wanted
    if name not in NAMED:
        return wanted
    if name == "chatml" and "<|im_end|>" not in stock.get_added_vocab():
        raise UserError(
            "The chatml template needs the token <|im_end|>, which this model's tokenizer lacks. "
            "Set method.chat_template=tulu, which needs no token of its own."
        )
    starts_with_bos = stock.bos_token_id in tokenizer.frame[0]
    return "{{ bos_token }}" * starts_with_bos + NAMED[name]


def _own_template(stock: Any) -> str:
    try:
        return stock.get_chat_template()
    except ValueError:
        raise UserError(
            "The model's tokenizer has several chat templates, and no default. Set method.chat_template."
        ) from None
