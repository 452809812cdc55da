"""Every route that the package calls, with the query parameters that it can send."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    """Each `{}` stands for one segment."""
    parameters: tuple[str, ...] = ()
    is_keyed_by_path: bool = False
    """Whether the keys of its body are the user's paths."""


_SESSION = "/v1/isolated/session/{}"
_PATH_FILTERS = ("path", "exclude", "git")

OPENAPI = Route("GET", "/openapi.json")
CAPABILITIES = Route("GET", "/v1/isolated/capabilities")

CREATE_SESSION = Route("POST", "/v1/isolated/session")
LIST_SESSIONS = Route("GET", "/v1/isolated/sessions", ("all", "label"))
GET_SESSION = Route("GET", _SESSION)
DELETE_SESSION = Route("DELETE", _SESSION, ("purge",))

RUN = Route("POST", f"{_SESSION}/run")
RUN_ONCE = Route("POST", "/v1/isolated/run")
GET_RUN = Route("GET", f"{_SESSION}/runs/{{}}")
STOP_RUN = Route("DELETE", f"{_SESSION}/runs/{{}}")
RUN_LOGS = Route("GET", f"{_SESSION}/runs/{{}}/logs", ("cursor",))

CHANGES = Route("GET", f"{_SESSION}/changes", ("since", *_PATH_FILTERS))
WATCH = Route("GET", f"{_SESSION}/watch", ("path",))
DIFF = Route("GET", f"{_SESSION}/diff", ("format", "since", *_PATH_FILTERS))
COMMIT = Route("POST", f"{_SESSION}/commit", _PATH_FILTERS)
RESET = Route("POST", f"{_SESSION}/reset")
REFRESH = Route("POST", f"{_SESSION}/refresh")
CREATE_CHECKPOINT = Route("POST", f"{_SESSION}/checkpoints")
LIST_CHECKPOINTS = Route("GET", f"{_SESSION}/checkpoints")
DELETE_CHECKPOINT = Route("DELETE", f"{_SESSION}/checkpoints/{{}}")
ROLLBACK = Route("POST", f"{_SESSION}/rollback")
FORK = Route("POST", f"{_SESSION}/fork")

FILE_INFO = Route("GET", f"{_SESSION}/files/info", ("path",))
SEARCH = Route("GET", f"{_SESSION}/files/search", ("path", "pattern"))
DOWNLOAD = Route("GET", f"{_SESSION}/files/download", ("path", "offset", "limit"))
UPLOAD = Route("POST", f"{_SESSION}/files/upload")
MOVE = Route("POST", f"{_SESSION}/files/mv")
PERMISSIONS = Route("POST", f"{_SESSION}/files/permissions", is_keyed_by_path=True)
REPLACE = Route("POST", f"{_SESSION}/files/replace", ("verbose",), is_keyed_by_path=True)
DELETE_FILES = Route("DELETE", f"{_SESSION}/files", ("path",))
LIST_DIRECTORY = Route("GET", f"{_SESSION}/directories/list", ("path", "depth"))
MAKE_DIRECTORIES = Route("POST", f"{_SESSION}/directories", is_keyed_by_path=True)
DELETE_DIRECTORIES = Route("DELETE", f"{_SESSION}/directories", ("path",))

GET_NETWORK = Route("GET", f"{_SESSION}/network")
REPLACE_NETWORK = Route("PUT", f"{_SESSION}/network", ("dropEstablished",))
AMEND_NETWORK = Route("PATCH", f"{_SESSION}/network", ("dropEstablished",))
REMOVE_NETWORK_RULES = Route("DELETE", f"{_SESSION}/network", ("dropEstablished",))
LIST_DENIALS = Route("GET", f"{_SESSION}/network/denied")

LIST_IMAGES = Route("GET", "/v1/images")
DELETE_IMAGE = Route("DELETE", "/v1/images", ("uri",))
PULL_IMAGE = Route("POST", "/v1/images/pull")
PUSH_IMAGE = Route("POST", "/v1/images/push")
LOAD_IMAGE = Route("POST", "/v1/images/load", ("uri",))
SAVE_IMAGE = Route("GET", "/v1/images/save", ("source", "uri"))

CREATE_SNAPSHOT = Route("POST", f"{_SESSION}/snapshots")
LIST_SNAPSHOTS = Route("GET", "/v1/snapshots", ("sandboxId", "name", "page", "pageSize"))
GET_SNAPSHOT = Route("GET", "/v1/snapshots/{}")
DELETE_SNAPSHOT = Route("DELETE", "/v1/snapshots/{}")
