"""Stand-ins for dockerd and for systemd's bus, which misbehave as a switch says."""

import contextlib
import io
import itertools
import json
import select
import socket
import socketserver
import struct
import threading

from dbus_fast import Message, Variant
from dbus_fast._private.unmarshaller import Unmarshaller

from tests.workbench import files

from .switch import FAIL, GARBAGE, HANG, NOISE

# Garbage breaks the protocol. Nonsense keeps to it, with values of the wrong types.
NONSENSE = "nonsense"
TICK = 0.01


class _Peer(socketserver.ThreadingUnixStreamServer):
    def __init__(self, path, switch):
        path.parent.mkdir(parents=True, exist_ok=True)
        super().__init__(str(path), None)
        self.switch = switch
        self._clients = []
        self._closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(TICK,)).start()

    def finish_request(self, client, _):
        self._clients.append(client)
        with contextlib.suppress(OSError), client.makefile("rb") as reader:
            self.talk(client, reader)

    def meet_fault(self):
        """Sits out a hang, and returns any other fault."""
        if self.switch.fault:
            self.switch.reach()
        while (fault := self.switch.fault) == HANG:
            if self._closing.wait(TICK):
                raise ConnectionAbortedError
        return fault

    def hang_up(self):
        while self._clients:
            with contextlib.suppress(OSError):
                self._clients.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        self._closing.set()
        self.shutdown()
        self.hang_up()
        self.server_close()


class Dockerd(_Peer):
    """Only the route named by `faulty` follows the switch: "inspect" or "events"."""

    BUNDLE = "run/containerd/io.containerd.runtime.v2.task/moby/{id}"
    ODD_EVENTS = b'[1]\n"x"\n{"Actor": 5}\n{"Actor": {"ID": []}}\n{"time": "x"}\n'

    def __init__(self, root, switch, faulty):
        self.names = {}
        self._renamed = []
        self._faulty = faulty
        files.write(root / "run/docker.pid", "1")
        super().__init__(root / "run/docker.sock", switch)

    def rename(self, container_id, name):
        """The event waits for a sound stream."""
        self.names[container_id] = name
        self._renamed.append(container_id)

    def talk(self, client, reader):
        if not (request := reader.readline().split()):
            return
        while reader.readline().strip():
            pass
        *_, before, route = request[1].decode().partition("?")[0].split("/")
        route = "inspect" if route == "json" and before != "containers" else route
        fault = self.meet_fault() if route == self._faulty else None
        if fault == FAIL:
            self._answer(client, {"message": "out of order"}, 500)
        elif route == "events":
            self._stream(client, fault)
        elif fault == GARBAGE:
            client.sendall(NOISE)
        elif fault == NONSENSE:
            self._answer(client, {"Name": 7, "Config": [1], "HostConfig": {"DeviceRequests": "all"}})
        elif route == "inspect":
            self._answer(client, {"Id": before, "Name": f"/{self.names.get(before, 'unnamed')}"})
        elif route == "version":
            self._answer(client, {"ApiVersion": "1.41", "Components": [{"Name": "runc", "Version": "1.1.5"}]})
        else:
            self._answer(client, [])

    @staticmethod
    def _answer(client, value, status=200):
        body = json.dumps(value).encode()
        head = b"HTTP/1.1 %d -\r\nContent-Type: application/json\r\nConnection: close\r\n" % status
        client.sendall(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)

    def _stream(self, client, fault):
        def send(data):
            client.sendall(b"%x\r\n%s\r\n" % (len(data), data))

        client.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n")
        client.sendall(b"Transfer-Encoding: chunked\r\n\r\n")
        for line in {GARBAGE: [NOISE], NONSENSE: self.ODD_EVENTS.splitlines(True)}.get(fault, ()):
            send(line)
        # The socket becomes readable when either side hangs up.
        while not select.select([client], [], [], TICK)[0] and self.switch.fault in (fault, HANG):
            while self._renamed and not self.switch.fault:
                event = {"Type": "container", "Action": "rename", "Actor": {"ID": self._renamed.pop()}}
                send(json.dumps(event).encode() + b"\n")


class Bus(_Peer):
    """A bus whose systemd gives its version, and has no units."""

    def __init__(self, root, switch):
        super().__init__(root / "run/dbus/system_bus_socket", switch)

    def talk(self, client, reader):
        while (line := reader.readline()) and not line.startswith(b"BEGIN"):
            client.sendall(b"OK %s\r\n" % (b"0" * 32) if b"AUTH" in line else b"ERROR\r\n")
        for serial in itertools.count(1):
            if len(head := reader.read(16)) < 16:
                return
            body, _, fields = struct.unpack("<III", head[4:])
            call = Unmarshaller(io.BytesIO(head + reader.read((fields + 7) // 8 * 8 + body))).unmarshall()
            fault = None if call.member == "Hello" else self.meet_fault()
            if fault == FAIL:
                return
            reply = self._reply(call, fault)
            reply.serial = serial
            client.sendall(NOISE if fault == GARBAGE else reply._marshall(False))

    @staticmethod
    def _reply(call, fault):
        if call.member == "Hello":
            return Message.new_method_return(call, "s", [":1.1"])
        if fault == NONSENSE:
            return Message.new_method_return(call, "v", [Variant("u", 7)])
        if call.body[-1:] == ["Version"]:
            return Message.new_method_return(call, "v", [Variant("s", "252")])
        return Message.new_error(call, "org.freedesktop.DBus.Error.UnknownObject", "no such unit")
