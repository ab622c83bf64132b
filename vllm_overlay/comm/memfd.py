"""Gives the processes of a group one anonymous file. It needs no room in /dev/shm and dies with them."""

import hmac
import os
import secrets
import socket
import time
from contextlib import ExitStack, suppress

from vllm_overlay import anonymous_file
from vllm_overlay.comm.vote import SetUp

_PATIENCE = 5.0
_TOKEN_BYTES = 32


def share_file(set_up: SetUp, size: int) -> int:
    """Rank 0 makes the file and passes its descriptor over a socket. The file reads as zeros."""
    with ExitStack() as sockets:
        endpoint = sockets.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        endpoint.settimeout(_PATIENCE)
        with set_up.step("make a shared memory file"):
            if set_up.rank == 0:
                descriptor = anonymous_file.create("vllm-overlay")
                set_up.owned.callback(os.close, descriptor)
                os.ftruncate(descriptor, size)
                endpoint.bind(f"\0vllm-overlay-{secrets.token_hex(16)}")
                endpoint.listen()
        # Any local user can find an abstract socket, so the file goes only to those who show the token.
        address, token = set_up.gather((endpoint.getsockname(), secrets.token_bytes(_TOKEN_BYTES)))[0]
        with set_up.step("reach rank 0 over a local socket"):
            if set_up.rank != 0:
                endpoint.connect(address)
                endpoint.send(token)
        with set_up.step("hand out the shared memory file"):
            if set_up.rank == 0:
                _hand_out(endpoint, token, descriptor, set_up.size - 1)
        with set_up.step("receive the shared memory file"):
            if set_up.rank != 0:
                [descriptor] = socket.recv_fds(endpoint, 1, 1)[1]
                set_up.owned.callback(os.close, descriptor)
                os.set_inheritable(descriptor, False)
    return descriptor


def _hand_out(listener: socket.socket, token: bytes, descriptor: int, peers: int) -> None:
    """Every peer has already connected and sent the token, so a caller that keeps us waiting is none."""
    deadline = time.monotonic() + _PATIENCE
    while peers:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{peers} of the ranks did not ask for it")
        with listener.accept()[0] as connection, suppress(BlockingIOError, ConnectionError):
            connection.setblocking(False)
            if hmac.compare_digest(connection.recv(_TOKEN_BYTES), token):
                socket.send_fds(connection, [b"."], [descriptor])
                peers -= 1
