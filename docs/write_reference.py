"""Write python.md from the docstrings of the public functions and classes. Run it after changing one."""

import ast
import copy
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path

import dstrain

PAGE = Path(__file__).with_name("python.md")
INTRODUCTION = """\
# Python

The public functions, their results, and the classes for writing a method. `python docs/write_reference.py`
writes this page from the docstrings, and a test keeps the two equal. [Configuration](configuration.md) lists
the keys of a config. A `Source`, from `dstrain.config.data`, is a path with [reading settings](data.md).
`Data` is that, a name or `Rows`. [From Python](from-python.md) explains those, `Prompt` and `Metrics`.

The tests run every example, with tiny models. The examples assume `import dstrain`, and these names:

| Name | Is |
|---|---|
| `my.yaml` | A config for 100 steps of diffusion on 16 German-English pairs |
| `runs/de-en` | The finished run of `my.yaml` |
| `test.jsonl` | Four rows with a `prompt` and a `response` |
| `library.yaml`, `runs/library` | A config for three LoRA experts, and its finished library |
| `animals.jsonl`, `my-lora-adapter` | Six rows of one expert's task, and an adapter of the same base model |
| `ranks` | The `ranks` of a `MethodContext` |
"""

# Each entry is `module:name`, relative to dstrain. A class may list the only methods to show, after a colon.
SECTIONS = {
    "Training": """
        api.train:train api.sweep:sweep api.status:status api.export:export api.report:report
        api.compare:compare api.preview:preview api.prepare:prepare
    """,
    "Generating and evaluating": """
        api.load:load inference.model:Model:generate,infill api.generate:generate api.generate:generate_one
        api.generate:infill_one api.evaluate:evaluate api.evaluate:evaluate_predictions
        api.lm_eval:lm_eval inference.replicas:Inference: evaluation.settings:EvaluationSettings:
    """,
    "Libraries of experts": """
        api.train:train_experts api.experts:add_expert api.experts:route api.merge:merge
        inference.experts:Experts:generate,model
    """,
    "Planning and clusters": """
        api.plan:plan api.bench:bench api.submit:submit api.submit:submit_command api.doctor:doctor
    """,
    "Results": """
        training.outcome:Outcome experts.outcome:LibraryOutcome runs.status:Status
        runs.status:CheckpointStatus studies.sweeps.status:SweepStatus studies.sweeps.status:RunState
        studies.tables.comparison:Comparison:render
        preflight.preview:Preview api.prepare:Prepared experts.library:Expert planning.result:Plan
        api.submit:Submission preflight.diagnosis:Diagnosis preflight.diagnosis:Finding
    """,
    "Errors": "errors:DstrainError errors:UserError errors:Interrupted",
    "Writing a method": """
        methods.base:Method methods.base:MethodSettings methods.base:Term methods.base:Request
        methods.base:Generation methods.base:Sizes methods.base:MethodContext data.batches:MicroBatch
        data.tokens:Tokens data.tokens:Role data.tokens:Layout data.example:Example:
        models.hf.architecture:Architecture:
        models.network:Network:cross_entropy,through_head,features,use_pattern,grow_vocabulary,weights
        models.attention.patterns:AttentionPattern engine.hvp:ShardedHvp:gradient,curvature
        distributed.ranks:Ranks:sum,gather,from_main,barrier data.steps:StepSource data.corpus:Corpus:example
        data.corpus:load_corpora methods.base:Elbo
        methods.diffusion.method:Diffusion:draw_noise,rank_proposals
        methods.diffusion.noise:Noise methods.diffusion.sampling.proposals:Proposals
    """,
}
WIDTH = 100
"""A longer signature gets a line for each parameter."""


def page() -> str:
    contents, body = [], []
    for section, entries in SECTIONS.items():
        blocks = [block for entry in entries.split() for block in describe(*f"dstrain.{entry}".split(":"))]
        names = [block.removeprefix("### ") for block in blocks if block.startswith("### ")]
        links = (f"[`{name.strip('`').rpartition('.')[2]}`](#{anchor(name)})" for name in names)
        contents.append((f"[{section}](#{anchor(section)})", ", ".join(links)))
        body += [f"## {section}", *blocks]
    return "\n\n".join([INTRODUCTION.strip(), table(("Section", "Covers"), contents), *linked(body)]) + "\n"


def describe(module: str, name: str, methods: str | None = None) -> Iterator[str]:
    """Yield the Markdown blocks of one function or class."""
    node = definition(module, name)
    home = "dstrain" if name in dstrain.__all__ else module
    if isinstance(node, ast.FunctionDef):
        yield f"### `{home}.{name}`"
        yield fenced("python", signature(module, node))
        yield from prose(node)
        return
    yield f"### `{name}`"
    yield fenced("python", f"from {home} import {name}")
    yield from prose(node)
    if rows := list(attribute_rows(module, name)):
        yield table(("Attribute", "Type", "Default", "Meaning"), rows)
    # An overloaded method's last definition is its implementation.
    found = {one.name: one for one in node.body if isinstance(one, ast.FunctionDef) and not is_property(one)}
    public = [method for method in found if method == "__call__" or not method.startswith("_")]
    for method in public if methods is None else filter(None, methods.split(",")):
        yield f"#### `{name}.{method}`"
        yield fenced("python", signature(module, found[method]))
        yield from prose(found[method])


