"""A scripted mock of the Anthropic, OpenAI and Gemini services.

    python model_server.py SCRIPT.json REQUESTS.jsonl COMMAND...

serves on loopback while COMMAND runs, and exits with its status. The script is a list of replies, one for each
request that offers tools: {"run": shell line}, {"read": path}, {"say": text} or {"status": HTTP status}.
The last one repeats. The path of every POST request goes to REQUESTS.paths.
"""

import json
import subprocess
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PORT = 8099
INPUT_TOKENS, OUTPUT_TOKENS = 1000, 50
ERRORS = {
    401: ("authentication_error", "UNAUTHENTICATED", "Request had invalid authentication credentials."),
    429: ("rate_limit_error", "RESOURCE_EXHAUSTED", "Rate limit exceeded. Please try again in 1s."),
    500: ("api_error", "INTERNAL", "Internal error encountered."),
}


def build_tool_call(agent, reply):
    """Return the tool name and arguments with which `agent` performs `reply`."""
    if "run" in reply:
        name = {"claude": "Bash", "opencode": "bash", "gemini": "run_shell_command"}[agent]
        return name, {"command": reply["run"], "description": "Run it"}
    name = {"claude": "Read", "opencode": "read", "gemini": "read_file"}[agent]
    return name, {"filePath" if agent == "opencode" else "file_path": reply["read"]}


def stream_anthropic_events(request, reply):
    if "say" not in reply:
        is_claude = any(tool["name"] == "Read" for tool in request["tools"])
        name, arguments = build_tool_call("claude" if is_claude else "opencode", reply)
        block = {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": name, "input": {}}
        delta, reason = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}, "tool_use"
    else:
        block = {"type": "text", "text": ""}
        delta, reason = {"type": "text_delta", "text": reply["say"]}, "end_turn"
    message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "content": []}
    message |= {"model": request["model"], "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": 1}}
    yield {"type": "message_start", "message": message}
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": OUTPUT_TOKENS}}
    yield {"type": "message_stop"}


def stream_openai_events(request, reply):
    if "say" not in reply:
        item = {"type": "function_call", "call_id": uuid.uuid4().hex, "name": "exec_command"}
        item["arguments"] = json.dumps({"cmd": reply.get("run") or f"cat {reply['read']}", "login": False})
    else:
        item = {"type": "message", "id": uuid.uuid4().hex, "role": "assistant"}
        item["content"] = [{"type": "output_text", "text": reply["say"]}]
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    usage["total_tokens"] = INPUT_TOKENS + OUTPUT_TOKENS
    yield {"type": "response.created", "response": {"id": "response"}}
    yield {"type": "response.output_item.done", "item": item}
    yield {"type": "response.completed", "response": {"id": "response", "usage": usage}}


def stream_gemini_events(request, reply):
    if "say" not in reply:
        name, arguments = build_tool_call("gemini", reply)
        part = {"functionCall": {"name": name, "args": arguments}}
    else:
        part = {"text": reply["say"]}
    yield {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "index": 0, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS},
    }


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_text(426, "text/plain", "no WebSocket here")

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with self.server.requests.with_suffix(".paths").open("a") as log:
            print(self.path, file=log)
        stream_events = (
            stream_anthropic_events
            if "/messages" in self.path
            else stream_openai_events
            if "/responses" in self.path
            else stream_gemini_events
        )
        reply = self.get_next_reply(request) if request.get("tools") else {"say": "A title"}
        if status := reply.get("status"):
            kind, code, message = ERRORS[status]
            error = {"type": kind, "status": code, "message": message}
            error["code"] = status if stream_events is stream_gemini_events else kind
            self.send_text(status, "application/json", json.dumps({"type": "error", "error": error}))
        else:
            self.send_text(200, "text/event-stream", "".join(map(format_event, stream_events(request, reply))))

    def get_next_reply(self, request):
        script = self.server.script
        with self.server.requests.open("a") as log:
            print(json.dumps(request), file=log)
        return script.pop(0) if len(script) > 1 else script[0]

    def send_text(self, status, content_type, body):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", len(body.encode()))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def format_event(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def main(script, requests, *command):
    server = ThreadingHTTPServer(("127.0.0.1", PORT), Handler)
    server.script = json.loads(Path(script).read_text())
    server.requests = Path(requests)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
