"""A FUSE file system that accepts requests and answers none.

Once its request has been read, not even SIGKILL ends a process that waits for the answer.
"""

import contextlib
import ctypes
import os
import select
import struct
import threading

_libc = ctypes.CDLL(None, use_errno=True)
_MNT_DETACH = 2


@contextlib.contextmanager
def hung_mount(path, mounted_by=0):
    """Yield the list of the pids that have made requests. Leaving the block fails the requests."""
    path.mkdir()
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id={mounted_by},group_id=0,allow_other"
    assert _libc.mount(b"hung", bytes(path), b"fuse", 0, options.encode()) == 0
    # Answer FUSE_INIT with version 7.22, whose reply has six fields.
    (request_id,) = struct.unpack_from("Q", os.read(device, 1 << 20), 8)
    os.write(device, struct.pack("IiQIIIIII", 40, 0, request_id, 7, 22, 0, 0, 0, 4096))
    callers, is_over = [], threading.Event()

    def swallow_requests():
        while not is_over.is_set():
            if select.select([device], [], [], 0.05)[0]:
                callers.append(struct.unpack_from("I", os.read(device, 1 << 20), 32)[0])

    (reader := threading.Thread(target=swallow_requests)).start()
    try:
        yield callers
    finally:
        is_over.set()
        reader.join()
        _libc.umount2(bytes(path), _MNT_DETACH)
        os.close(device)
