"""The built-in chat templates, and the choice of a run's template."""

from collections.abc import Iterable, Mapping
from typing import Any

from dstrain.data.corpus import Corpus
from dstrain.data.tally import ADDED_TOOL_FORMAT
from dstrain.data.tokenizer import Tokenizer
from dstrain.errors import UserError
from dstrain.methods.sft.chat import Chat
from dstrain.methods.templating.preambles import defaults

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
    """Return a tokenizer's template. One that it has for conversations with tools becomes a branch of it."""
    try:
        usual, for_tools = stock.get_chat_template(), stock.get_chat_template(tools=[{}])
    except ValueError:
        raise UserError(
            "The model's tokenizer has several chat templates, and no default. Set method.chat_template."
        ) from None
    if usual == for_tools:
        return usual
    usual, for_tools = (template.removesuffix("\n") + "{{ '' }}" for template in (usual, for_tools))
    return "{% if tools %}\n" + for_tools + "{% else %}\n" + usual + "{% endif %}"


def with_variables(template: str, variables: Mapping[str, Any], tokenizer: Tokenizer) -> str:
    """Return a template in which the setting `chat_template_kwargs` gives the variables' defaults."""
    if unread := [name for name in variables if not Chat(tokenizer, template).reads(name)]:
        raise UserError(
            f"The chat template has no variable '{unread[0]}'. Remove it from method.chat_template_kwargs."
        )
    preamble = defaults(variables)
    return template if template.startswith(preamble) else preamble + template


def adopt(chat: Chat, wanted: str, with_tool_format: bool = False) -> None:
    """Give the tokenizer, which a run saves and exports, the template that training uses.

    `wanted` is the setting `chat_template`. The tokenizer's own templates stay as they are, if they will do.
    """
    stock, template = chat.tokenizer.stock, chat.portable_template(with_tool_format)
    if wanted == "auto" and stock.chat_template and template == _own_template(stock):
        return
    # A run's saved tokenizer may have gained the format for tools.
    is_extended = stock.chat_template != template and str(stock.chat_template).endswith(template)
    if not (is_extended and stock.chat_template == chat.portable_template(with_tool_format=True)):
        stock.chat_template = template


def adopt_tool_format(chat: Chat, wanted: str, corpora: Iterable[Corpus | None]) -> None:
    """Add to the tokenizer's template the format of tools that the data needed, if it did."""
    if any(corpus and corpus.counts[ADDED_TOOL_FORMAT] for corpus in corpora):
        adopt(chat, wanted, with_tool_format=True)
