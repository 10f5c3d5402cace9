import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arcring.config.request import PRESETS, Request, read_config
from arcring.config.settings import Settings
from arcring.config.values import GROUPS, build, check_values, flatten
from arcring.errors import UserError


def test_the_defaults_are_the_documented_ones():
    values = flatten(Request.parse([]).fresh())
    expected = {
        "encoder_layers": 15, "decoder_layers": 15, "width": 64, "heads": 4, "head_dim": 32, "feed_forward_width": 256,
        "train_data": ("arc2:train",), "eval_data": ("arc2:eval",), "context_pairs": "all", "max_side": 30,
        "epochs": 5000, "steps": None, "batch_size": 10, "grad_accum": 1, "lr": 1e-4, "lr_schedule": "step",
        "warmup_steps": 0, "lr_step_epochs": 100, "lr_decay_rate": 0.8, "dropout": 0.2, "seed": 0, "save_freq": 1,
        "eval_freq": "auto", "test_epochs": "auto", "save_every_steps": None, "keep_last": 3, "cpu_offload": True,
    }  # fmt: skip
    assert {name: values[name] for name in expected} == expected


def test_no_two_groups_share_a_name():
    names = [field.name for group in GROUPS.values() for field in dataclasses.fields(group)]
    assert len(names) == len(set(names))


def test_flags_win_over_the_file_and_the_file_over_defaults(tmp_path):
    (tmp_path / "a.toml").write_text("lr = 0.5\nwidth = 16\ncpu-offload = false\n[data]\ntrain_data = 'x'\n")
    settings = Request.parse(["--config", str(tmp_path / "a.toml"), "--lr=1e-4", "--cpu-offload"]).fresh()
    assert (settings.optim.lr, settings.model.width, settings.launch.cpu_offload) == (1e-4, 16, True)
    assert (settings.data.train_data, settings.model.heads) == (("x",), 4)


def test_a_length_on_the_command_line_replaces_a_presets():
    training = Request.parse(["--config", "cpu", "--epochs", "2"]).fresh().training
    assert (training.epochs, training.steps, training.train_tokens) == (2, None, None)


def test_a_resume_keeps_saved_settings_but_not_those_of_the_launch():
    first = Request.parse(["--config", "tiny", "--lr", "0.25", "--width", "16", "--ring-size", "2", "--no-cpu-offload"])
    for again in (["--batch-size", "3"], ["--config", "tiny", "--batch-size", "3"]):
        settings = Request.parse(again).resumed(first.fresh(), "tiny", first.config_values)
        assert (settings.optim.lr, settings.model.width, settings.training.batch_size) == (0.25, 16, 3)
        assert (settings.launch.ring_size, settings.launch.cpu_offload) == (None, True)


def test_a_resume_takes_what_was_edited_in_its_file(tmp_path):
    path = tmp_path / "a.toml"
    path.write_text("lr = 0.5\nsteps = 4")
    first = Request.parse(["--config", str(path), "--lr", "0.25"])
    path.write_text("lr = 0.5\nsteps = 8")
    settings = Request.parse(["--config", str(path)]).resumed(first.fresh(), first.config, first.config_values)
    assert (settings.optim.lr, settings.training.steps) == (0.25, 8)


def test_a_file_extends_a_file_beside_it_which_extends_a_preset(tmp_path):
    (base := tmp_path / "base.toml").write_text("extends = 'demo'\nlr = 0.5\nsteps = 9\nviews = 3")
    (path := tmp_path / "a.toml").write_text("extends = 'base.toml'\nepochs = 2\nviews = 5")
    values = flatten(Request.parse(["--config", str(path)]).fresh())
    changes = {"config": str(path), "lr": 0.5, "views": 5, "epochs": 2, "train_tokens": None}
    assert values == flatten(Request.parse(["--config", "demo"]).fresh()) | changes
    base.write_text("batch_size = 0")
    with pytest.raises(UserError, match=r"base\.toml: --batch-size is 0"):
        Request.parse(["--config", str(path)]).fresh()


