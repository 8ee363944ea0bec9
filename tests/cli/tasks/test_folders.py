import json
import shutil
from pathlib import Path

import pytest

from tests.cli.results import table
from tests.data.formats import tokenizer_json

RELEASE = Path(__file__).parents[2] / "release/c6ece6c"
TRAIN = "reviews.csv --classes 2 --optimizer finetune --epochs 1 --out run"
CONFIG = {"model_type": "bert", "id2label": {"0": "a", "1": "b", "2": "c"}, "hidden_size": 8}


def write_folder(model="onnx/model.onnx", **configs):
    Path("hub", model).parent.mkdir(parents=True)
    shutil.copy(RELEASE / "encoder.onnx", Path("hub", model))
    shutil.copy(RELEASE / "tokenizer.json", "hub")
    shutil.copy(RELEASE / "reviews.csv", ".")
    for name, content in configs.items():
        Path(f"hub/{name}.json").write_text(json.dumps(content))


def test_the_run_gets_the_files_of_the_folder_and_needs_it_no_more(onward):
    write_folder(config=CONFIG, tokenizer_config={"chat_template": "{{ messages }}"})
    shutil.copy("hub/onnx/model.onnx", "hub/onnx/model_fp16.onnx")
    assert "hub: " in onward("train hub", TRAIN).out
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert Path("run", name).read_bytes() == Path("hub", name).read_bytes()
    shutil.rmtree("hub")
    config = json.loads(Path("run/config.json").read_text())
    (answer,) = table(onward("predict run", ["a fine film"]).out)
    assert answer["label"] in config["label2id"]
    assert (config["id2label"], config["hidden_size"]) == ({"0": "bad", "1": "good"}, 8)
    assert "accuracy" in onward("eval run reviews.csv").out


def test_a_genai_configuration_names_the_model_and_then_the_run_s(onward):
    write_folder("b.onnx", genai_config={"model": {"decoder": {"filename": "b.onnx"}}})
    Path("hub/a.onnx").write_text("not a model")
    onward("train hub", TRAIN)
    assert json.loads(Path("run/genai_config.json").read_text())["model"]["decoder"] == {
        "filename": "model.onnx"
    }


def test_another_tokenizer_replaces_all_files_of_the_folder_s(onward):
    write_folder(tokenizer_config={})
    Path("other.json").write_text(tokenizer_json())
    onward("train hub", TRAIN, "--tokenizer other.json")
    assert json.loads(Path("run/tokenizer.json").read_text()) == json.loads(tokenizer_json())
    assert not Path("run/tokenizer_config.json").exists()


def test_a_new_run_does_not_overwrite_the_user_s_configuration(refusal):
    write_folder(config=CONFIG)
    Path("run").mkdir()
    Path("run/config.json").write_text("mine")
    assert "config.json" in refusal("train hub", TRAIN)
    assert Path("run/config.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ([], "no .onnx file"),
        (["model.safetensors"], "optimum-cli export onnx"),
        (["encoder_model.onnx", "decoder_model.onnx"], "several models"),
        (["genai_config.json"], "genai_config.json: It is empty"),
    ],
)
def test_a_folder_without_one_model_says_what_it_holds(refusal, files, said):
    Path("hub").mkdir()
    for name in files:
        Path("hub", name).write_text("")
    assert said in refusal("train hub", TRAIN)
