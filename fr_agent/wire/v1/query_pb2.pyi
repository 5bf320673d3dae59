from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class GetJobsRequest(_message.Message):
    __slots__ = ("stack_ranks", "all_stacks", "history", "reports")
    STACK_RANKS_FIELD_NUMBER: _ClassVar[int]
    ALL_STACKS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    stack_ranks: _containers.RepeatedScalarFieldContainer[int]
    all_stacks: bool
    history: int
    reports: bool
    def __init__(self, stack_ranks: _Optional[_Iterable[int]] = ..., all_stacks: bool = ..., history: _Optional[int] = ..., reports: bool = ...) -> None: ...

class GetJobsResponse(_message.Message):
    __slots__ = ("host", "unix_ns", "snapshots", "reports", "gpu_status")
    HOST_FIELD_NUMBER: _ClassVar[int]
    UNIX_NS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    GPU_STATUS_FIELD_NUMBER: _ClassVar[int]
    host: str
    unix_ns: int
    snapshots: bytes
    reports: bytes
    gpu_status: str
    def __init__(self, host: _Optional[str] = ..., unix_ns: _Optional[int] = ..., snapshots: _Optional[bytes] = ..., reports: _Optional[bytes] = ..., gpu_status: _Optional[str] = ...) -> None: ...

class GetRecordsRequest(_message.Message):
    __slots__ = ("job", "all_epochs")
    JOB_FIELD_NUMBER: _ClassVar[int]
    ALL_EPOCHS_FIELD_NUMBER: _ClassVar[int]
    job: str
    all_epochs: bool
    def __init__(self, job: _Optional[str] = ..., all_epochs: bool = ...) -> None: ...

class GetRecordsResponse(_message.Message):
    __slots__ = ("rank", "records", "groups")
    RANK_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    records: bytes
    groups: bytes
    def __init__(self, rank: _Optional[int] = ..., records: _Optional[bytes] = ..., groups: _Optional[bytes] = ...) -> None: ...
