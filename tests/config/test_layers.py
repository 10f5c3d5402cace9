"""Settings mean one thing, whichever layers give them."""

import typing
from itertools import permutations

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from arcring.config.plugins import Plugin, as_recorded
from arcring.config.request import LENGTHS, Request
from arcring.config.settings import flag
from arcring.config.values import TYPES, build, flatten
from arcring.errors import UserError

NEEDS = [
    ({"upright_share": 0.3}, {"task_embedding": True}),
    ({"task_gates": True}, {"task_embedding": True}),
    ({"task_modulation": True}, {"task_embedding": True}),
    ({"copy_head": True}, {"objects": True}),
]
OPTIONAL = [name for name, hint in TYPES.items() if type(None) in typing.get_args(hint)]


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr("arcring.config.request.logger.warning", lambda text, *parts: said.append(text % parts))
    return said


def request(lines, **flags):
    return Request({"config": "f.toml", **flags}, lines)


def resume(old_lines, lines, old_flags=None, **flags):
    saved = build(as_recorded(flatten(request(old_lines, **old_flags or {}).fresh())))
    return request(lines, **flags).resumed(saved, "f.toml", as_recorded(old_lines))


def length(resolved):
    return next((name, value) for name in LENGTHS if (value := flatten(resolved)[name]) is not None)


@pytest.mark.parametrize(("setting", "needed"), NEEDS)
def test_a_setting_may_rely_on_one_in_any_other_layer(setting, needed):
    both = build(setting | needed).model
    for one, other in permutations([setting, needed]):
        assert request(one, **other).fresh().model == both
        assert request(one).fresh(inherited=other).model == both
    for again in (request(setting), request({}, **setting)):
        assert again.launch.config == "f.toml"
        assert again.resumed(build(setting | needed), None, {}).model == both
    with pytest.raises(UserError, match=rf"^f\.toml: {flag(*setting)} "):
        request(setting).fresh()


def test_a_flag_mends_a_files_value():
    assert request({"batch_size": 0}, batch_size=3).fresh().training.batch_size == 3
    assert request({"copy_init": True, "width": 8}, width=16).fresh().model.copy_init
    with pytest.raises(UserError, match=r"^f\.toml: --batch-size is 0"):
        _ = request({"batch_size": 0}).launch


def test_the_fewest_context_pairs_bind_only_training():
    lines = {"context_pairs": 3, "min_context_pairs": 2}
    assert resume(lines, lines, context_pairs=0, eval_only=True).episodes.context_pairs == 0
    assert build(lines | {"context_pairs": 0}).episodes.context_pairs == 0  # As `solve` changes a run's settings.
    with pytest.raises(UserError, match="--min-context-pairs is 2"):
        resume(lines, lines, context_pairs=0)


@pytest.mark.parametrize("word", ["none", "None"])
def test_none_unsets_every_optional_flag(word):
    flags = Request.parse([part for name in OPTIONAL for part in (flag(name), word)]).flags
    assert {"ring_size", "wandb_project", "keep_best", "loss"} < flags.keys() and flags == dict.fromkeys(OPTIONAL)
    assert Request.parse(["--config", "cpu", "--ring-size", word, "--symmetries", "none"]).launch.ring_size is None


@pytest.mark.parametrize(("lower", "higher"), list(permutations(LENGTHS, 2)))
def test_a_length_replaces_one_of_any_kind_in_a_lower_layer(lower, higher):
    assert length(request({lower: 4}, **{higher: 7}).fresh()) == (higher, 7)
    assert length(resume({lower: 4}, {lower: 4}, **{higher: 7})) == (higher, 7)
    assert length(resume({lower: 4}, {lower: 4}, {higher: 7})) == (higher, 7)
    assert length(resume({lower: 4}, {higher: 7})) == (higher, 7)


def test_editing_a_length_that_loses_changes_nothing_and_is_pointed_out(warnings):
    old, edited = {"steps": 4, "epochs": 1}, {"steps": 4, "epochs": 5}
    assert resume(old, edited).training == request(edited).fresh().training
    assert warnings == ["f.toml: the new epochs has no effect, since the length is steps = 4"]
    assert length(resume(old, edited, {"epochs": 2})) == ("epochs", 2)


values = {name: st.integers(1, 2) | (st.nothing() if name == "epochs" else st.none()) for name in LENGTHS}
files = st.fixed_dictionaries({}, optional=values)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(files, files)
def test_a_resumed_run_is_as_long_as_a_new_run_of_its_edited_file(warnings, old, edits):
    assert length(resume(old, old | edits)) == length(request(old | edits).fresh())


def test_a_deleted_line_stays_and_is_pointed_out(warnings):
    resumed = resume({"lr": 0.5, "steps": 4, "epochs": 1, "seed": 3, "threads": 2}, {"epochs": 1}, seed=4)
    assert (resumed.optim.lr, length(resumed), resumed.launch.threads) == (0.5, ("steps", 4), None)
    assert warnings == [
        "f.toml no longer sets lr, so the run keeps its saved 0.5",
        "f.toml no longer sets steps, so the run keeps its saved 4",
    ]


def test_a_run_keeps_the_values_of_its_preset_as_it_was_released(warnings):
    released = {"train_tokens": 2.3e9, "lr": 0.5, "data_workers": 12}
    for flags in (["--config", "gpu"], []):
        resumed = Request.parse(flags).resumed(build(released), "gpu", released)
        assert (length(resumed), resumed.optim.lr) == (("train_tokens", 2.3e9), 0.5)
    assert not warnings


def test_only_a_name_that_the_command_gives_may_be_imported_on_a_resume():
    lines = {"loss": Plugin("mine:loss")}
    assert type(resume(lines, lines).training.loss) is Plugin
    assert type(resume(lines, {"lr": 0.5}).training.loss) is str


def test_help_opens_with_a_dozen_flags_and_lists_all(capsys):
    with pytest.raises(SystemExit):
        Request.parse(["--help"])
    opening, _, rest = capsys.readouterr().out.partition("All flags follow")
    first = [line.split()[0] for line in opening.splitlines() if line.lstrip().startswith("--")]
    assert len(first) == 12 and set(first) < set(map(flag, TYPES))
    assert not [name for name in TYPES if flag(name) not in rest]