def test_a_resume_takes_edits_of_an_extended_file_but_not_of_an_extended_preset(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("arcring.config.request.logger.warning", lambda text, *parts: warnings.append(text % parts))
    (base := tmp_path / "base.toml").write_text("extends = 'cpu'\nlr = 0.5")
    (path := tmp_path / "a.toml").write_text("extends = 'base.toml'")
    first = Request.parse(["--config", str(path)])
    base.write_text("extends = 'demo'\nlr = 0.25")
    settings = Request.parse(["--config", str(path)]).resumed(first.fresh(), first.config, first.config_values)
    assert flatten(settings) == flatten(first.fresh()) | {"lr": 0.25}
    assert len(warnings) == 1 and "views" in warnings[0] and "keeps its saved values" in warnings[0]


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_is_valid(name):
    assert build(read_config(name)[0]) != Settings()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, encoding, newline):
    text = "# größer\nformat = 1\n\nBatch-Size = 3.0\nLR = 1\nlr_schedule = 'Cosine'\nsteps = 'none'\n"
    (tmp_path / "a.toml").write_bytes(text.replace("\n", newline).encode(encoding))
    values, _ = read_config(str(tmp_path / "a.toml"))
    assert values == {"batch_size": 3, "lr": 1.0, "lr_schedule": "cosine", "steps": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bach_size = 3", "no setting 'bach_size'. Did you mean 'batch_size'"),
        ("batch_size = 2.5", "batch_size is 2.5, but must be a whole number"),
        ("batch_size = true", "must be a whole number"),
        ("batch_size = 0", "--batch-size is 0, but must be at least 1"),
        ("lr = nan", "--lr is nan"),
        ("layout = 'spiral'", '"balanced" or "zigzag" or "contiguous"'),
        ("lr = 1\n[more]\nLR = 2", "lr is set twice"),
        ("lr = 1\nsteps =", "not valid TOML.*(line 2|end of document)"),
        ("steps = '20'", "steps is '20', but must be a whole number"),
        ("train_data = ['a', 2]", "must be a list of texts"),
        ("tf32 = 1", "must be true or false"),
        ("seed = inf", "must be a whole number"),
        ("```toml\nlr = 1\n```", "not valid TOML.*line 1, column 1"),
        ("# rate\nlr =\u00a01", "not valid TOML.*line 2, column 5"),
        ('out_dir = "C:\\data"\n', "Unescaped.*line 1"),
        ("optimizer = muon\n", "Invalid value.*line 1, column 13"),
        ("lr = 1" + "0" * 400, "must be a number"),
        ("seed = 1" + "0" * 5000, "4300 digits"),
        ("format = 2", "has format 2"),
        ("extends = 'a.toml'", "which is a circle"),
        ("extends = 'cpuu'", "extends .*cpuu: No such file.*cpu-full"),
        ("extends = ['cpu']", "must be text"),
        ("config = 'cpu'", "write extends"),
        ("[model]\nextends = 'cpu'", "above the first table"),
        ("a = " + "[" * 5000, "recursion depth"),
        ("#" * (2 << 20), "over 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text, "utf-8")
    with pytest.raises(UserError, match=rf"a\.toml.*{message}"):
        Request.parse(["--config", str(tmp_path / "a.toml")]).fresh()


def test_an_empty_file_is_pointed_out(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("arcring.config.request.logger.warning", lambda text, *parts: warnings.append(text % parts))
    (path := tmp_path / "a.toml").touch()
    assert read_config(str(path)) == ({}, {}) and warnings == [f"{path} holds no settings"]


def test_an_unknown_preset_lists_the_presets():
    with pytest.raises(UserError, match=r"--config tinny: .*tiny"):
        read_config("tinny")


@given(
    st.sampled_from(sorted(flatten(Settings()))),
    st.recursive(st.booleans() | st.integers() | st.floats() | st.text(max_size=5), st.lists, max_leaves=3),
)
def test_any_value_is_taken_whole_or_refused_clearly(name, value):
    try:
        taken = flatten(build(check_values([(name, value)], "file")))[name]
    except UserError as error:
        assert name in str(error).replace("-", "_")
    else:
        assert check_values([(name, taken)], "file") == {name: taken}


def test_a_flag_may_rely_on_a_setting_of_the_preset():
    flags = ["--task-gates", "--task-modulation", "--upright-share", "0.5"]
    assert Request.parse(["--config", "cpu", *flags]).fresh().model.upright_share == 0.5
    with pytest.raises(UserError, match="--task-modulation needs --task-embedding"):
        Request.parse(flags).fresh()
    with pytest.raises(UserError, match="--copy-head has no features"):
        Request.parse(["--copy-head"]).fresh()


def test_keyword_values_are_read_like_a_files(tmp_path):
    (path := tmp_path / "a.toml").write_text("lr = 0.5\nwidth = 16")
    values = {"config": path, "out_dir": tmp_path, "train_data": tmp_path, "eval_data": [tmp_path], "lr": 1}
    settings = Request.from_values(values, "fit").fresh()
    assert (settings.optim.lr, settings.model.width, settings.launch.out_dir) == (1.0, 16, str(tmp_path))
    assert settings.data.train_data == settings.data.eval_data == (str(tmp_path),)
    with pytest.raises(UserError, match=r"fit: there is no setting 'stepz'. Did you mean 'steps'"):
        Request.from_values({"stepz": 3}, "fit")


@pytest.mark.parametrize(
    ("given", "meant"),
    [("learning-rate", "lr"), ("lerning_rate", "lr"), ("max_steps", "steps"), ("model", "model_class")],
)
def test_another_tools_name_for_a_setting_leads_to_ours(given, meant):
    with pytest.raises(UserError, match=f"Did you mean '{meant}'"):
        Request.from_values({given: 1}, "fit")
