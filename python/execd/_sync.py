"""The sync API. Each method is the coroutine of the same name, run on the blocking transport."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from ._daemon import AsyncDaemon
from ._files import AsyncFiles
from ._images import AsyncImages, AsyncSnapshots
from ._network import AsyncNetwork
from ._runs import AsyncRun
from ._session import AsyncForks, AsyncSession
from ._streams import AsyncStream, AsyncWatch
from ._transport import T, finish
from .models import Output, RunResult, WatchEvent

Inner = TypeVar("Inner")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


class Wrapper(Generic[Inner]):
    def __init__(self, inner: Inner) -> None:
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner)


def blocking_as(
    convert: Callable[[T], Result], method: Callable[Concatenate[Inner, Arguments], Coroutine[Any, Any, T]]
) -> Callable[Concatenate[Wrapper[Inner], Arguments], Result]:
    @functools.wraps(method)
    def call(self: Wrapper[Inner], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return convert(finish(method(self._inner, *args, **kwargs)))

    return call


def blocking(
    method: Callable[Concatenate[Inner, Arguments], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Wrapper[Inner], Arguments], T]:
    return blocking_as(lambda result: result, method)


class Stream(Generic[T]):
    """Iterate over it inside `with`, which hangs up however the block ends."""

    def __init__(self, stream: AsyncStream[T]) -> None:
        self._stream = stream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return finish(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        finish(self._stream.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Watch(Stream[WatchEvent]):
    def __init__(self, watch: AsyncWatch) -> None:
        super().__init__(watch)


class Run(Stream[Output]):
    __doc__ = AsyncRun.__doc__

    def __init__(self, run: AsyncRun) -> None:
        super().__init__(run)
        self._run = run
        self.id = run.id

    @property
    def result(self) -> RunResult:
        return self._run.result


class Files(Wrapper[AsyncFiles]):
    read_bytes = blocking(AsyncFiles.read_bytes)
    read_text = blocking(AsyncFiles.read_text)
    write = blocking(AsyncFiles.write)
    upload = blocking(AsyncFiles.upload)
    download = blocking(AsyncFiles.download)
    info = blocking(AsyncFiles.info)
    list = blocking(AsyncFiles.list)
    search = blocking(AsyncFiles.search)
    replace = blocking(AsyncFiles.replace)
    move = blocking(AsyncFiles.move)
    set_permissions = blocking(AsyncFiles.set_permissions)
    make_directory = blocking(AsyncFiles.make_directory)
    remove = blocking(AsyncFiles.remove)


class Network(Wrapper[AsyncNetwork]):
    __doc__ = AsyncNetwork.__doc__

    policy = blocking(AsyncNetwork.policy)
    replace = blocking(AsyncNetwork.replace)
    add_rules = blocking(AsyncNetwork.add_rules)
    remove_rules = blocking(AsyncNetwork.remove_rules)
    denied = blocking(AsyncNetwork.denied)


class Images(Wrapper[AsyncImages]):
    __doc__ = AsyncImages.__doc__

    list = blocking(AsyncImages.list)
    pull = blocking(AsyncImages.pull)
    push = blocking(AsyncImages.push)
    load = blocking(AsyncImages.load)
    save = blocking(AsyncImages.save)
    delete = blocking(AsyncImages.delete)


class Snapshots(Wrapper[AsyncSnapshots]):
    __doc__ = AsyncSnapshots.__doc__

    list = blocking(AsyncSnapshots.list)
    get = blocking(AsyncSnapshots.get)
    delete = blocking(AsyncSnapshots.delete)


class Forks(list["Session"]):
    __doc__ = AsyncForks.__doc__

    @classmethod
    def _of(cls, forks: AsyncForks) -> Self:
        return cls(map(Session, forks))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for fork in self:
            fork.__exit__()


class Session(Wrapper[AsyncSession]):
    __doc__ = AsyncSession.__doc__

    @property
    def id(self) -> str:
        return self._inner.id

    @property
    def url(self) -> str:
        return self._inner.url

    @property
    def files(self) -> Files:
        return Files(self._inner.files)

    @property
    def network(self) -> Network:
        return Network(self._inner.network)

    def proxy(self, port: int) -> tuple[str, dict[str, str]]:
        return self._inner.proxy(port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        finish(self._inner.__aexit__())

    info = blocking(AsyncSession.info)
    delete = blocking(AsyncSession.delete)
    run = blocking(AsyncSession.run)
    stream = blocking_as(Run, AsyncSession.stream)
    start = blocking(AsyncSession.start)
    status = blocking(AsyncSession.status)
    wait = blocking(AsyncSession.wait)
    logs = blocking(AsyncSession.logs)
    stop = blocking(AsyncSession.stop)
    changes = blocking(AsyncSession.changes)
    watch = blocking_as(Watch, AsyncSession.watch)
    patch = blocking(AsyncSession.patch)
    diff = blocking(AsyncSession.diff)
    commit = blocking(AsyncSession.commit)
    refresh = blocking(AsyncSession.refresh)
    checkpoint = blocking(AsyncSession.checkpoint)
    checkpoints = blocking(AsyncSession.checkpoints)
    delete_checkpoint = blocking(AsyncSession.delete_checkpoint)
    rollback = blocking(AsyncSession.rollback)
    reset = blocking(AsyncSession.reset)
    fork = blocking_as(Forks._of, AsyncSession.fork)
    snapshot = blocking(AsyncSession.snapshot)


class Daemon(Wrapper[AsyncDaemon]):
    __doc__ = AsyncDaemon.__doc__

    @property
    def url(self) -> str:
        return self._inner.url

    @property
    def token(self) -> str | None:
        return self._inner.token

    @property
    def images(self) -> Images:
        return Images(self._inner.images)

    @property
    def snapshots(self) -> Snapshots:
        return Snapshots(self._inner.snapshots)

    def session(self, session_id: str) -> Session:
        return Session(self._inner.session(session_id))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    capabilities = blocking(AsyncDaemon.capabilities)
    create = blocking_as(Session, AsyncDaemon.create)
    sessions = blocking(AsyncDaemon.sessions)
    run_once = blocking(AsyncDaemon.run_once)
    close = blocking(AsyncDaemon.close)
