"""Finds the reasons why a run is not learning, or has got worse, and says what to try."""

import math
from collections.abc import Iterator

import numpy as np

from bellwire_server.acting.peak import MIN_EPISODES
from bellwire_server.acting.statistics import Statistics
from bellwire_server.exploration.epsilon import epsilon_after
from bellwire_server.learning.progress import Progress
from bellwire_server.learning.symptoms import PATIENCE
from bellwire_server.models.encoders import states_in
from bellwire_server.models.policies import bounds_of
from bellwire_server.settings.spec import RunSpec

# An outlier is reported until this many more steps have come.
OUTLIER_STEPS = 100_000
# With a mean importance weight below this, a batch taught the policy next to nothing.
LEAST_WEIGHT = 0.02
# A policy has stopped exploring when its entropy is below this share of a uniform policy's. For continuous
# actions, the limit is the entropy at a standard deviation of this share of the action's radius.
LEAST_EXPLORATION = 0.03


def faults(spec: RunSpec, progress: Progress, statistics: Statistics) -> Iterator[str]:
    """Yields a sentence for each thing that is wrong."""
    yield from _experience_faults(spec, progress, statistics)
    yield from _update_faults(spec, progress, statistics)
    yield from _return_faults(spec, progress, statistics)


def _experience_faults(spec: RunSpec, progress: Progress, statistics: Statistics) -> Iterator[str]:
    symptoms = progress.symptoms
    observations = spec.observations
    unrewarded = symptoms.unrewarded_steps
    never = unrewarded >= max(symptoms.steps, PATIENCE)
    # Where all rewards are penalties, a good policy earns none, and that is no fault.
    no_longer = symptoms.most_reward > 0 and unrewarded >= max(symptoms.steps / 2, 5 * PATIENCE)
    if never or no_longer:
        yield (
            f"every reward has been 0 for {unrewarded:,} steps; check that the simulator sends them, "
            'or if they are that rare, try preset="agent57" or rewards for progress'
        )
    stateless = observations.discrete and states_in(observations.sizes) == 1
    steps = symptoms.frozen_steps
    if steps >= PATIENCE and not stateless:
        yield (
            f"the observation has not changed for {steps:,} steps; check that the simulator fills it in, "
            "or if the task has no state, use Discrete(1)"
        )
    for name, precision in statistics.precision.items():
        if precision.coarse is not None:
            yield (
                f"element {precision.coarse} of {name} varies too little for its size, so float32, in which "
                "models compute, cannot tell its values apart; subtract an offset, such as a starting time"
            )
    if progress.outlier and symptoms.steps < progress.outlier_steps + OUTLIER_STEPS:
        yield (
            f"outliers were discarded ({progress.outliers:,} so far), and the latest had {progress.outlier}; "
            "look for a glitch in the simulator, or if that was real, raise outlier_ratio"
        )


def _update_faults(spec: RunSpec, progress: Progress, statistics: Statistics) -> Iterator[str]:
    unended = statistics.steps - progress.learned - progress.waiting - progress.dropped
    if spec.whole_episodes and unended >= PATIENCE and not progress.updates:
        yield (
            f"there has been no update, as {spec.settings.rule} waits for episodes to end; "
            "send terminated or truncated, or use actor_critic or td"
        )
    if progress.metrics.get("importance_weight", 1) < LEAST_WEIGHT:
        yield (
            "the latest steps taught the policy nothing, as it would not have taken their actions or "
            "their probabilities are unknown; send taken_log_probs or log_probs, or use td"
        )


def _return_faults(spec: RunSpec, progress: Progress, statistics: Statistics) -> Iterator[str]:
    peak = statistics.peak
    recent = peak.recent_return
    if peak.best is None or recent is None:
        return
    score = peak.best.score
    if peak.fallen:
        yield (
            f"the return has fallen to {recent:.4g} from {score.mean:.4g} at version {peak.best.version}; "
            'restore the checkpoint "peak" and lower learning_rate, or if the task has changed, unname it'
        )
    noise = 3 * peak.recent.std() / math.sqrt(MIN_EPISODES)
    if (
        statistics.steps >= PATIENCE
        and recent <= score.baseline + noise
        and _stopped_exploring(spec, progress)
    ):
        remedy = "raise entropy_weight" if spec.settings.policy == "network" else "raise epsilon"
        if spec.settings.rule == "off_policy":
            remedy = "begin again with more exploration_steps,"
        yield (
            f"the policy has stopped exploring, and its return of {recent:.4g} is no better than at first; "
            f"unless that is the best there is, {remedy} or lower learning_rate"
        )


def _stopped_exploring(spec: RunSpec, progress: Progress) -> bool:
    settings = spec.settings
    actions = spec.actions
    if settings.policy != "network":
        return not epsilon_after(progress.learned, settings) and settings.novelty == "none"
    least = LEAST_EXPLORATION * float(np.log(actions.sizes).sum())
    if actions.numbers:
        deviations = LEAST_EXPLORATION * bounds_of(actions, settings.action_scale)[3]
        least += float((deviations * math.sqrt(math.tau * math.e)).log().sum())
    return progress.metrics.get("entropy", math.inf) < least
