"""As much of the Hugging Face Hub as huggingface_hub needs to list and download a repository."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name: {revision: (commit, {path: bytes})}
        self.faults = {}  # name: (status, error code), or an event to hang on
        self.downloads = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def publish(self, repo, folder, branch="main"):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys([branch, commit], (commit, files)))
        return commit

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        info = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?()", path)
        match = info or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        repo, revision, name = match.groups() if match else (None, None, None)
        fault = hub.faults.get(repo)
        if isinstance(fault, threading.Event):
            fault.wait(120)
        elif fault:
            return self._send(fault[0], {"X-Error-Code": fault[1]})
        if repo not in hub.repos:
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        if (revision or "main") not in hub.repos[repo]:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.repos[repo][revision or "main"]
        if info:
            siblings = [{"rfilename": path, "size": len(data)} for path, data in files.items()]
            body = json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode()
            return self._send(200, {}, body)
        if self.command == "GET":
            hub.downloads.append((repo, revision, name))
        tag = hashlib.sha1(files[name]).hexdigest()
        return self._send(200, {"X-Repo-Commit": commit, "ETag": f'"{tag}"'}, files[name])

    do_HEAD = do_GET

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
