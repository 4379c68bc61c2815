"""Ports for the servers that tests start."""

import socket

_HELD = []


def reserved_port():
    """A port that nothing listens on, and that Linux hands to no one else while the tests run.

    A port that was merely free a moment ago may go to a connection of the tests running beside
    this one. So a socket stays bound to it. Its own server can still bind it, since both set
    SO_REUSEADDR and this one never listens.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _HELD.append(holder)
    return holder.getsockname()[1]
