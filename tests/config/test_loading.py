import pytest

from dstrain import UserError, recipes
from dstrain.config.loading import dump_config, load_config

TEXT = """\
output: läufe/eins
model:
  name: some/model
data:
  train: rows.jsonl
train:
  epochs: 2
  lr: 5e-5
checkpoint:
  # every_steps: 10
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "config.yaml").write_text(TEXT, encoding="utf-8")
    return tmp_path / "config.yaml"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_config(path, tmp_path, encoding):
    (tmp_path / "windows.yaml").write_text(TEXT, encoding=encoding, newline="\r\n")
    assert load_config(tmp_path / "windows.yaml") == load_config(path)
    assert load_config(path).train.lr == 5e-5


def test_overrides_are_yaml_and_replace_their_alternative(path):
    config = load_config(
        path, ["train.steps=9", "train.betas=[0.5, 0.6]", "checkpoint.keep=3", "output=2026"]
    )
    assert (config.train.steps, config.train.epochs, config.train.betas) == (9, None, (0.5, 0.6))
    assert (config.checkpoint.keep, config.output) == (3, "2026")


def test_a_dumped_config_loads_as_itself(path):
    config = load_config(path, ["method.views=2"]).anchored()
    path.write_text(dump_config(config), encoding="utf-8")
    assert load_config(path) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.batchsize=3", "Unknown setting 'train.batchsize'. Did you mean 'batch_size'"),
        ("trian.lr=1", "Did you mean 'train'"),
        ("lr=1", "Did you mean 'train.lr'"),
        ("train.lr=fast", "train.lr is 'fast', but it should be a valid number"),
        ("train.steps=0", "train.steps is 0, but it should be greater than 0"),
        ("train.precision=fp16", "Use bf16"),
        ("train={steps: 1, epochs: 1}", "either steps or epochs"),
        ("model=bert", "'model' is a section"),
        ("model={}", "'model.name' is required"),
        ("output.name=x", "has no keys"),
        ("train.lr", "not of the form key=value"),
        ("checkpoint.keep_best=true", "needs data.valid"),
    ],
)
def test_a_mistake_is_named(path, override, message):
    with pytest.raises(UserError, match=message):
        load_config(path, [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode() + b"train:\n  seed: 1\n", "line 11: 'train' is set twice"),
        (b"output: a\n\tmodel: b\n", "not valid YAML at line 2.*Indent with spaces"),
        (b"", "must hold settings"),
        (TEXT.encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_broken_file_is_explained(path, content, message):
    path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_config(path)


def test_every_recipe_loads_and_a_misspelt_one_gets_a_suggestion():
    assert all(load_config(name).output.startswith("runs/") for name in recipes.names())
    with pytest.raises(UserError, match="Did you mean 'quickstart'"):
        load_config("quick-start")
