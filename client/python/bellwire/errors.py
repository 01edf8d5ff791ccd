"""The failures that the SDK raises, and that the server answers with."""

import grpc


class Error(Exception):
    """Any failure. `code` says which kind, and the text names the cause.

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
    """The request is wrong in itself, in these fields."""
    return Error(grpc.StatusCode.INVALID_ARGUMENT, message, fields)


def not_now(message: str) -> Error:
    """The request does not fit the state that things are in."""
    return Error(grpc.StatusCode.FAILED_PRECONDITION, message)


def too_much(message: str) -> Error:
    """The request is past a limit."""
    return Error(grpc.StatusCode.RESOURCE_EXHAUSTED, message)


def unavailable(message: str) -> Error:
    """The request may succeed if it is sent again."""
    return Error(grpc.StatusCode.UNAVAILABLE, message)