@cache
def definition(module: str, name: str) -> ast.FunctionDef | ast.ClassDef:
    body = ast.parse(inspect.getsource(importlib.import_module(module))).body
    return next(
        node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name
    )


def signature(module: str, function: ast.FunctionDef) -> str:
    arguments = copy.deepcopy(function.args)
    arguments.defaults = [value_of(module, default) for default in arguments.defaults]
    arguments.kw_defaults = [default and value_of(module, default) for default in arguments.kw_defaults]
    text = re.sub(r": '(.*?)'", r": \1", ast.unparse(arguments)).replace("=", " = ").replace("'", '"')
    head, tail = f"def {function.name}(", f") -> {type_of(function.returns)}: ..."
    if len(head + text + tail) > WIDTH:
        text = "".join(f"\n    {one}," for one in re.split(r", (?=\*|\w+: )", text)) + "\n"
    is_of_class = "classmethod" in map(ast.unparse, function.decorator_list)
    return "@classmethod\n" * is_of_class + head + text + tail


def value_of(module: str, default: ast.expr) -> ast.expr:
    """Replace the name of a constant, such as `QUERIES`, with its value."""
    value = getattr(importlib.import_module(module), ast.unparse(default), None)
    return ast.Constant(value) if isinstance(value, int | str | tuple) else default


def type_of(annotation: ast.expr | None) -> str:
    if isinstance(annotation, ast.Constant):  # None, or a type in quotes
        return str(annotation.value)
    if isinstance(annotation, ast.Subscript) and ast.unparse(annotation.value) == "Annotated":
        return type_of(annotation.slice.elts[0])
    return ast.unparse(annotation) if annotation else ""


def is_property(function: ast.FunctionDef) -> bool:
    return any(ast.unparse(decorator).endswith("property") for decorator in function.decorator_list)


def attribute_rows(module: str, name: str) -> Iterator[tuple[str, ...]]:
    """Yield a table row for each field and property of a class, and then for those that it inherits."""
    rows: dict[str, tuple[str, ...]] = {}
    for owner in getattr(importlib.import_module(module), name).__mro__:
        if owner.__module__.startswith("dstrain."):
            for row in attributes(owner.__module__, definition(owner.__module__, owner.__name__)):
                rows.setdefault(row[0], row)
    for *code, meaning in rows.values():
        if not meaning.startswith("Internal:"):
            yield *(f"`{text}`" if text else "" for text in code), " ".join(meaning.split())


def table(titles: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    """Lay out a Markdown table, without its empty columns."""
    columns = [(title, "---", *cells) for title, *cells in zip(titles, *rows, strict=True) if any(cells)]
    lines = ([cell.replace("|", "\\|") for cell in line] for line in zip(*columns, strict=True))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def attributes(module: str, owner: ast.ClassDef | ast.FunctionDef) -> Iterator[tuple[str, str, str, str]]:
    """Yield the name, type, default and docstring of each public attribute."""
    for node, following in pairwise([*owner.body, ast.Pass()]):
        has_docstring = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
        text = following.value.value if has_docstring else ""
        match node:
            case ast.AnnAssign(ast.Name(name), kind, value) if not name.startswith("_"):
                default = "" if value is None or isinstance(value, ast.Call) else value_of(module, value)
                yield name, type_of(kind), default and ast.unparse(default), text
            case ast.Assign([ast.Name(name)], value) if text or isinstance(value, ast.Constant):
                yield name, "", ast.unparse(value), text
            case ast.Assign([ast.Attribute(attr=name)]) if text:
                yield name, "", "", text
            case ast.FunctionDef("__init__"):
                yield from attributes(module, node)
            case ast.FunctionDef(name) if is_property(node) and not name.startswith("_"):
                yield name, type_of(node.returns), "", ast.get_docstring(node) or ""


def sections(docstring: str) -> dict[str, str]:
    """Split a Google-style docstring at its headings. The text before the first has the heading ""."""
    parts = ["", *re.split(r"(?m)^(Args|Returns|Example):\n", docstring)]
    return {title: textwrap.dedent(text).strip() for title, text in zip(parts[::2], parts[1::2], strict=True)}


def arguments_in(text: str) -> dict[str, str]:
    """Read the text of an `Args:` section."""
    pairs = (" ".join(item.split()).split(": ", 1) for item in re.split(r"\n(?=\S)", text) if item)
    return dict(pairs)


def prose(node: ast.FunctionDef | ast.ClassDef) -> Iterator[str]:
    for title, text in sections(ast.get_docstring(node) or "").items():
        if title == "Args":
            yield "\n".join(f"- `{name}`: {meaning}" for name, meaning in arguments_in(text).items())
        elif title == "Returns":
            yield f"**Returns:** {text}"
        elif text:
            yield fenced("pycon", text) if title == "Example" else text


def fenced(language: str, code: str) -> str:
    return f"```{language}\n{code.strip()}\n```"


def anchor(title: str) -> str:
    return re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")


def linked(blocks: list[str]) -> Iterator[str]:
    """Link each mention of an entry to its heading, except in code and in the entry's own text."""
    titles = {block.partition(" ")[2] for block in blocks if block.startswith("###")}
    own = ""

    def link(match: re.Match[str]) -> str:
        return f"[{match[0]}](#{anchor(match[0])})" if match[0] in titles - {own} else match[0]

    for block in blocks:
        if block.startswith("### "):
            own = block.partition(" ")[2]
        yield block if block.startswith(("#### ", "### ", "```")) else re.sub(r"`[^`]+`", link, block)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
