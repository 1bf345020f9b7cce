"""Stand between two real processes, and spoil what passes."""

import json
import threading

import httpx

from support.sites import Site

_EXPIRED = {"kind": "Status", "status": "Failure", "reason": "Expired", "code": 410}


def _passed_on(request):
    return {name: value for name, value in request.headers.items() if name.lower() != "host"}


def _chunked(lines):
    for line in lines:
        data = f"{line}\n".encode()
        yield b"%x\r\n%b\r\n" % (len(data), data)
    yield b"0\r\n\r\n"


class Garbler(Site):
    """Leads to a server, and changes the last byte of each reply while `garbles` is set."""

    def __init__(self, server):
        super().__init__()
        self._server, self.garbles = server, True

    def serve(self, request):
        reply = httpx.get(self._server.url + request.path, headers=_passed_on(request), timeout=60)
        data = reply.content
        return reply.status_code, {}, data[:-1] + bytes([data[-1] ^ self.garbles])


class ApiFront(Site):
    """Leads to the real API server. While it is `deaf`, watches tell nothing.

    `expire` then ends them with the 410 of an API server whose history no longer reaches that far.
    """

    def __init__(self, kubectl):
        super().__init__()
        self._real = kubectl.http
        self.deaf, self._expired = False, threading.Event()
        self.withheld = []  # the path of each watch that has lost an event

    def config_for(self, login):
        config = json.loads(login.config.read_text())
        config["clusters"][0]["cluster"] = {"server": self.url}
        path = login.config.with_suffix(".fronted")
        path.write_text(json.dumps(config))
        return str(path)

    def expire(self):
        self.deaf = False
        self._expired.set()

    def serve(self, request):
        options = {"params": request.query, "headers": _passed_on(request), "content": request.body}
        sent = self._real.build_request(request.method, request.path, timeout=120, **options)
        reply = self._real.send(sent, stream=True)
        headers = {"Content-Type": "application/json"}
        if request.query.get("watch", "").lower() != "true" or not reply.is_success:
            return reply.status_code, headers, reply.read()
        chunks = _chunked(self._events(request.path, reply))
        return 200, headers | {"Transfer-Encoding": "chunked"}, chunks

    def _events(self, path, reply):
        try:
            for line in reply.iter_lines():
                if self.deaf and json.loads(line)["type"] != "BOOKMARK":
                    self.withheld.append(path)
                    self._expired.wait(120)
                    yield json.dumps({"type": "ERROR", "object": _EXPIRED})
                    return
                yield line
        finally:
            reply.close()
