from bellwire.v1 import experience_pb2 as _experience_pb2
from bellwire.v1 import settings_pb2 as _settings_pb2
from bellwire.v1 import space_pb2 as _space_pb2
from bellwire.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StepKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STEP_KIND_UNSPECIFIED: _ClassVar[StepKind]
    STEP_KIND_FIRST: _ClassVar[StepKind]
    STEP_KIND_MID: _ClassVar[StepKind]
    STEP_KIND_TERMINATED: _ClassVar[StepKind]
    STEP_KIND_TRUNCATED: _ClassVar[StepKind]
STEP_KIND_UNSPECIFIED: StepKind
STEP_KIND_FIRST: StepKind
STEP_KIND_MID: StepKind
STEP_KIND_TERMINATED: StepKind
STEP_KIND_TRUNCATED: StepKind

class StepRequest(_message.Message):
    __slots__ = ("run", "simulator_id", "sequence", "agent_ids", "kinds", "observations", "rewards", "masks", "realtime", "evaluate", "intrinsic_rewards", "leave", "taken_actions", "overridden", "taken_log_probs", "arm", "checkpoint", "run_id", "action_space")
    RUN_FIELD_NUMBER: _ClassVar[int]
    SIMULATOR_ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    AGENT_IDS_FIELD_NUMBER: _ClassVar[int]
    KINDS_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    REALTIME_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_FIELD_NUMBER: _ClassVar[int]
    INTRINSIC_REWARDS_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    TAKEN_ACTIONS_FIELD_NUMBER: _ClassVar[int]
    OVERRIDDEN_FIELD_NUMBER: _ClassVar[int]
    TAKEN_LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    ARM_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    ACTION_SPACE_FIELD_NUMBER: _ClassVar[int]
    run: str
    simulator_id: str
    sequence: int
    agent_ids: _tensor_pb2.Tensor
    kinds: _tensor_pb2.Tensor
    observations: _tensor_pb2.Tensor
    rewards: _tensor_pb2.Tensor
    masks: _tensor_pb2.Tensor
    realtime: bool
    evaluate: bool
    intrinsic_rewards: _tensor_pb2.Tensor
    leave: bool
    taken_actions: _tensor_pb2.Tensor
    overridden: _tensor_pb2.Tensor
    taken_log_probs: _tensor_pb2.Tensor
    arm: int
    checkpoint: str
    run_id: str
    action_space: _space_pb2.Space
    def __init__(self, run: _Optional[str] = ..., simulator_id: _Optional[str] = ..., sequence: _Optional[int] = ..., agent_ids: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., kinds: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., observations: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., rewards: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., masks: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., realtime: bool = ..., evaluate: bool = ..., intrinsic_rewards: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., leave: bool = ..., taken_actions: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., overridden: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., taken_log_probs: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., arm: _Optional[int] = ..., checkpoint: _Optional[str] = ..., run_id: _Optional[str] = ..., action_space: _Optional[_Union[_space_pb2.Space, _Mapping]] = ...) -> None: ...

class StepResponse(_message.Message):
    __slots__ = ("actions", "log_probs", "version", "run_id")
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    actions: _tensor_pb2.Tensor
    log_probs: _tensor_pb2.Tensor
    version: int
    run_id: str
    def __init__(self, actions: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., log_probs: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., version: _Optional[int] = ..., run_id: _Optional[str] = ...) -> None: ...

class SendTrajectoriesRequest(_message.Message):
    __slots__ = ("run", "request_id", "experience", "version")
    RUN_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    EXPERIENCE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    run: str
    request_id: str
    experience: _experience_pb2.Experience
    version: int
    def __init__(self, run: _Optional[str] = ..., request_id: _Optional[str] = ..., experience: _Optional[_Union[_experience_pb2.Experience, _Mapping]] = ..., version: _Optional[int] = ...) -> None: ...

class SendTrajectoriesResponse(_message.Message):
    __slots__ = ("request_id", "transitions")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TRANSITIONS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    transitions: int
    def __init__(self, request_id: _Optional[str] = ..., transitions: _Optional[int] = ...) -> None: ...

class UpdateRequest(_message.Message):
    __slots__ = ("run", "request_id", "experience", "steps", "settings")
    RUN_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    EXPERIENCE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    run: str
    request_id: str
    experience: _experience_pb2.Experience
    steps: int
    settings: _settings_pb2.Settings
    def __init__(self, run: _Optional[str] = ..., request_id: _Optional[str] = ..., experience: _Optional[_Union[_experience_pb2.Experience, _Mapping]] = ..., steps: _Optional[int] = ..., settings: _Optional[_Union[_settings_pb2.Settings, _Mapping]] = ...) -> None: ...

class UpdateResponse(_message.Message):
    __slots__ = ("version", "metrics", "td_errors")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    TD_ERRORS_FIELD_NUMBER: _ClassVar[int]
    version: int
    metrics: _containers.ScalarMap[str, float]
    td_errors: _tensor_pb2.Tensor
    def __init__(self, version: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ..., td_errors: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
