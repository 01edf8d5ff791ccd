from google.protobuf import descriptor_pb2 as _descriptor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor
ALLOWED_FIELD_NUMBER: _ClassVar[int]
allowed: _descriptor.FieldDescriptor

class Allowed(_message.Message):
    __slots__ = ("min", "max", "names")
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    min: float
    max: float
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, min: _Optional[float] = ..., max: _Optional[float] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class Settings(_message.Message):
    __slots__ = ("rule", "critic", "model", "learning", "seed", "policy", "gamma", "learning_rate", "max_grad_norm", "critic_learning_rate", "step_size_power", "horizon", "batch_size", "epochs", "minibatch_size", "max_minibatches", "experience_bytes", "hidden_layers", "hidden_size", "normalize_observations", "normalize_returns", "value_transform", "intrinsic_weight", "target_period", "average_period", "normalize_advantages", "vtrace", "clip", "entropy_weight", "max_ratio", "discount_gradient", "epsilon", "epsilon_start", "epsilon_steps", "replay", "replay_size", "replay_sequences", "sequence_length", "samples_per_insert", "first_visit", "backup", "n_steps", "target_policy")
    RULE_FIELD_NUMBER: _ClassVar[int]
    CRITIC_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    LEARNING_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    LAMBDA_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    MAX_GRAD_NORM_FIELD_NUMBER: _ClassVar[int]
    CRITIC_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    STEP_SIZE_POWER_FIELD_NUMBER: _ClassVar[int]
    HORIZON_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    MINIBATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_MINIBATCHES_FIELD_NUMBER: _ClassVar[int]
    EXPERIENCE_BYTES_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_LAYERS_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    NORMALIZE_OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    NORMALIZE_RETURNS_FIELD_NUMBER: _ClassVar[int]
    VALUE_TRANSFORM_FIELD_NUMBER: _ClassVar[int]
    INTRINSIC_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    TARGET_PERIOD_FIELD_NUMBER: _ClassVar[int]
    AVERAGE_PERIOD_FIELD_NUMBER: _ClassVar[int]
    NORMALIZE_ADVANTAGES_FIELD_NUMBER: _ClassVar[int]
    VTRACE_FIELD_NUMBER: _ClassVar[int]
    CLIP_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    MAX_RATIO_FIELD_NUMBER: _ClassVar[int]
    DISCOUNT_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    EPSILON_START_FIELD_NUMBER: _ClassVar[int]
    EPSILON_STEPS_FIELD_NUMBER: _ClassVar[int]
    REPLAY_FIELD_NUMBER: _ClassVar[int]
    REPLAY_SIZE_FIELD_NUMBER: _ClassVar[int]
    REPLAY_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_PER_INSERT_FIELD_NUMBER: _ClassVar[int]
    FIRST_VISIT_FIELD_NUMBER: _ClassVar[int]
    BACKUP_FIELD_NUMBER: _ClassVar[int]
    N_STEPS_FIELD_NUMBER: _ClassVar[int]
    TARGET_POLICY_FIELD_NUMBER: _ClassVar[int]
    rule: str
    critic: str
    model: str
    learning: str
    seed: int
    policy: str
    gamma: float
    learning_rate: float
    max_grad_norm: float
    critic_learning_rate: float
    step_size_power: float
    horizon: int
    batch_size: int
    epochs: int
    minibatch_size: int
    max_minibatches: int
    experience_bytes: int
    hidden_layers: int
    hidden_size: int
    normalize_observations: bool
    normalize_returns: bool
    value_transform: bool
    intrinsic_weight: float
    target_period: int
    average_period: int
    normalize_advantages: bool
    vtrace: bool
    clip: float
    entropy_weight: float
    max_ratio: float
    discount_gradient: bool
    epsilon: float
    epsilon_start: float
    epsilon_steps: int
    replay: bool
    replay_size: int
    replay_sequences: int
    sequence_length: int
    samples_per_insert: float
    first_visit: bool
    backup: str
    n_steps: int
    target_policy: str
    def __init__(self, rule: _Optional[str] = ..., critic: _Optional[str] = ..., model: _Optional[str] = ..., learning: _Optional[str] = ..., seed: _Optional[int] = ..., policy: _Optional[str] = ..., gamma: _Optional[float] = ..., learning_rate: _Optional[float] = ..., max_grad_norm: _Optional[float] = ..., critic_learning_rate: _Optional[float] = ..., step_size_power: _Optional[float] = ..., horizon: _Optional[int] = ..., batch_size: _Optional[int] = ..., epochs: _Optional[int] = ..., minibatch_size: _Optional[int] = ..., max_minibatches: _Optional[int] = ..., experience_bytes: _Optional[int] = ..., hidden_layers: _Optional[int] = ..., hidden_size: _Optional[int] = ..., normalize_observations: bool = ..., normalize_returns: bool = ..., value_transform: bool = ..., intrinsic_weight: _Optional[float] = ..., target_period: _Optional[int] = ..., average_period: _Optional[int] = ..., normalize_advantages: bool = ..., vtrace: bool = ..., clip: _Optional[float] = ..., entropy_weight: _Optional[float] = ..., max_ratio: _Optional[float] = ..., discount_gradient: bool = ..., epsilon: _Optional[float] = ..., epsilon_start: _Optional[float] = ..., epsilon_steps: _Optional[int] = ..., replay: bool = ..., replay_size: _Optional[int] = ..., replay_sequences: _Optional[int] = ..., sequence_length: _Optional[int] = ..., samples_per_insert: _Optional[float] = ..., first_visit: bool = ..., backup: _Optional[str] = ..., n_steps: _Optional[int] = ..., target_policy: _Optional[str] = ..., **kwargs) -> None: ...
