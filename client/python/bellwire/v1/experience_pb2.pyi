from bellwire.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Experience(_message.Message):
    __slots__ = ("trajectories", "transitions")
    TRAJECTORIES_FIELD_NUMBER: _ClassVar[int]
    TRANSITIONS_FIELD_NUMBER: _ClassVar[int]
    trajectories: Trajectories
    transitions: Transitions
    def __init__(self, trajectories: _Optional[_Union[Trajectories, _Mapping]] = ..., transitions: _Optional[_Union[Transitions, _Mapping]] = ...) -> None: ...

class Trajectories(_message.Message):
    __slots__ = ("lengths", "endings", "observations", "actions", "rewards", "log_probs", "masks", "intrinsic_rewards", "episodes", "states")
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    ENDINGS_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    INTRINSIC_REWARDS_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    lengths: _tensor_pb2.Tensor
    endings: _tensor_pb2.Tensor
    observations: _tensor_pb2.Tensor
    actions: _tensor_pb2.Tensor
    rewards: _tensor_pb2.Tensor
    log_probs: _tensor_pb2.Tensor
    masks: _tensor_pb2.Tensor
    intrinsic_rewards: _tensor_pb2.Tensor
    episodes: _containers.RepeatedScalarFieldContainer[str]
    states: _tensor_pb2.Tensor
    def __init__(self, lengths: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., endings: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., observations: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., actions: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., rewards: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., log_probs: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., masks: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., intrinsic_rewards: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., episodes: _Optional[_Iterable[str]] = ..., states: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class Transitions(_message.Message):
    __slots__ = ("observations", "actions", "next_observations", "rewards", "terminated", "log_probs", "intrinsic_rewards", "masks", "next_masks")
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    NEXT_OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    TERMINATED_FIELD_NUMBER: _ClassVar[int]
    LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    INTRINSIC_REWARDS_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    NEXT_MASKS_FIELD_NUMBER: _ClassVar[int]
    observations: _tensor_pb2.Tensor
    actions: _tensor_pb2.Tensor
    next_observations: _tensor_pb2.Tensor
    rewards: _tensor_pb2.Tensor
    terminated: _tensor_pb2.Tensor
    log_probs: _tensor_pb2.Tensor
    intrinsic_rewards: _tensor_pb2.Tensor
    masks: _tensor_pb2.Tensor
    next_masks: _tensor_pb2.Tensor
    def __init__(self, observations: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., actions: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., next_observations: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., rewards: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., terminated: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., log_probs: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., intrinsic_rewards: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., masks: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., next_masks: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
