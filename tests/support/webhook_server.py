"""An HTTP server on the loopback interface that records the bodies of POST requests."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "s3cret-token"


class WebhookServer:
    """Sends `responses` in order and repeats the last. Each is `(status, body)`, or None to never respond."""

    def __init__(self, *responses, port=0):
        self.responses = list(responses or [(200, b"{}")])
        self.bodies = []
        self._closing = threading.Event()
        handler = type("Handler", (_Handler,), {"owner": self})
        self._server = ThreadingHTTPServer(("127.0.0.1", port), handler)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}/hook?access_token={SECRET}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.owner.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.do_GET()

    def do_GET(self):
        responses = self.owner.responses
        response = responses.pop(0) if len(responses) > 1 else responses[0]
        if response is None:
            self.owner._closing.wait()
            return
        status, body = response
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def configure_channel(project, kind="webhook", **keys):
    """Configure a single channel that reads its URL from HOOK_URL."""
    channel = {"id": "hook", "type": kind, "urlEnv": "HOOK_URL", **keys}
    project.write_file(".buildbeat/notify.yaml", json.dumps({"kind": "notify", "version": 1, "channels": [channel]}))
