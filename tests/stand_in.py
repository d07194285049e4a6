"""A loopback stand-in for NDIF, for faults that the real server cannot be made to show."""

import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import zstandard


class StandIn(ThreadingHTTPServer):
    """``answers[path]`` is a list of (status, body), used in turn; the last one stays.

    The status "drop" closes the connection, and "freeze" never answers.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"http://127.0.0.1:{self.server_port}"
        self.seen, self.ended = [], threading.Event()
        self.answers = {
            "/status": [(200, {"deployments": {}})],
            "/env": [(200, {"python_version": "3.12.1", "packages": {"nnsight": "0.99.0"}})],
            "/request": [(200, {"id": "job1", "status": "RECEIVED"})],
            "/response/job1": [(200, {"status": "COMPLETED", "data": f"{self.host}/result"})],
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def serve_reply(self, reply):
        file = io.BytesIO()
        torch.save({"reply": reply}, file)
        self.answers["/result"] = [(200, zstandard.compress(file.getvalue()))]

    def posts(self):
        return [body for path, _, body in self.seen if path == "/request"]

    def close(self):
        self.ended.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append((self.path, self.headers.get("ndif-api-key"), sent))
        answers = self.server.answers.get(self.path, [(404, {})])
        status, body = answers.pop(0) if len(answers) > 1 else answers[0]
        if status == "freeze":
            self.server.ended.wait()
        elif status != "drop":
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass
