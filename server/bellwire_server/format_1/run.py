"""Upgrades what format 1 stored outside the learner: statistics, the actor's state and uploads."""

from typing import Any

import numpy as np

from bellwire_storage.records import Contents, Tensors, under, within

# The keys of format 1's metadata that `upgrade_run` replaces.
REPLACED = "history", "actor", "open_uploads", "dropped", "uploads", "upload_ids"


def upgrade_run(checkpoint: Contents) -> Contents:
    """Rewrites the run's part of a checkpoint, and gives the learner's queue the count that it lacked."""
    old = checkpoint.metadata
    tensors = {
        name: array
        for name, array in checkpoint.tensors.items()
        if name != "bandit" and not name.startswith(("open/", "parked/", "minds/"))
    }
    # Only a run with memory, several arms or a spread of ε had a bandit.
    tensors["actor/bandit_window"] = checkpoint.tensors.get("bandit", np.zeros((0, 2)))
    tensors |= under("assembler", within("open", checkpoint.tensors))
    parked = _parked_episodes(checkpoint.tensors)
    if parked:
        tensors |= under("actor/parked", parked.tensors)

    metadata = {key: value for key, value in old.items() if key not in REPLACED}
    metadata["statistics"] = _statistics(old)
    metadata["actor"] = {
        "random": old["actor"]["random"],
        "next_episode": old["actor"]["episode"],
        "parked": parked.metadata if parked else None,
    }
    metadata["assembler"] = {
        "open_episodes": [
            {"name": name, "total_reward": total_reward, "length": length}
            for name, (total_reward, length) in old["open_uploads"].items()
        ]
    }
    metadata["uploads"] = {"count": old["uploads"], "request_ids": old["upload_ids"]}
    if "waiting" not in old["experience"]:
        metadata["experience"] = old["experience"] | {"waiting": _queued_transitions(checkpoint)}
    return Contents(tensors, metadata)


def upgrade_upload(upload: Contents) -> Contents:
    """Adds the list of episodes that an upload began anew. It is empty, as episodes never expired."""
    return Contents(upload.tensors, upload.metadata | {"begun": []})


def _parked_episodes(old: Tensors) -> Contents | None:
    """Joins the two tables in which format 1 has the stepped episodes that were open at a clean stop.

    "parked/SIMULATOR" is a row of agent ids over a row of their episodes. "minds/" has the arm, the level
    of ε and the recurrent state of each of "minds/episodes", if the run's policy has such state.
    """
    simulators = within("parked", old)
    if not simulators:
        return None
    agents, episodes = np.hstack(list(simulators.values()))
    tensors = {"agents": agents, "episodes": episodes}
    if policy_state := within("minds", old):
        places = policy_state["episodes"].searchsorted(episodes)
        tensors |= {name: policy_state[name][places] for name in ("arms", "levels", "states")}
    counts = [{"id": name, "episodes": rows.shape[1]} for name, rows in simulators.items()]
    return Contents(tensors, {"simulators": counts})


def _statistics(old: dict[str, Any]) -> dict[str, Any]:
    history = old["history"]
    training_returns, evaluation_returns = history["recent"]
    return {
        "steps": history["counts"]["steps"],
        "dropped": old["dropped"],
        "episodes": history["counts"]["episodes"],
        "evaluations": history["counts"]["evaluations"],
        "training_returns": training_returns,
        "evaluation_returns": evaluation_returns,
        "evaluated_version": history["evaluated"],
        "peak_returns": [],
    }


def _queued_transitions(checkpoint: Contents) -> int:
    """Returns the steps that were in the queue: all that were not learned from, dropped or held back."""
    old = checkpoint.metadata
    # Each open upload has one row more than it has steps held back.
    held_back = len(checkpoint.tensors.get("open/roles", ())) - len(old["open_uploads"])
    dropped = old["dropped"] + old["progress"]["dropped"]
    return int(old["history"]["counts"]["steps"] - old["progress"]["learned"] - dropped - held_back)
