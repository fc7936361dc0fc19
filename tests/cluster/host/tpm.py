"""Serves a software TPM on a pseudo-terminal, which libtss2 opens as it would /dev/tpmrm0.

    tpm.py STATE serve                                   links STATE/device to the terminal
    tpm.py STATE extend PCR | reset | delay MILLISECONDS  asks that server

Like the kernel's resource manager, it flushes the objects and sessions of a client that has gone.
Unlike it, it can't keep apart two clients that are there at once.
"""

import contextlib
import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import termios
import tty

HEADER = struct.Struct(">HII")
MAX_MESSAGE = 4096
NO_SESSIONS, SESSIONS = 0x8001, 0x8002
SHUTDOWN, FLUSH_CONTEXT, GET_CAPABILITY, PCR_EXTEND = 0x145, 0x165, 0x17A, 0x182
CAP_HANDLES = 1
TRANSIENT_OBJECTS, LOADED_SESSIONS, SAVED_SESSIONS = 0x80000000, 0x02000000, 0x03000000
EMPTY_PASSWORD = struct.pack(">IIHBH", 9, 0x40000009, 0, 0, 0)
SHA256 = 0x0B


class Swtpm:
    """A running swtpm, with its state in the current folder."""

    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            options = "--tpm2 --tpmstate dir=. --flags not-need-init,startup-clear"
            self.process = subprocess.Popen(
                ["swtpm", "chardev", "--fd", str(theirs.fileno()), *options.split()],
                pass_fds=[theirs.fileno()],
            )

    def exchange(self, command: bytes) -> bytes:
        self.socket.send(command)
        return self.socket.recv(MAX_MESSAGE)

    def call(self, code: int, body: bytes, tag: int = NO_SESSIONS) -> bytes:
        response = self.exchange(HEADER.pack(tag, HEADER.size + len(body), code) + body)
        if status := HEADER.unpack_from(response)[2]:
            raise ValueError(f"the TPM answered {status:#x} to the command {code:#x}")
        return response[HEADER.size :]

    def flush(self) -> None:
        for kind in TRANSIENT_OBJECTS, LOADED_SESSIONS, SAVED_SESSIONS:
            listed = self.call(
                GET_CAPABILITY, struct.pack(">III", CAP_HANDLES, kind, 64)
            )
            # The handles follow a flag, the capability and their count.
            for (handle,) in struct.iter_unpack("4s", listed[9:]):
                self.call(FLUSH_CONTEXT, handle)

    def extend(self, pcr: int) -> None:
        digests = struct.pack(">IH", 1, SHA256) + b"\x01" * 32
        body = struct.pack(">I", pcr) + EMPTY_PASSWORD + digests
        self.call(PCR_EXTEND, body, SESSIONS)

    def stop(self) -> None:
        self.call(SHUTDOWN, bytes(2))
        self.process.kill()
        self.process.wait()
        self.socket.close()


class Server:
    def __init__(self) -> None:
        self.tpm = Swtpm()
        self.delay_ms = 0
        self.received = b""
        self.control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.control.bind("control")
        self.control.listen()

        self.terminal, device = os.openpty()
        os.set_blocking(self.terminal, False)
        tty.setraw(device)
        # Otherwise a service would adopt the terminal, since libtss2 omits O_NOCTTY.
        fcntl.ioctl(device, termios.TIOCSCTTY, 0)
        os.symlink(os.ttyname(device), "device")
        os.close(device)
        self.hangup = select.poll()
        self.hangup.register(self.terminal, select.POLLHUP)

    def serve(self) -> None:
        events = select.epoll()
        events.register(self.control, select.EPOLLIN)
        # It is edge-triggered, because the terminal stays hung up for as long as it has no client.
        events.register(self.terminal, select.EPOLLIN | select.EPOLLET)
        while True:
            for descriptor, mask in events.poll():
                if descriptor != self.terminal:
                    self.handle_request()
                elif mask & select.EPOLLHUP:
                    self.drop_client()
                else:
                    self.relay()

    def relay(self) -> None:
        with contextlib.suppress(OSError):
            self.received += os.read(self.terminal, MAX_MESSAGE)
        if len(self.received) < HEADER.size:
            return
        if len(self.received) < min(HEADER.unpack_from(self.received)[1], MAX_MESSAGE):
            return
        response = self.tpm.exchange(self.received)
        self.received = b""
        if self.hangup.poll(self.delay_ms):
            self.drop_client()
        else:
            os.write(self.terminal, response)

    def drop_client(self) -> None:
        self.received = b""
        if self.hangup.poll(0):
            termios.tcflush(self.terminal, termios.TCIFLUSH)
        # This drops a response that was never read.
        settings = termios.tcgetattr(self.terminal)
        termios.tcsetattr(self.terminal, termios.TCSAFLUSH, settings)
        self.tpm.flush()

    def handle_request(self) -> None:
        with self.control.accept()[0] as caller, contextlib.suppress(BrokenPipeError):
            try:
                self.perform(caller.recv(MAX_MESSAGE).decode().split())
                caller.send(b"done")
            except (ValueError, struct.error) as error:
                caller.send(str(error).encode())

    def perform(self, request: list[str]) -> None:
        match request:
            case ["extend", pcr]:
                self.tpm.extend(int(pcr))
            case ["reset"]:
                self.tpm.stop()
                self.tpm = Swtpm()
            case ["delay", milliseconds] if milliseconds.isdigit():
                self.delay_ms = int(milliseconds)
            case _:
                raise ValueError(f"no such request: {request}")


def ask(request: list[str]) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect("control")
        server.send(" ".join(request).encode())
        if (answer := server.recv(MAX_MESSAGE).decode()) != "done":
            sys.exit(answer or "the TPM's server has ended")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    os.chdir(sys.argv[1])
    if sys.argv[2:] == ["serve"]:
        Server().serve()
    else:
        ask(sys.argv[2:])
