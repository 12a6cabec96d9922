import json

from typer.testing import CliRunner

import dstrain
from dstrain.cli import app


def test_generate_and_evaluate_read_with_the_same_settings(masked_model, tmp_path):
    (table := tmp_path / "rows.csv").write_text("Frage;Antwort\nHund;Füße\n", encoding="cp1252")
    output = tmp_path / "out.jsonl"
    columns = ["--data-option", "columns.prompt=frage", "--data-option", "columns.response=antwort"]
    generate = [
        "generate",
        str(masked_model()),
        "--input",
        str(table),
        "--output",
        str(output),
        "--length",
        "2",
    ]
    assert CliRunner().invoke(app, [*generate, *columns, "--data-option", "encoding=cp1252"]).exit_code == 0
    row = json.loads(output.read_text(encoding="utf-8"))
    prediction = dstrain.load(masked_model()).generate("Hund", length=2)
    assert prediction and row == {"Frage": "Hund", "Antwort": "Füße", "prediction": prediction}
    output.write_text(json.dumps(row | {"prediction": "Füße"}))
    scored = CliRunner().invoke(
        app, ["evaluate", "--predictions", str(output), "--metrics", "chrf", *columns]
    )
    assert json.loads(scored.stdout) == {"chrf": 100}
