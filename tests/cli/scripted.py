"""A plug-in method whose replies show what it was asked, for the tests of `dstrain chat`."""

import json
import signal

from dstrain.methods.base import Generation
from dstrain.methods.sft.method import Sft

HOSTILE = "[bold]x[/nothing] :smile: \x1b]0;title\x07\x9b31m\rend"


class Scripted(Sft):
    def generate(self, network, request):
        [example], [key] = request.examples, request.keys
        show = request.on_step or (lambda index, text: None)
        if example.prompt == "hostile":
            show(0, f"▒ {HOSTILE}")
            return [Generation(HOSTILE)]
        show(0, "▒▒▒")
        show(0, "▒half▒")
        if example.prompt == "interrupt":
            raise KeyboardInterrupt
        if example.prompt == "hang":
            show(0, "waiting")
            while True:
                signal.pause()
        history = [f"{turn.role[0]}:{turn.content[:9]}" for turn in example.history]
        return [Generation(f"{example.prompt} {key} {json.dumps(history)}")]
