"""As much of a W&B server as the real client needs to start, resume and upload a run. It listens on loopback."""

import gzip
import json
import os
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from common.training import trackers


def private_wandb(monkeypatch, tmp_path, url):
    """Every address that the client knows is `url`, and every file that it writes is the test's."""
    for name in [name for name in os.environ if name.startswith("WANDB_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    private = dict.fromkeys(("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(tmp_path / "client"))
    addresses = dict.fromkeys(("BASE_URL", "X_STATS_COREWEAVE_METADATA_BASE_URL"), url)
    quiet = {"ERROR_REPORTING": "false", "X_DISABLE_STATS": "true", "X_DISABLE_MACHINE_INFO": "true"}
    for name, value in (private | addresses | quiet | {"API_KEY": "0" * 40}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for limit in ("OPEN_WITHIN_S", "CLOSE_WITHIN_S", "UPLOAD_WITHIN_S"):  # the machine may be loaded
        monkeypatch.setattr(trackers, limit, 200)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refuses_uploads = False
        self.runs = {}  # by id
        self.history = defaultdict(dict)  # by id, then by line; a line that is sent again is overwritten
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def logged(self, run_id, name):
        rows = [json.loads(line) for _, line in sorted(self.history[run_id].items())]
        return [(row["step"], row[name]) for row in rows if name in row]

    def answer(self, query, variables):
        entity = {"name": "lab"}
        if "upsertBucket" in query:
            run_id = variables.get("name") or variables["id"]
            run = self.runs.setdefault(run_id, {})
            run |= {name: value for name, value in variables.items() if value is not None}
            project = {"id": "1", "name": run["project"], "entity": {"id": "1", **entity}}
            bucket = {"id": run_id, "name": run_id, "displayName": run.get("displayName"), "project": project}
            return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(self.history[run_id])}}}
        if "RunResumeStatus" in query:
            return {"model": {"id": "1", "name": variables["project"], "bucket": self._resumable(variables["name"])}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "1", "entity": "lab", "username": "lab"}, "serverInfo": {"features": []}}

    def _resumable(self, run_id):
        if run_id not in self.runs:
            return None
        lines = [line for _, line in sorted(self.history[run_id].items())]
        return {
            "id": run_id,
            "name": run_id,
            "historyLineCount": len(lines),
            "historyTail": json.dumps(lines[-1:]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "summaryMetrics": "{}",
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply({})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path == "/graphql":
            return self._reply({"data": self.server.answer(request["query"], request.get("variables") or {})})
        if self.server.refuses_uploads:
            return self.send_error(503)
        if part := request.get("files", {}).get("wandb-history.jsonl"):
            self.server.history[self.path.split("/")[-2]].update(enumerate(part["content"], part["offset"]))
        self._reply({})

    def _reply(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
