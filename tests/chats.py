"""Small chat templates, each with one habit of a public one, and conversations to lay out under them."""

import json

import transformers

from tests import tiny
from tests.tiny_lms import make_byte_tokenizer

SPECIAL = ["<|user|>", "<|assistant|>", "<|result|>", "<|said|>", "<|channel|>", "<|return|>", "<|call|>"]
SPECIAL += ["<think>", "</think>"]
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tide times."}}]

_LISTING = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
_CALLS = (
    "{% for c in m.tool_calls %}<call>{{ c.function.name + c.function.arguments | tojson }}</call>"
    "{% endfor %}"
)


def _each(turn, prompt):
    return (
        f"{{% for m in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


def _chatml(body, prompt=""):
    return _each("<|im_start|>{{ m.role }}\n" + body + "<|im_end|>\n", "<|im_start|>assistant\n" + prompt)


TEMPLATES = {
    "chatml": _chatml("{{ m.content }}"),
    "in parts": _chatml("{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "alternates": _chatml(
        "{{ raise_exception('Turns') if m.role != loop.cycle('user', 'assistant') }}{{ m.content | trim }}"
    ),
    "arguments as text": _LISTING + _chatml("{{ m.content }}" + _CALLS.replace(" | tojson", "")),
    "forgets thoughts": _chatml(
        "{% set parts = m.content.split('</think>') if m.role == 'assistant' else [m.content] %}"
        "{% if loop.last and m.role == 'assistant' %}"
        "<think>{{ m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') }}</think>"
        "{% endif %}{{ parts[-1] }}"
    ),
    "opens a thought": _each(
        "<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}{{ eos_token if m.role == 'assistant' }}",
        "<|assistant|><think>\n",
    ),
    "thinking switch": _chatml(
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
        "{{ '<think></think>' if not enable_thinking }}",
    ),
    "next role": _LISTING
    + _each(
        "{% if m.role != 'system' %}<|{{ 'result' if m.role == 'tool' else m.role }}|>{{ m.content }}"
        + _CALLS
        + "{% endif %}",
        "<|assistant|>",
    ),
    "two closers": _each(
        "<|im_start|>{{ m.role }}: {{ m.content }}{{ '<|said|>' if m.role == 'assistant' }}<|im_end|>",
        "<|im_start|>assistant: ",
    ),
    "EOS after all": _chatml("{{ m.content }}") + "{{ eos_token if not add_generation_prompt }}",
    "always prompts": _chatml("{{ m.content }}").replace("if add_generation_prompt", "if true"),
    "channels": _LISTING
    + _each(
        "<|im_start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        "<|channel|>{{ f.name }}:{{ f.arguments | tojson }}<|call|>"
        "{% elif m.role == 'assistant' %}"
        "{% if m.thinking and loop.last %}<|channel|>idea:{{ m.thinking }}<|said|>{% endif %}"
        "<|channel|>final:{{ m.content }}{{ '<|return|>' if loop.last else '<|said|>' }}"
        "{% else %}:{{ m.content }}<|said|>{% endif %}",
        "<|im_start|>assistant",
    ),
    "moves the system": _each(
        "{% if m.role == 'user' %}[Q]"
        "{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}"
        "{{ m.content }}[A]{% elif m.role == 'assistant' %}{{ m.content + eos_token }}{% endif %}",
        "",
    ),
    "no prompt, no stop": _each("{{ m.role }}: {{ m.content }}\n\n", ""),
}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(*ports, as_text=False):
    arguments = [json.dumps({"port": port}) if as_text else {"port": port} for port in ports]
    calls = [{"type": "function", "function": {"name": "tide", "arguments": given}} for given in arguments]
    return assistant("", tool_calls=calls)


def result(text):
    return {"role": "tool", "content": text}


def save_chat_model(folder, template=None):
    """A tiny Llama whose tokenizer has all these templates' tokens."""
    tokenizer = make_byte_tokenizer()
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.chat_template = template
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=2, **sizes)
    return tiny.save_model(folder, transformers.AutoModelForCausalLM, config, tokenizer)
