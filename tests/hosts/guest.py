"""A virtual machine under QEMU's software emulation, with pure cgroup v2 and no network device.

To run a script in one by hand: `python3 tests/hosts/guest.py 6.1 SCRIPT [FILE...]`.
The files appear in /payload.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parents[1]
TARGET = REPOSITORY / "target"
BUILT = TARGET / "test-hosts"
# Generous, because it bounds a hang and measures nothing.
TIMEOUT = 600
BOOT_TIMEOUTS = (90, 180, TIMEOUT)

SET_UP = """
ln -s /payload/execd /payload/execctl /usr/local/bin
ip link set lo up
"""


def make_payload(directory, files=()):
    """A disk with the agent, the binaries under test, the BusyBox image and `files`."""
    content = directory / "payload"
    content.mkdir()
    for name in ("execd", "execd-init", "execctl"):
        subprocess.run(["strip", "-o", content / name, TARGET / "debug" / name], check=True)
    usual = [HERE / "agent.py", TARGET / "test-images/busybox-docker.tar", REPOSITORY / "deploy"]
    subprocess.run(["cp", "-rH", *usual, *files, content], check=True)
    disk = directory / "payload.ext4"
    options = ["-q", "-t", "ext4", "-O", "^has_journal", "-d", content]
    subprocess.run(["mke2fs", *options, disk, "4G"], check=True, stdout=subprocess.DEVNULL)
    shutil.rmtree(content)
    return disk


class Guest:
    """Its root is discarded at each boot. The disks vdb, vdc and vdd start empty, and outlast a power cut."""

    def __init__(self, kernel, payload, directory):
        assert (BUILT / "built").exists(), f"THESE TESTS NEED {BUILT}: run them with `make test-hosts`"
        self.kernel, self.payload = kernel, payload
        self.console = directory / "console.log"
        self.disks = [directory / f"vd{letter}" for letter in "bcd"]
        for disk in self.disks:
            disk.touch()
            os.truncate(disk, 4 << 30)

    def boot(self):
        # Now and then the emulated root disk stalls early in the boot, before anything under test has run.
        for patience in BOOT_TIMEOUTS:
            try:
                self._start(patience)
                break
            except RuntimeError as error:
                self.cut_power()
                if patience == BOOT_TIMEOUTS[-1]:
                    raise
                warnings.warn(f"BOOTING AGAIN, since {error}", stacklevel=1)
        self.socket.settimeout(TIMEOUT)
        self.sh(SET_UP)

    def _start(self, patience):
        qemu = BUILT / "qemu"
        libraries = qemu / "usr/lib/x86_64-linux-gnu"
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(patience)
        self.replies = self.socket.makefile()
        # Checks that assume real speed would fail under emulation.
        arguments = (
            "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet panic=-1 mitigations=off no_timer_check"
            " nowatchdog cryptomgr.notests nvme_core.admin_timeout=600"
            " init=/lib/systemd/systemd systemd.unit=agent.service systemd.service_watchdogs=no"
            f" systemd.default_timeout_start_sec={TIMEOUT}"
        )
        # With these, the driver resets a disk that has stalled, and repeats its requests.
        arguments += " nvme_core.io_timeout=10 nvme_core.max_retries=255"
        # With two processors, one would spin for as long as a busy host keeps the other waiting.
        command = [
            *("setpriv", "--pdeathsig", "KILL", qemu / "usr/bin/qemu-system-x86_64"),
            *("-L", qemu / "usr/share/qemu", "-L", qemu / "usr/share/seabios"),
            *("-accel", "tcg", "-cpu", "Nehalem", "-smp", "1", "-m", "3G"),
            *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
            *("-kernel", BUILT / f"vmlinuz-{self.kernel}", "-append", arguments),
            *("-serial", f"file:{self.console}", "-device", "virtio-serial"),
            *("-chardev", f"socket,id=agent,fd={theirs.fileno()}", "-device", "virtserialport,chardev=agent"),
            *("-drive", f"file={BUILT}/root.ext4,format=raw,if=none,id=root,snapshot=on"),
            *("-device", "nvme,drive=root,serial=root"),
            *("-drive", f"file={self.payload},format=raw,if=virtio,readonly=on"),
        ]
        for disk in self.disks:
            # A power cut kills only QEMU, so the host need not flush what the guest has written.
            command += ["-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"]
        search = {"LD_LIBRARY_PATH": str(libraries), "QEMU_MODULE_DIR": str(libraries / "qemu")}
        with theirs:
            self.process = subprocess.Popen(command, env=os.environ | search, pass_fds=[theirs.fileno()])
        self._reply()

    def cut_power(self):
        """Whatever the guest's kernel has not written to its disks is lost."""
        self.process.kill()
        self.process.wait()
        self.replies.close()
        self.socket.close()

    def __enter__(self):
        self.boot()
        return self

    def __exit__(self, *_):
        self.cut_power()

    def _reply(self):
        try:
            line = self.replies.readline()
        except OSError:
            line = ""
        if not line:
            self.process.kill()
            raise RuntimeError(
                f"the guest does not answer:\n{self.console.read_text(errors='replace')[-4000:]}"
            )
        reply = json.loads(line)
        return reply["status"], reply["text"]

    def call(self, **arguments):
        """The status and the text of `shell` or `request` in agent.py."""
        self.socket.sendall(json.dumps(arguments).encode() + b"\n")
        return self._reply()

    def sh(self, script):
        """Runs `script` as root, and returns all that it printed. It must succeed."""
        status, text = self.call(script=script)
        assert status == 0, f"`{script}` gave {status}:\n{text}"
        return text


def eventually(what, holds):
    deadline = time.monotonic() + TIMEOUT
    while not holds():
        assert time.monotonic() < deadline, f"it never came true that {what}"
        time.sleep(1)


if __name__ == "__main__":
    kernel, script, *files = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        with Guest(kernel, make_payload(Path(scratch), files), Path(scratch)) as guest:
            status, text = guest.call(script=Path(script).read_text())
    print(text, end="")
    sys.exit(status)
