"""Resolves a new run's settings, and changes those of a run that exists."""

import contextlib
from dataclasses import replace
from typing import Any

from bellwire.errors import Error
from bellwire.settings import FIELDS, bad_settings
from bellwire.v1.settings_pb2 import allowed
from bellwire_server.experience.tape import Lacks
from bellwire_server.models.encoders import states_in
from bellwire_server.models.layout import Layout
from bellwire_server.models.torsos import installed
from bellwire_server.rules import RULES
from bellwire_server.settings.presets import PRESETS
from bellwire_server.settings.table import ROWS, Call, Draft, Given

# The settings that keep the run's values by default when an Update call names another rule.
INHERITED = "gamma", "learning_rate", "step_size_power", "max_grad_norm"


def resolve(observations: Layout, actions: Layout, given: Given) -> dict[str, Any]:
    """Returns the settings in force for a new run: those that are given, its preset's, and the defaults."""
    check_allowed(given)
    try:
        return _resolve(observations, actions, given)
    except Error:
        if "rule" not in given and "preset" not in given:
            # Settings that the default rule refuses, such as `clip`, ask for actor_critic.
            with contextlib.suppress(Error):
                return _resolve(observations, actions, {**given, "rule": "actor_critic"})
        raise


def _resolve(observations: Layout, actions: Layout, given: Given) -> dict[str, Any]:
    chosen = {**PRESETS.get(given.get("preset", ""), {}), **given}
    if chosen.get("model") == "auto":
        del chosen["model"]
    run = _with_defaults(_draft(observations, actions, chosen), chosen)
    _check_run(run)
    in_force = _in_force(run)
    _check_in_force(given, in_force)
    return in_force


def change(
    observations: Layout, actions: Layout, in_force: Given, given: Given, call: Call
) -> dict[str, Any]:
    """Returns the settings in force once a `call` has given some. No other setting is resolved again."""
    check_allowed(given)
    before = _draft(observations, actions, in_force)
    changes = {name: value for name, value in given.items() if value != in_force.get(name)}
    if fixed := sorted(name for name in changes if call not in ROWS[name].calls):
        if call is Call.UPDATE:
            rule = given.get("rule", before.rule)
            raise bad_settings(f"setting {fixed[0]} is not one that rule {rule} reads in an update", fixed[0])
        names = ", ".join(sorted(name for name in in_force if call in ROWS[name].calls))
        message = f"setting {fixed[0]} is fixed when a run is created; this run can change {names}"
        raise bad_settings(message, fixed[0])

    if "rule" in changes:
        if RULES[given["rule"]].model_class is not RULES[before.rule].model_class:
            message = f"rule {given['rule']} cannot update this run, as {before.rule} has other networks"
            raise bad_settings(message, "rule")
        run = _under_another_rule(before, given)
    else:
        run = replace(before, **{**_followers(before, changes), **given})
    _check_rule(run)
    if call is not Call.UPDATE:
        RULES[run.rule].check_change(before, run, changes.keys())
    # Settings that describe the model stay in force under a rule that would not have chosen them.
    kept = {name: value for name, value in in_force.items() if Call.UPDATE not in ROWS[name].calls}
    after = kept | _in_force(run)
    _check_in_force(given, after)
    return after


def _draft(observations: Layout, actions: Layout, values: Given) -> Draft:
    table_fits = observations.discrete and actions.one_choice
    return Draft(
        **values,
        observation_size=observations.space.size,
        discrete_observations=observations.discrete,
        has_images=bool(observations.images),
        one_choice=actions.one_choice,
        discrete_actions=bool(actions.indexed),
        float_actions=bool(actions.numbers),
        table_entries=states_in(observations.sizes) * actions.choices if table_fits else None,
        trains_policy=RULES[values.get("rule", ROWS["rule"].value)].trains_policy,
        asks_for_network=any(ROWS[name].for_networks for name in values),
    )


def _with_defaults(run: Draft, chosen: Given) -> Draft:
    """Goes down the table, and gives each setting its chosen value, the rule's default or the row's."""
    for name, row in ROWS.items():
        rule_defaults = RULES[run.rule].defaults(run)
        if not _applies(name, run, rule_defaults):
            run = replace(run, **{name: row.value})
            continue
        default = rule_defaults.get(name, row.default(run) if row.default else row.value)
        value = chosen.get(name, default)
        customized = run.customized if value == default else run.customized | {name}
        run = replace(run, customized=customized, **{name: value})
    return run


def _applies(name: str, run: Draft, rule_defaults: Given) -> bool:
    row = ROWS[name]
    if (row.for_networks and run.tabular) or (row.for_some_rules and name not in rule_defaults):
        return False
    return bool(row.applies(run))


def _in_force(run: Draft) -> dict[str, Any]:
    rule_defaults = RULES[run.rule].defaults(run)
    values = {name: getattr(run, name) for name in ROWS if _applies(name, run, rule_defaults)}
    return {name: value for name, value in values.items() if value is not None}


def _followers(run: Draft, changes: Given) -> dict[str, Any]:
    """The settings that move with these changes, unless they are given too."""
    followers: dict[str, Any] = {}
    if "epsilon" in changes:
        followers["epsilon_start"] = changes["epsilon"]
    if "samples_per_insert" in changes and run.max_samples_per_insert is not None:
        followers["max_samples_per_insert"] = changes["samples_per_insert"]
    if "lambda_" in changes:
        followers["n_steps"] = 0
    if "learning_rate" in changes:
        followers["step_size_power"] = 0.0
        if run.critic_learning_rate is not None:
            followers["critic_learning_rate"] = _critic_rate_at(run, changes["learning_rate"])
    return followers


