"""ONNX Runtime's exceptions. Each is the nearest of strop's too."""

from typing import Self

from strop.errors import InputError, ModelError, StropError, UnsupportedError


class _Status(StropError):
    _code = "1 : FAIL"

    @classmethod
    def _of(cls, cause: object) -> Self:
        """With the start of ONNX Runtime's message, which programs look for."""
        return cls(f"[ONNXRuntimeError] : {cls._code} : {cause}")


class Fail(_Status):
    pass


class InvalidArgument(_Status, InputError):
    _code = "2 : INVALID_ARGUMENT"


class NoSuchFile(_Status, ModelError):
    _code = "3 : NO_SUCHFILE"


class RuntimeException(_Status):
    pass


class InvalidProtobuf(_Status, ModelError):
    _code = "7 : INVALID_PROTOBUF"


class NotImplemented(_Status, UnsupportedError):
    _code = "9 : NOT_IMPLEMENTED"


class InvalidGraph(_Status, ModelError):
    _code = "10 : INVALID_GRAPH"


# ONNX Runtime's choice among these bases depends on the operator or the file, so a handler for any of them must do.
class _NodeFailed(InvalidArgument, RuntimeException, Fail):
    pass


class _Unreadable(InvalidProtobuf, InvalidArgument):
    pass


class _GraphInvalid(InvalidGraph, InvalidArgument, Fail):
    pass


class _GraphUnsupported(NotImplemented, InvalidGraph, Fail):
    pass


# Programs name these in handlers. Nothing here raises them.
class NoModel(_Status): ...


class EngineError(_Status): ...


class ModelLoaded(_Status): ...


class EPFail(_Status): ...


class ModelLoadCanceled(_Status): ...


class ModelRequiresCompilation(_Status): ...


class NotFound(_Status): ...


class DeviceReset(_Status): ...
