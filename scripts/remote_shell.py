"""Replaces ssh and sshd between the hosts of scripts/two-hosts, where sshd would need real root.

As over ssh, a command starts in the home folder with a fresh environment, and is no child of its caller.
"""

import os
import select
import socket
import sys

MAX_COMMAND = 1 << 17
OPTIONS_WITH_A_VALUE = ("-l", "-o", "-p")


def serve(path: str, owner: int) -> None:
    """Runs each client's command, until the process `owner` ends."""
    ended = os.pidfd_open(owner)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path + ".new")
    listener.listen(64)
    os.rename(path + ".new", path)
    while ended not in select.select([listener.fileno(), ended], [], [])[0]:
        client, _ = listener.accept()
        if os.fork() == 0:
            run(client)
        client.close()


def run(client: socket.socket) -> None:
    command, streams, _, _ = socket.recv_fds(client, MAX_COMMAND, 3)
    environment = {name: os.environ[name] for name in ("HOME", "PATH")} | {
        "SHELL": "/bin/bash"
    }
    actions = [
        (os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)
    ]
    for stream in streams:
        os.set_inheritable(stream, False)
    os.chdir(environment["HOME"])
    words = [b"bash", b"--norc", b"-c", command]
    # Python ignores SIGPIPE, which is signal 13.
    shell = os.posix_spawn(
        "/bin/bash",
        words,
        environment,
        file_actions=actions,
        setsid=True,
        setsigdef=[13],
    )
    for stream in streams:
        os.close(stream)
    status = os.waitstatus_to_exitcode(os.waitpid(shell, 0)[1])
    try:
        client.send(bytes([status if status >= 0 else 255]))
    finally:
        os._exit(0)


def ssh(folder: str, words: list[str]) -> int:
    while words[0].startswith("-"):
        del words[: 2 if words[0] in OPTIONS_WITH_A_VALUE else 1]
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        server.connect(f"{folder}/{words[0]}.socket")
    except OSError:
        print(f"ssh: there is no host {words[0]} to reach", file=sys.stderr)
        return 255
    socket.send_fds(server, [os.fsencode(" ".join(words[1:]))], [0, 1, 2])
    return (server.recv(1) or b"\xff")[0]


if sys.argv[1] == "serve":
    serve(sys.argv[2], int(sys.argv[3]))
else:
    sys.exit(ssh(sys.argv[2], sys.argv[3:]))
