"""The `dstrain chat` command."""

import io
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console
from rich.live import Live
from rich.text import Text
from typer import Argument, Option

from dstrain.cli import options
from dstrain.cli.inference_options import with_inference_options

if TYPE_CHECKING:
    from dstrain.inference.conversation import Conversation

PROMPT = ">>> "
_GREETING = "/clear starts afresh, /exit or Ctrl-D leaves, and Ctrl-C drops a reply."
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


@with_inference_options()
def chat(
    model: Annotated[str, Argument(help=options.MODEL_HELP)],
    system: Annotated[str | None, Option(help="A system message, to open the conversation.")] = None,
    *,
    inference: dict[str, Any],
) -> None:
    """Talk to a model. Piped input is read as one turn a line."""
    from dstrain.inference.conversation import Conversation
    from dstrain.inference.replicas import Inference

    conversation = Conversation(model, Inference.parse(inference), system)
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # one stray byte must not end the conversation
    if sys.stdin.isatty():
        print(_GREETING, file=sys.stderr)
    while True:
        try:
            if not _take_turn(conversation):
                return
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise  # a script has no other way to be stopped
            print(file=sys.stderr)


def _take_turn(conversation: "Conversation") -> bool:
    """Read a line and act on it. Return whether the conversation goes on."""
    line = _read_line()
    if line == "/clear":
        conversation.clear()
    elif line and line != "/exit":
        with _live_text() if _on_terminal() else nullcontext() as show:
            reply = conversation.reply(line, show)
        print(_printable(reply), flush=True)
    return line != "/exit"


def _read_line() -> str:
    """Read the user's next line. The end of the input reads as /exit."""
    try:
        if _on_terminal():
            with suppress(ImportError):
                import readline  # noqa: F401 (it gives `input` line editing and recall)
            return input(PROMPT).strip()
        if sys.stdin.isatty():
            print(PROMPT, end="", file=sys.stderr, flush=True)
        return input().strip()
    except EOFError:
        if sys.stdin.isatty():
            print(file=sys.stderr)
        return "/exit"


@contextmanager
def _live_text() -> Iterator[Callable[[str], None]]:
    """Yield a function that redraws a text in place. The text is wiped at the end of the block."""
    with Live(Text("…"), console=Console(markup=False), auto_refresh=False, transient=True) as live:
        live.refresh()
        yield lambda text: live.update(Text(_printable(text)), refresh=True)


def _on_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def _printable(text: str) -> str:
    """Replace the characters of a model's text that a terminal would obey rather than show."""
    return _CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r\n", "\n"))
