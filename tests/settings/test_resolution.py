"""How settings get their values, on many kinds of run."""

import random

import pytest

import bellwire
from bellwire import Box, Discrete
from bellwire.settings import FIELDS
from bellwire_server.rules import RULES
from bellwire_server.settings.spec import RunSpec
from bellwire_server.settings.table import ROWS

OBSERVATIONS = Box(shape=(4,)), Discrete(5), Box(0, 255, (9, 9, 3), "uint8")
ACTIONS = Discrete(3), Discrete(3), Box(-1, 1, (2,))
# The settings on which other defaults depend.
LEADING = [
    *[("learning", "manual"), ("learning", "lockstep"), ("memory", "gru"), ("preset", "agent57")],
    *[("model", "table"), ("model", "mlp"), ("critic", "v"), ("critic", "q"), ("replay", False)],
    *[("horizon", 7), ("epsilon", 0.3), ("learning_rate", 0.25), ("lambda_", 0.5), ("n_steps", 3)],
    *[("backup", "sarsa"), ("target_policy", "network"), ("replay_sequences", 11), ("novelty", "both")],
]


def random_run(rule, seed):
    """Spaces and settings that the server accepts, and the spec that it makes of them."""
    draws = random.Random(seed)
    while True:
        spaces = draws.choice(OBSERVATIONS), draws.choice(ACTIONS)
        given = {"rule": rule, "seed": 0, **dict(draws.sample(LEADING, seed % 4))}
        try:
            return spaces, given, RunSpec.create(*spaces, given)
        except bellwire.Error:
            continue


def test_the_table_has_a_row_for_each_setting_of_the_contract_and_some_run_reads_each():
    assert ROWS.keys() == FIELDS.keys()
    runs = [RunSpec.create(OBSERVATIONS[2], Discrete(2), {"preset": "agent57"})]
    runs.append(RunSpec.create(Discrete(2), Discrete(2), {"rule": "td"}))
    runs.append(RunSpec.create(OBSERVATIONS[2], Box(shape=(1,)), {"action_scale": 1}))
    runs += [RunSpec.create(Box(shape=(2,)), Discrete(2), {"rule": rule}) for rule in RULES]
    assert {name for run in runs for name in run.in_force()} == FIELDS.keys()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rule", RULES)
def test_writing_a_setting_down_at_its_value_in_force_changes_nothing(rule, seed):
    spaces, given, spec = random_run(rule, seed)
    in_force = spec.in_force()
    assert RunSpec.create(*spaces, in_force).settings == spec.settings
    for name, value in in_force.items():
        assert RunSpec.create(*spaces, given | {name: value}).in_force() == in_force, name
        for change in (spec.changed, spec.forked, spec.for_update):
            assert change({name: value}).in_force() == in_force, name


@pytest.mark.parametrize("rule", RULES)
def test_a_stored_run_keeps_its_settings_when_the_defaults_change(monkeypatch, rule):
    spaces, given, spec = random_run(rule, seed=0)
    identity = spec.identity("old")
    defaults = RULES[rule].defaults
    monkeypatch.setattr(RULES[rule], "defaults", lambda run: defaults(run) | {"intrinsic_weight": 0.5})
    assert RunSpec.create(*spaces, given).settings.intrinsic_weight == 0.5
    stored = RunSpec.load(identity)
    assert stored.settings == spec.settings
    assert stored.changed({"gamma": 0.5}).in_force() == spec.in_force() | {"gamma": 0.5}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"horizon": 32}, {"batch_size": 1024}),
        ({"horizon": 1}, {"batch_size": 1}),
        ({"rule": "td", "model": "mlp", "epsilon": 0.01}, {"epsilon_start": 1}),
        ({"rule": "td", "model": "mlp", "epsilon": 0.2}, {"epsilon_start": 0.2}),
        ({"rule": "td", "learning_rate": 1}, {"step_size_power": 0}),
        ({"rule": "td", "lambda_": 1}, {"n_steps": 0, "horizon": 32}),
    ],
)
def test_a_default_follows_the_setting_that_the_manual_says_it_does(new_run, given, expected):
    in_force = new_run(Discrete(3), Discrete(2), **given).info().settings
    assert {name: in_force[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("given", "fields"),
    [
        ({"rule": "td", "lambda_": 2}, ["lambda"]),
        ({"epsilon": 0.5}, ["epsilon"]),
        ({"model": "table"}, ["model"]),
        ({"rule": "retrace", "critic": "v"}, ["rule", "critic"]),
        ({"rule": "monte_carlo", "first_visit": True}, ["first_visit"]),
    ],
)
def test_a_refusal_names_its_settings_as_fields(new_run, given, fields):
    with pytest.raises(bellwire.Error) as caught:
        new_run(**given)
    assert caught.value.fields == tuple(f"settings.{name}" for name in fields)


def test_writing_a_setting_down_changes_nothing_in_an_update_by_another_rule():
    spec = RunSpec.create(Box(shape=(4,)), Discrete(2), {"rule": "actor_critic", "critic": "q"})
    expected = spec.for_update({"rule": "td"}).in_force()
    assert spec.for_update({"rule": "td", "replay": False, "horizon": 32}).in_force() == expected


@pytest.mark.parametrize(
    ("given", "rule"),
    [
        ({}, "off_policy"),
        ({"gamma": 0.9, "memory": "gru", "hidden_size": 32}, "off_policy"),
        ({"noise_hold": 4}, "off_policy"),
        ({"clip": 0.1}, "actor_critic"),
        ({"lambda_": 0.9, "gamma": 0.9}, "actor_critic"),
        ({"critic": "v"}, "actor_critic"),
        ({"model": "table"}, "actor_critic"),
        ({"replay": False}, "actor_critic"),
    ],
)
def test_a_run_that_names_no_rule_gets_off_policy_unless_only_actor_critic_suits_its_settings(given, rule):
    assert RunSpec.create(Discrete(3), Discrete(2), given).settings.rule == rule


def test_settings_that_suit_no_one_rule_are_refused_as_the_default_rules(new_run):
    with pytest.raises(bellwire.Error, match=r"clip would have no effect.*rule=off_policy"):
        new_run(rule=None, clip=0.1, noise_hold=4)
