"""Named bundles of settings. A setting that a run is given overrides its preset's."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    # This preset is sized for one machine and small tasks. docs/agent57.md compares it with the paper's.
    "agent57": {
        "rule": "retrace",
        "memory": "gru",
        "duelling": True,
        "value_transform": True,
        "novelty": "both",
        "arms": 8,
        "gamma": 0.98,
        "target_policy": "epsilon_greedy",
        "epsilon": 0.6,
        "epsilon_spread": 7.0,
        "priority_exponent": 0.9,
        "target_period": 3,
        "average_period": 150,
    },
}
