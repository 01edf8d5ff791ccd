from bellwire.v1 import experience_pb2 as _experience_pb2
from bellwire.v1 import settings_pb2 as _settings_pb2
from bellwire.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetValuesRequest(_message.Message):
    __slots__ = ("run", "observations", "masks", "actions", "states", "lengths", "arm", "checkpoint")
    RUN_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    ARM_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    run: str
    observations: _tensor_pb2.Tensor
    masks: _tensor_pb2.Tensor
    actions: _tensor_pb2.Tensor
    states: _tensor_pb2.Tensor
    lengths: _tensor_pb2.Tensor
    arm: int
    checkpoint: str
    def __init__(self, run: _Optional[str] = ..., observations: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., masks: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., actions: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., states: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., lengths: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., arm: _Optional[int] = ..., checkpoint: _Optional[str] = ...) -> None: ...

class GetValuesResponse(_message.Message):
    __slots__ = ("version", "v", "q", "advantages", "extrinsic_v", "intrinsic_v", "extrinsic_q", "intrinsic_q", "states")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    V_FIELD_NUMBER: _ClassVar[int]
    Q_FIELD_NUMBER: _ClassVar[int]
    ADVANTAGES_FIELD_NUMBER: _ClassVar[int]
    EXTRINSIC_V_FIELD_NUMBER: _ClassVar[int]
    INTRINSIC_V_FIELD_NUMBER: _ClassVar[int]
    EXTRINSIC_Q_FIELD_NUMBER: _ClassVar[int]
    INTRINSIC_Q_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    version: int
    v: _tensor_pb2.Tensor
    q: _tensor_pb2.Tensor
    advantages: _tensor_pb2.Tensor
    extrinsic_v: _tensor_pb2.Tensor
    intrinsic_v: _tensor_pb2.Tensor
    extrinsic_q: _tensor_pb2.Tensor
    intrinsic_q: _tensor_pb2.Tensor
    states: _tensor_pb2.Tensor
    def __init__(self, version: _Optional[int] = ..., v: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., q: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., advantages: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., extrinsic_v: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., intrinsic_v: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., extrinsic_q: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., intrinsic_q: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., states: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class GetPolicyRequest(_message.Message):
    __slots__ = ("run", "observations", "masks", "states", "lengths", "arm", "checkpoint")
    RUN_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    ARM_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    run: str
    observations: _tensor_pb2.Tensor
    masks: _tensor_pb2.Tensor
    states: _tensor_pb2.Tensor
    lengths: _tensor_pb2.Tensor
    arm: int
    checkpoint: str
    def __init__(self, run: _Optional[str] = ..., observations: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., masks: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., states: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., lengths: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., arm: _Optional[int] = ..., checkpoint: _Optional[str] = ...) -> None: ...

class GetPolicyResponse(_message.Message):
    __slots__ = ("version", "actions", "probs", "mean", "std", "states")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    PROBS_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    STD_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    version: int
    actions: _tensor_pb2.Tensor
    probs: _tensor_pb2.Tensor
    mean: _tensor_pb2.Tensor
    std: _tensor_pb2.Tensor
    states: _tensor_pb2.Tensor
    def __init__(self, version: _Optional[int] = ..., actions: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., probs: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., mean: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., std: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., states: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class ComputeTargetsRequest(_message.Message):
    __slots__ = ("run", "experience", "settings", "arm")
    RUN_FIELD_NUMBER: _ClassVar[int]
    EXPERIENCE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    ARM_FIELD_NUMBER: _ClassVar[int]
    run: str
    experience: _experience_pb2.Experience
    settings: _settings_pb2.Settings
    arm: int
    def __init__(self, run: _Optional[str] = ..., experience: _Optional[_Union[_experience_pb2.Experience, _Mapping]] = ..., settings: _Optional[_Union[_settings_pb2.Settings, _Mapping]] = ..., arm: _Optional[int] = ...) -> None: ...

class ComputeTargetsResponse(_message.Message):
    __slots__ = ("version", "values", "targets", "returns", "td_errors", "advantages", "traces", "extrinsic_targets", "intrinsic_targets")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    RETURNS_FIELD_NUMBER: _ClassVar[int]
    TD_ERRORS_FIELD_NUMBER: _ClassVar[int]
    ADVANTAGES_FIELD_NUMBER: _ClassVar[int]
    TRACES_FIELD_NUMBER: _ClassVar[int]
    EXTRINSIC_TARGETS_FIELD_NUMBER: _ClassVar[int]
    INTRINSIC_TARGETS_FIELD_NUMBER: _ClassVar[int]
    version: int
    values: _tensor_pb2.Tensor
    targets: _tensor_pb2.Tensor
    returns: _tensor_pb2.Tensor
    td_errors: _tensor_pb2.Tensor
    advantages: _tensor_pb2.Tensor
    traces: _tensor_pb2.Tensor
    extrinsic_targets: _tensor_pb2.Tensor
    intrinsic_targets: _tensor_pb2.Tensor
    def __init__(self, version: _Optional[int] = ..., values: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., targets: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., returns: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., td_errors: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., advantages: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., traces: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., extrinsic_targets: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., intrinsic_targets: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
