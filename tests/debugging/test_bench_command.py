import json

import pytest

from latentc.__main__ import main
from tests import families

TINY = families.SIZES | dict(model_type="deepseek_v3", num_hidden_layers=1)
BRIEF = ["--prompt", "6", "--tokens", "3", "--dtype", "float32"]


def config_file(folder, **changes):
    (folder / "config.json").write_text(json.dumps(TINY | changes))
    return str(folder / "config.json")


@pytest.mark.slow
def test_a_config_gets_random_weights_and_all_three_ways_agree(tmp_path, capsys):
    main(["bench", config_file(tmp_path), *BRIEF, "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found["random_weights"] and [each["way"] for each in found["timings"]] == ["eager", "Inductor", "latentc"]
    for timing in found["timings"]:
        assert timing["error"] < 1e-4 and 0 < timing["first_token_ms"] < timing["call_ms"]


@pytest.mark.slow
def test_a_checkpoint_is_loaded(tmp_path, capsys, inductor_settings, monkeypatch):
    monkeypatch.setattr("transformers.PreTrainedModel.get_compiled_call", lambda model, config: model.__call__)
    families.build("deepseek_v3", num_hidden_layers=1).save_pretrained(tmp_path)
    main(["bench", str(tmp_path), *BRIEF])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("deepseek_v3 in float32 on ") and len(inductor_settings) == 2
    assert [line.split()[0] for line in lines[-3:]] == ["eager", "Inductor", "latentc"]


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        (dict(vocab_size=1 << 36), [], "random weights take .* lower num_hidden_layers"),
        ({}, ["--tokens", "1"], "2 or more"),
        (dict(model_type="nothing"), [], "nothing"),
    ],
)
def test_what_cannot_be_timed_is_one_line(tmp_path, changes, flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["bench", config_file(tmp_path, **changes), *flags])
