"""The failures that the SDK raises, and that the server answers with."""

import grpc


class Error(Exception):
    """Any failure of the SDK or the server. `code` says which kind, and the text names the cause.

    `fields` names the parts of the request that are at fault, such as "settings.gamma", where they are known.
    """

    def __init__(self, code: grpc.StatusCode, message: str, fields: tuple[str, ...] = ()) -> None:
        super().__init__(code, message, fields)
        self.code = code
        self.message = message
        self.fields = fields

    def __str__(self) -> str:
        return self.message


def invalid(message: str, *fields: str) -> Error:
    """Returns the error for a request that is wrong whatever the server's state. `fields` are at fault."""
    return Error(grpc.StatusCode.INVALID_ARGUMENT, message, fields)


def not_now(message: str) -> Error:
    """Returns the error for a request that the current state of the run or the client does not allow."""
    return Error(grpc.StatusCode.FAILED_PRECONDITION, message)


def too_much(message: str) -> Error:
    """Returns the error for a request that exceeds a limit."""
    return Error(grpc.StatusCode.RESOURCE_EXHAUSTED, message)


def unavailable(message: str) -> Error:
    """Returns the error for a request that may succeed if it is sent again."""
    return Error(grpc.StatusCode.UNAVAILABLE, message)
