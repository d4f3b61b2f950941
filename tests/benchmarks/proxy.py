"""`python -m tests.benchmarks.proxy LISTEN:TARGET ...` adds a delay to each round trip."""

import contextlib
import queue
import socket
import sys
import threading
import time

DELAY = 0.0013
"""With the proxy's own work, this comes to about 1.5 ms."""


def spawn(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def pump(source, deliver):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            deliver(data)


def serve(client, target):
    with client, socket.create_connection(("127.0.0.1", target)) as server:
        for each in client, server:
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        held = queue.SimpleQueue()

        def release():
            with contextlib.suppress(OSError):
                for due, data in iter(held.get, None):
                    time.sleep(max(0, due - time.monotonic()))
                    server.sendall(data)

        spawn(release)
        spawn(pump, server, client.sendall)
        pump(client, lambda data: held.put((time.monotonic() + DELAY, data)))
        held.put(None)
        server.shutdown(socket.SHUT_RDWR)


def listen(listener, target):
    while True:
        spawn(serve, listener.accept()[0], target)


if __name__ == "__main__":
    for route in sys.argv[1:]:
        port, target = map(int, route.split(":"))
        spawn(listen, socket.create_server(("127.0.0.1", port)), target)
    print("ready", flush=True)
    sys.stdin.read()
