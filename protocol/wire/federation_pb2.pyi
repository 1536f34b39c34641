from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class NextRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Acknowledgement(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class MessageChunk(_message.Message):
    __slots__ = ("request_id", "data")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    request_id: bytes
    data: bytes
    def __init__(self, request_id: _Optional[bytes] = ..., data: _Optional[bytes] = ...) -> None: ...

class FederationMessage(_message.Message):
    __slots__ = ("kind", "config", "metrics", "arrays")
    KIND_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    config: str
    metrics: str
    arrays: bytes
    def __init__(self, kind: _Optional[str] = ..., config: _Optional[str] = ..., metrics: _Optional[str] = ..., arrays: _Optional[bytes] = ...) -> None: ...
