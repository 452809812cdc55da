"""Everything that the package raises, apart from `TypeError` and `ValueError` for a bad argument."""

from collections.abc import Sequence
from typing import ClassVar


class ExecdError(Exception):
    """The base of every error here."""


class DaemonStartError(ExecdError):
    """A local daemon, or one of a fleet, did not start."""


class UnreachableError(ExecdError, ConnectionError):
    """No connection could be made, or it was lost. In the second case the request may have taken effect."""


class FleetFullError(ExecdError, TimeoutError):
    """No node of a fleet had room within the time allowed."""


class UnsupportedError(ExecdError):
    """The daemon is too old for the request, which was therefore not sent."""


class ProtocolError(ExecdError):
    """The reply is not one that execd sends."""


class RunFailedError(ExecdError):
    """A run with `check=True` did not exit with 0."""

    def __init__(self, message: str, exit_code: int = -1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class IgnoredFieldsWarning(UserWarning):
    """The daemon says that it ignored part of a request."""


class ApiError(ExecdError):
    """The daemon refused a request. A code that this package does not know raises this class itself."""

    by_code: ClassVar[dict[str, type["ApiError"]]] = {}
    code = ""

    def __init_subclass__(cls, code: str = "") -> None:
        if code:
            cls.code = code
            ApiError.by_code[code] = cls

    def __init__(self, message: str, status: int | None = None, conflicts: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        """The HTTP status, unless the error ended a stream."""
        self.conflicts = list(conflicts)
        """The paths, for `CommitConflictError`."""

    @staticmethod
    def of(code: str, message: str, status: int | None = None, conflicts: Sequence[str] = ()) -> "ApiError":
        error = ApiError.by_code.get(code, ApiError)(message, status, conflicts)
        error.code = code
        return error


class UnauthorizedError(ApiError):
    """The token is missing or wrong."""


class InvalidRequestBodyError(ApiError, code="INVALID_REQUEST_BODY"):
    """A field or parameter is malformed."""


class MissingQueryError(ApiError, code="MISSING_QUERY"):
    """A required parameter is missing."""


class InvalidFileError(ApiError, code="INVALID_FILE"):
    """An upload is malformed or ends early."""


class InvalidFileMetadataError(ApiError, code="INVALID_FILE_METADATA"):
    """An upload's path or mode is malformed."""


class InvalidFileContentError(ApiError, code="INVALID_FILE_CONTENT"):
    """An upload has no content."""


class ForbiddenError(ApiError, code="FORBIDDEN"):
    """A setting or a read-only mount forbids it."""


class NotFoundError(ApiError, code="NOT_FOUND"):
    """The daemon has no such route."""


class SandboxNotFoundError(ApiError, code="SANDBOX_NOT_FOUND"):
    """There is no such sandbox."""


class SessionNotFoundError(ApiError, code="SESSION_NOT_FOUND"):
    """There is no such session or run, or the session has no stored layer."""


class CheckpointNotFoundError(ApiError, code="CHECKPOINT_NOT_FOUND"):
    """There is no such checkpoint."""


class ContextNotFoundError(ApiError, code="CONTEXT_NOT_FOUND"):
    """There is no such code context."""


class NoSuchFileError(ApiError, FileNotFoundError, code="FILE_NOT_FOUND"):
    """There is no such file in the session."""


class ImageNotFoundError(ApiError, code="IMAGE_NOT_FOUND"):
    """Neither the daemon nor the registry has the image."""


class SnapshotNotFoundError(ApiError, code="SNAPSHOT_NOT_FOUND"):
    """There is no such snapshot."""


class InvalidImageError(ApiError, code="INVALID_IMAGE"):
    """The image is damaged, or cannot run on this host."""


class RegistryDeniedError(ApiError, code="REGISTRY_DENIED"):
    """The registry refused the credentials."""


class RegistryError(ApiError, code="REGISTRY_ERROR"):
    """The registry could not be reached, or failed."""


class MethodNotAllowedError(ApiError, code="METHOD_NOT_ALLOWED"):
    """The route does not take that method."""


class SessionEndedError(ApiError, code="SESSION_ENDED"):
    """The session's sandbox is gone."""


class SessionBusyError(ApiError, code="SESSION_BUSY"):
    """A commit or checkpoint could not get the session to itself."""


class LayerRefusedError(ApiError, code="LAYER_REFUSED"):
    """The diff or commit would be wrong or unsafe. Nothing was changed."""


class CommitConflictError(ApiError, code="COMMIT_CONFLICT"):
    """Someone else has changed the paths in `conflicts`. Nothing was written."""


class AlreadyConnectedError(ApiError, code="ALREADY_CONNECTED"):
    """A terminal has a client already."""


class ViewerRequiresRunningSessionError(ApiError, code="VIEWER_REQUIRES_RUNNING_SESSION"):
    """A terminal that has not started cannot be viewed."""


class OutputExpiredError(ApiError, code="OUTPUT_EXPIRED"):
    """That output is no longer kept."""


class InvalidRangeError(ApiError, code="INVALID_RANGE"):
    """The range lies outside the file."""


class LimitExceededError(ApiError, code="LIMIT_EXCEEDED"):
    """A size, count or total is past its limit, whose setting the message names."""


class DaemonRuntimeError(ApiError, code="RUNTIME_ERROR"):
    """A path is missing or not allowed, a sandbox did not start, or I/O failed."""


class StartFailedError(ApiError, code="START_FAILED"):
    """A process did not start."""


class ServiceUnavailableError(ApiError, code="SERVICE_UNAVAILABLE"):
    """The host has no isolation."""


class NotSupportedError(ApiError, code="NOT_SUPPORTED"):
    """The host lacks what the request needs."""


class FilesystemIdentityUnavailableError(ApiError, code="FILESYSTEM_IDENTITY_UNAVAILABLE"):
    """The daemon cannot take that identity."""


class InvalidFrameError(ApiError, code="INVALID_FRAME"):
    """A terminal's frame is malformed."""


class ReadOnlyError(ApiError, code="READ_ONLY"):
    """A viewer wrote to a terminal."""


class StdinWriteFailedError(ApiError, code="STDIN_WRITE_FAILED"):
    """A terminal's input could not be written."""


class NodeLostError(UnreachableError, SessionEndedError):
    """The node of a fleet that held this session is gone, or its daemon was restarted."""
