import os
import pty
import select
import shutil
import signal
import subprocess

import pytest
from typer.testing import CliRunner

import dstrain
from dstrain.cli import app
from dstrain.cli.chat import PROMPT
from dstrain.data.example import Example, Message
from dstrain.errors import UserError
from dstrain.experts.library import open_library
from dstrain.inference.conversation import Conversation
from dstrain.inference.replicas import Inference
from dstrain.models.hf.export_info import ExportInfo
from tests import tiny
from tests.experts.samples import TASKS, fill_here, library_config, rows_of
from tests.launching import DSTRAIN

SHOWN_HOSTILE = "[bold]x[/nothing] :smile: �]0;title��31m�end"


def chat(model, text, *options):
    arguments = ["chat", *map(str, [model, *options])]
    return CliRunner().invoke(app, arguments, input=text, catch_exceptions=False)


def shown(replies):
    """What a script's user sees of the replies."""
    is_control = lambda c: c not in "\n\t" and (c < " " or "\x7f" <= c <= "\x9f")  # noqa: E731
    return "".join("�" if is_control(c) else c for c in "".join(f"{reply}\n" for reply in replies))


@pytest.fixture(scope="module")
def scripted(lm, tmp_path_factory):
    folder = shutil.copytree(lm(), tmp_path_factory.mktemp("scripted") / "model")
    info = ExportInfo(method={"name": "tests.cli.scripted:Scripted"}, max_length=64, step=0, base_model="")
    (folder / "dstrain.json").write_text(info.model_dump_json())
    return folder


@pytest.fixture(scope="module")
def library(lm, embedder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat-library")
    rows = tiny.write_rows(folder / "rows.jsonl", rows_of(*TASKS))
    return open_library(fill_here(library_config(folder / "library", lm("t5"), rows, embedder)).library).path


@pytest.mark.parametrize("kind", ["masked", "llama", "t5"])
def test_each_reply_is_the_models_answer_to_the_conversation_so_far(masked_model, lm, kind):
    folder, option = (masked_model(), "length") if kind == "masked" else (lm(kind), "max_new_tokens")
    model, history, replies = dstrain.load(folder), (Message("system", "Katze"),), []
    prompts = ["eins zwei", "rot", "Hund " * 200, "und"]  # which outgrow the model's positions
    for prompt in prompts:
        replies += model.generate([Example(prompt, history=history)], **{option: 4})
        history += (Message("user", prompt.strip()), Message("assistant", replies[-1]))
    result = chat(folder, "\n".join(prompts), "--system", "Katze", f"--{option.replace('_', '-')}", 4)
    assert (result.exit_code, result.stdout) == (0, shown(replies))


def test_clear_keeps_the_system_message_and_exit_leaves(scripted):
    result = chat(scripted, "a\n\n  \nb\r\n/clear\n/usr\n/exit\nnever\n", "--system", "brief")
    assert result.stdout.splitlines() == [
        'a 0 ["s:brief"]',
        'b 1 ["s:brief", "u:a", "a:a 0 [\\"s:b"]',
        '/usr 2 ["s:brief"]',
    ]
    assert (result.exit_code, result.stderr) == (0, "")


def test_a_question_asked_again_gets_a_new_sample_and_the_seed_decides_both(lm):
    def samples():
        conversation = Conversation(str(lm()), Inference(decoding={"temperature": 1.0, "max_new_tokens": 6}))
        first = conversation.reply("eins")
        conversation.clear()
        return first, conversation.reply("eins")

    first, second = samples()
    assert first != second
    assert samples() == (first, second)


def test_no_control_code_or_stray_byte_gets_through_a_pipe(scripted):
    assert chat(scripted, b"hostile\n/clear\ncaf\xe9\n").stdout == f"{SHOWN_HOSTILE}\ncaf� 1 []\n"


def test_ctrl_c_stops_a_script(scripted):
    result = chat(scripted, "a\ninterrupt\nb\n")
    assert (result.exit_code, result.stdout) == (130, "a 0 []\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--length-beams", 2], "length.beams"),
        (["--expert", "x"], "for a library"),
        (["--gold-length"], "a chat"),
    ],
)
def test_bad_options_fail_before_any_input(lm, options, message):
    with pytest.raises(UserError, match=message):
        chat(lm(), "", *options)


def test_a_library_routes_by_the_turns_so_far_or_by_the_last(library, messages):
    experts = dstrain.load(library)
    first, second = list(TASKS)[:2]
    prompts = [rows_of(task)[0]["prompt"] for task in (first, first, second)]

    def answering(**routing):
        conversation = Conversation(experts, Inference(decoding={"max_new_tokens": 3}, **routing))
        messages()
        for prompt in prompts:
            history, reply = conversation.history, conversation.reply(prompt)
        names = [line.split("'")[1] for line in messages().splitlines()]
        assert [reply] == experts.generate(
            [Example(prompt, history=history)], expert=names[-1], max_new_tokens=3
        )
        return names

    assert answering() == [first]
    assert answering(route="row") == [first, second]
    assert answering(expert=second) == [second]
    reply = experts.generate(prompts[0], max_new_tokens=3)
    assert chat(library, prompts[0], "--max-new-tokens", 3).stdout == shown([reply])
    for options, message in [(["--expert", "nobody"], "nobody"), (["--length-beams", 2], "length.beams")]:
        with pytest.raises(UserError, match=message):
            chat(library, "", *options)


class Terminal:
    """The user's side of a pseudo-terminal."""

    def __init__(self, descriptor):
        self._descriptor, self._unread = descriptor, b""

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def read_until(self, text):
        while text.encode() not in self._unread:
            assert select.select([self._descriptor], [], [], 300)[0], self._unread
            self._unread += os.read(self._descriptor, 4096)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()


def test_on_a_terminal_the_text_fills_in_and_ctrl_c_drops_a_reply(scripted):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    process = subprocess.Popen(
        [*DSTRAIN, "chat", scripted],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    os.close(theirs)
    terminal = Terminal(ours)
    try:
        assert "/clear" in terminal.read_until(PROMPT)
        terminal.type("hang\n")
        terminal.read_until("waiting")
        process.send_signal(signal.SIGINT)
        dropped = terminal.read_until(PROMPT)
        assert "Traceback" not in dropped
        assert "\x1b[?25h" in dropped  # the cursor is back

        terminal.type("a\n")
        for text in ("▒▒▒", "▒half▒", "a 1 []"):
            assert "\x1b[2K" in terminal.read_until(text)  # each wipes the one before
        terminal.read_until(PROMPT)

        terminal.type("hostile\n")
        screen = terminal.read_until(PROMPT)
        assert f"▒ {SHOWN_HOSTILE}" in screen
        assert screen.count(SHOWN_HOSTILE) > screen.count(f"▒ {SHOWN_HOSTILE}")

        terminal.type("\x04")
        assert process.wait(300) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
