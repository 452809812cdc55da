"""Shows the directory `server` at `share` through FUSE, with the habits of NFSv4.

Every file has an access control list that cannot be removed, none has a btime, renames take no flags, and
inotify hears nothing of `server`. The clock is behind by the seconds in the file `lag`.
"""

import errno
import os
from pathlib import Path

from fusepy import FUSE, FuseOSError, Operations

SERVER, LAG = os.path.abspath("server"), Path("lag").absolute()


class Share(Operations):
    use_ns = True

    def __call__(self, operation, path, *arguments):
        return super().__call__(operation, SERVER + path, *arguments)

    chmod, mkdir, rmdir, unlink, readlink = os.chmod, os.mkdir, os.rmdir, os.unlink, os.readlink
    chown, open = os.lchown, os.open

    def getattr(self, path, fd=None):
        found = os.lstat(path)
        status = {f"st_{key}": getattr(found, f"st_{key}") for key in "mode ino nlink uid gid size".split()}
        ctime = found.st_ctime_ns - int(LAG.read_text()) * 10**9
        return {**status, "st_atime": found.st_atime_ns, "st_mtime": found.st_mtime_ns, "st_ctime": ctime}

    def statfs(self, path):
        return {"f_namemax": 255}

    def readdir(self, path, fd):
        entries = [(entry.name, {"st_ino": entry.inode()}, 0) for entry in os.scandir(path)]
        return [".", "..", *entries]

    def create(self, path, mode):
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)

    def read(self, path, size, offset, fd):
        return os.pread(fd, size, offset)

    def write(self, path, data, offset, fd):
        return os.pwrite(fd, data, offset)

    def release(self, path, fd):
        os.close(fd)

    def rename(self, old, new):
        os.rename(old, SERVER + new)

    def link(self, new, old):
        os.link(SERVER + old, new)

    def utimens(self, path, times):
        os.utime(path, ns=times)

    def listxattr(self, path):
        return ["system.nfs4_acl"]

    def getxattr(self, path, name, position=0):
        if name != "system.nfs4_acl":
            raise FuseOSError(errno.ENODATA)
        return bytes(4)

    def removexattr(self, path, name):
        raise FuseOSError(errno.EINVAL)


FUSE(Share(), "share", foreground=True, nothreads=True, use_ino=True, attr_timeout=0, entry_timeout=0)
