"""The real Hub client, against a stand-in on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from hardware.helpers import SHAPE

# The client waits between its retries.
MAIN = "import sys, time; time.sleep = lambda _: None; from fleetfit.cli import main; sys.exit(main())"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        is_config = self.path.endswith("/config.json")
        status = 200 if is_config else self.server.side_file_status
        body = json.dumps(SHAPE).encode() if is_config else b""
        self.send_response(status)
        for header in {"X-Repo-Commit": "a" * 40, "ETag": '"b0b"', "Content-Length": str(len(body))}.items():
            self.send_header(*header)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def test_only_no_such_file_means_that_a_model_is_not_quantised(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}

        def replay(status):
            server.side_file_status = status
            command = [sys.executable, "-c", MAIN, "replay", "--model", "acme/small", "--count", "2"]
            return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

        # The last comes after the cache has learnt that there is no such file.
        failed, absent, known = replay(503), replay(404), replay(503)
        server.shutdown()
    assert (failed.returncode, absent.returncode, known.returncode) == (2, 0, 0)
    assert "did not say whether it has hf_quant_config.json" in failed.stderr
