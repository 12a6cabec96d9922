"""Escape users' text for a table's cell, so that no terminal, spreadsheet or typesetter acts on it."""

import re

_INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control characters, line separators, what reverses the direction of text, and bytes that were no UTF-8."""
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_FORMULA = re.compile("\\s*[-+=@\uff0b\uff0d\uff1d\uff20]")
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = {
    **{special: f"\\{special}" for special in "&%$#_{}"},
    # After the end of a row, a bracket or a star would be taken for its option.
    **{special: f"{{{special}}}" for special in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
    "…": r"\ldots{}",
}


def visible(text: str) -> str:
    r"""Spell line breaks and control characters as `\n` and `\x1b`."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def for_csv(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would take for a formula. Numbers and line breaks stay."""
    text = "\n".join(map(visible, text.split("\n")))
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def for_markdown(text: str) -> str:
    """Escape markup, HTML and GitHub's tables and maths. An underscore inside a word needs nothing."""
    return _MARKDOWN.sub(r"\\\g<0>", visible(text))


def for_latex(text: str) -> str:
    """Escape LaTeX's special characters and ligatures, and give a negative number its minus sign."""
    text = "".join(_LATEX.get(character, character) for character in visible(text))
    return re.sub(r"^-(?=\d)", "$-$", re.sub(r"([-,'])(?=\1)", r"\1{}", text))
