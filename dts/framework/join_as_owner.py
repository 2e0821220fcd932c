"""join_as_owner.py PID COMMAND...: runs COMMAND in PID's user namespace, with every capability.

This is `nsenter --user --keep-caps`, an option that util-linux has only since 2.39.
"""

import ctypes
import os
import sys

_CAPABILITY_VERSION_3 = 0x20080522
_PR_CAP_AMBIENT = 47
_PR_CAP_AMBIENT_RAISE = 2


def main(pid: str, *command: str) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.setns(os.open(f"/proc/{pid}/ns/user", os.O_RDONLY), 0) != 0:
        sys.exit(f"join the user namespace of {pid}: {os.strerror(ctypes.get_errno())}")

    # Only ambient capabilities outlast an exec, and those must be inheritable first.
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    halves = (ctypes.c_uint32 * 3 * 2)()  # each holds effective, permitted and inheritable
    libc.capget(header, halves)
    for half in halves:
        half[2] = half[1]
    libc.capset(header, halves)
    capability = 0
    while libc.prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, capability, 0, 0) == 0:
        capability += 1
    # Python ignores SIGPIPE, and the command would inherit that.
    os.execvp("env", ["env", "--default-signal=PIPE,XFSZ", *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