def _critic_rate_at(run: Draft, learning_rate: float) -> Any:
    """Returns the critic's learning rate for a run whose `learning_rate` changes to the given one.

    The two rates keep their ratio. If the old `learning_rate` was 0, the critic's rate takes its default.
    """
    if run.learning_rate and run.critic_learning_rate is not None:
        return min(round(run.critic_learning_rate / run.learning_rate * learning_rate, 15), 1.0)
    return RULES[run.rule].defaults(replace(run, learning_rate=learning_rate))["critic_learning_rate"]


def _under_another_rule(run: Draft, given: Given) -> Draft:
    """Returns the run with the settings of an update that names another rule.

    The model stays the run's. The settings that an update may give are resolved as for a manual run of
    that rule, apart from those that are given or INHERITED.
    """
    per_update = [name for name, row in ROWS.items() if Call.UPDATE in row.calls]
    # The size of a minibatch depends on `replay`, and the rule's own default for that gives its usual size.
    kept = [name for name in ROWS if name in INHERITED or name not in (*per_update, "replay")]
    chosen = {name: getattr(run, name) for name in kept}
    chosen["learning"] = "manual"
    if given.get("learning_rate", run.learning_rate) != run.learning_rate:
        chosen["step_size_power"] = 0.0
    chosen |= {name: value for name, value in given.items() if name in per_update}
    run = replace(run, trains_policy=RULES[given["rule"]].trains_policy)
    manual = _with_defaults(replace(run, **chosen), chosen)
    return replace(run, **{name: getattr(manual, name) for name in per_update})


def check_allowed(given: Given) -> None:
    """Holds each setting to the values that the contract allows it."""
    for name, value in given.items():
        if name not in ROWS:
            raise bad_settings(f"setting {name} is unknown to this server, which may be too old", name)
        limits: Any = FIELDS[name].GetOptions().Extensions[allowed]  # type: ignore[index]
        if isinstance(value, str):
            names = [*limits.names, *(installed() if name == "model" and value not in limits.names else ())]
            if value not in names:
                message = f"setting {name} must be one of {', '.join(names)}, not {value!r:.60}"
                raise bad_settings(message, name)
        elif not isinstance(value, bool) and not limits.min <= value <= limits.max:
            message = f"setting {name} must be from {limits.min:.15g} to {limits.max:.15g}, not {value}"
            raise bad_settings(message, name)


def _check_in_force(given: Given, in_force: Given) -> None:
    if unread := sorted(given.keys() - in_force.keys()):
        kind = ", ".join(
            f"{name}={in_force[name]}" for name in ("rule", "model", "critic", "policy", "replay")
        )
        raise bad_settings(
            f"setting {unread[0]} would have no effect on this run, which has {kind}", unread[0]
        )


def _check_run(run: Draft) -> None:
    """Refuses a new run's settings if they do not fit its spaces, its rule or one another."""
    if run.tabular and run.table_entries is None:
        raise bad_settings("a table needs discrete observations and Discrete actions; use model=mlp", "model")
    if run.model == "cnn" and not run.has_images:
        message = "model=cnn needs a Box of 2 to 4 dimensions, at least 3 by 3; use model=mlp"
        raise bad_settings(message, "model")
    if run.tabular and run.state_size:
        raise bad_settings("a table has no memory; use model=mlp", "model", "memory")
    if run.replay and Lacks.ENDING in RULES[run.rule].needs(run):
        message = f"rule {run.rule} needs whole episodes, which a replay does not give"
        raise bad_settings(message, "rule", "replay")
    _check_rule(run)
    if run.policy == "epsilon_greedy" and run.critic != "q":
        raise bad_settings("policy=epsilon_greedy needs critic=q", "policy", "critic")


def _check_rule(run: Draft) -> None:
    """Refuses a rule that does not fit the model."""
    rule = RULES[run.rule]
    if run.critic not in rule.critics:
        message = f"rule {run.rule} needs critic={' or '.join(rule.critics)}, not {run.critic}"
        raise bad_settings(message, "rule", "critic")
    if run.critic == "q" and not (run.one_choice or rule.trains_policy):
        message = f"rule {run.rule} with critic=q needs Discrete actions; for others, use off_policy"
        raise bad_settings(message, "rule", "critic")
    rule.check(run)
    if rule.trains_policy and run.policy != "network":
        message = "this rule trains a policy network, and so needs a run with policy=network"
        raise bad_settings(message, "rule", "policy")
    if run.arms > 1 and run.gamma_min > run.gamma:
        message = f"gamma_min, {run.gamma_min}, must be no more than gamma, {run.gamma}"
        raise bad_settings(message, "gamma_min", "gamma")
    if run.arms > 1 and not rule.serves_arms(run):
        message = "several arms need retrace, or td without sarsa, and policy=epsilon_greedy; or set arms=1"
        raise bad_settings(message, "arms")
    if 0 < run.step_size_power <= 0.5:
        message = "step_size_power must be 0 or above 0.5, or the table would not converge"
        raise bad_settings(message, "step_size_power")
