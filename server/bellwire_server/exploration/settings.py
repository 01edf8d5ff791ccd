"""How a run explores."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ExplorationSettings:
    novelty: str = "none"
    novelty_learning_rate: float = 1e-3
    episodic_memory: int = 256
    episodic_constant: float = 0.1
    bandit_window: int = 90
    bandit_epsilon: float = 0.5
    bandit_bonus: float = 1.0

    @property
    def episodic(self) -> bool:
        return self.novelty in ("episodic", "both")

    @property
    def lifelong(self) -> bool:
        return self.novelty in ("lifelong", "both")
