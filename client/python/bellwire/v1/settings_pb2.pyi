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
    __slots__ = ("rule", "critic", "model", "learning", "seed", "gamma", "learning_rate", "max_grad_norm", "critic_learning_rate", "horizon", "batch_size", "epochs", "minibatch_size", "max_minibatches", "experience_bytes", "hidden_layers", "hidden_size", "normalize_observations", "normalize_returns", "normalize_advantages", "vtrace", "clip", "entropy_weight", "max_ratio")
    RULE_FIELD_NUMBER: _ClassVar[int]
    CRITIC_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    LEARNING_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    LAMBDA_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    MAX_GRAD_NORM_FIELD_NUMBER: _ClassVar[int]
    CRITIC_LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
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
    NORMALIZE_ADVANTAGES_FIELD_NUMBER: _ClassVar[int]
    VTRACE_FIELD_NUMBER: _ClassVar[int]
    CLIP_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    MAX_RATIO_FIELD_NUMBER: _ClassVar[int]
    rule: str
    critic: str
    model: str
    learning: str
    seed: int
    gamma: float
    learning_rate: float
    max_grad_norm: float
    critic_learning_rate: float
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
    normalize_advantages: bool
    vtrace: bool
    clip: float
    entropy_weight: float
    max_ratio: float
    def __init__(self, rule: _Optional[str] = ..., critic: _Optional[str] = ..., model: _Optional[str] = ..., learning: _Optional[str] = ..., seed: _Optional[int] = ..., gamma: _Optional[float] = ..., learning_rate: _Optional[float] = ..., max_grad_norm: _Optional[float] = ..., critic_learning_rate: _Optional[float] = ..., horizon: _Optional[int] = ..., batch_size: _Optional[int] = ..., epochs: _Optional[int] = ..., minibatch_size: _Optional[int] = ..., max_minibatches: _Optional[int] = ..., experience_bytes: _Optional[int] = ..., hidden_layers: _Optional[int] = ..., hidden_size: _Optional[int] = ..., normalize_observations: bool = ..., normalize_returns: bool = ..., normalize_advantages: bool = ..., vtrace: bool = ..., clip: _Optional[float] = ..., entropy_weight: _Optional[float] = ..., max_ratio: _Optional[float] = ..., **kwargs) -> None: ...
