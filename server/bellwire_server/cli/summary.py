"""Summarises a run's progress and health, for `bellwire runs list` and `show`."""

import math
import statistics
from typing import Any

from bellwire import Episode, RunInfo
from bellwire_server.cli.output import shown

WINDOW = 100


def state_of(info: RunInfo) -> str:
    if info.problem:
        return "problem"
    return "paused" if info.paused else "stepping" if info.steps_per_second else "idle"


def trend_of(episodes: list[Episode]) -> tuple[str, float] | None:
    """Returns the direction and size of the change in return, from the earlier half to the later.

    A change within three standard errors is "level". Fewer than ten episodes have no trend.
    """
    half = len(episodes) // 2
    if half < 5:
        return None
    returns = [episode.total_reward for episode in episodes]
    before = returns[-2 * half : -half]
    after = returns[-half:]
    change = statistics.fmean(after) - statistics.fmean(before)
    error = math.sqrt((statistics.variance(before) + statistics.variance(after)) / half)
    return "level" if abs(change) <= 3 * error else "rising" if change > 0 else "falling", change


def concerns_of(info: RunInfo, trend: tuple[str, float] | None) -> list[str]:
    """Lists the problems that the server reports, and then milder warnings that are worked out here."""
    settings = info.settings
    unexplained = bool(info.waiting and not info.updates and not info.problem)
    frozen = settings.get("learning_rate") == 0 and not settings.get("critic_learning_rate")
    signs = {
        f"there has been no update yet, {_why_no_update(info)}": unexplained,
        "learning_rate is 0, so updates change nothing; raise it to learn": frozen,
        "the return is falling; if that goes on, lower learning_rate": bool(trend and trend[0] == "falling"),
        "over a tenth of its steps were dropped: as outliers, for want of time or of room, or because their "
        "agents were silent for longer than --idle-timeout": info.dropped > info.steps / 10,
    }
    return info.problem.splitlines() + [concern for concern, there in signs.items() if there]


def _why_no_update(info: RunInfo) -> str:
    if info.paused:
        return "as the run is paused; resume it"
    if info.settings["learning"] == "manual":
        return "as learning is manual; call update"
    if least := info.settings.get("min_replay_size"):
        return f"as the first one waits for {least:,} rows and a complete batch; step on"
    return "as a batch is not complete; step on, or create a run with a smaller batch_size and horizon"


def rows_of(info: RunInfo, trend: tuple[str, float] | None) -> list[tuple[str, Any]]:
    """Returns the labels and values that `bellwire runs show` prints."""
    settings = info.settings
    concerns = concerns_of(info, trend)
    place = f"{info.device} of {info.node}" if info.node else info.device
    direction = f", {trend[0]} ({trend[1]:+.4g} on the episodes before)" if trend else ""
    return [
        ("Run", f"{info.name} ({state_of(info)})"),
        ("Health", "\n".join(concerns) or "good"),
        ("Return", f"{shown(info.mean_return)}{direction}"),
        *([("Greedy return", info.evaluation_return)] if info.evaluations else []),
        ("Steps", f"{info.steps:,} in {info.episodes:,} episodes, now {info.steps_per_second:,.0f} a second"),
        ("Of these", f"{info.learned:,} learned, {info.waiting:,} waiting, {info.dropped:,} dropped"),
        *([("Outliers", f"{info.outliers:,} steps discarded")] if info.outliers else []),
        ("Version", f"{info.version}, after {info.updates:,} updates"),
        *(
            ("KL" if name == "kl" else name.replace("_", " ").capitalize(), value)
            for name, value in info.metrics.items()
        ),
        ("Rule", f"{settings['rule']}, {settings['model']} on {place}, learning {settings['learning']}"),
        ("Observations", f"{info.observation_space!r:.200}"),
        ("Actions", f"{info.action_space!r:.200}"),
    ]
