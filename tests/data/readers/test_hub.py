"""The real `datasets` client, against a stand-in for the hub on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest

from tests.support.runs import REPOSITORY
from tests.support.text import documents

TEXTS = documents(60)
CONTENT = "".join(json.dumps({"story": text, "n": 1}) + "\n" for text in TEXTS).encode()
COMMIT = "a" * 40
FILE = {"type": "file", "path": "train.jsonl", "size": len(CONTENT), "oid": "b" * 40}
INFO = {"id": "lab/tales", "sha": COMMIT, "siblings": [{"rfilename": "train.jsonl"}]}


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        path = urlparse(self.path).path
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, body = 200, {"X-Repo-Commit": COMMIT, "ETag": FILE["oid"]}, b""
        if "withdrawn" in path:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif "lab/tales" not in path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif path.endswith("/train.jsonl") and "/resolve/" in path:
            body = CONTENT
        elif path.endswith((f"/tree/{COMMIT}", f"/paths-info/{COMMIT}")):
            body = json.dumps([FILE]).encode()
        elif path.endswith("lab/tales") or "/revision/" in path:
            body = json.dumps(INFO).encode()
        else:
            status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


SCRIPT = """
import json
from moe_train import UserError
from tests.support.corpora import corpus_of, texts_of

corpus = corpus_of("lab/tales", text_field="story")
errors = []
for name in ("hf:lab/tales", "lab/absent", {"path": "lab/tales", "revision": "withdrawn"}):
    try:
        corpus_of(name)
    except UserError as error:
        errors.append(str(error))
print(json.dumps([texts_of(corpus, corpus.train) + texts_of(corpus, corpus.val), errors]))
"""


def test_a_hub_dataset_loads_by_name_and_its_faults_are_named(hub, tmp_path):
    environment = {
        **os.environ,
        "HF_ENDPOINT": hub,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_OFFLINE": "0",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "PYTHONPATH": str(REPOSITORY),
    }
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    texts, (no_field, absent, no_revision) = json.loads(done.stdout)
    assert sorted(texts) == sorted(TEXTS)
    assert "no field 'text'; the fields found are 'story', 'n'" in no_field
    assert "lab/absent is no file or folder here, and did not load as a hub dataset" in absent
    assert "'withdrawn' doesn't exist" in no_revision
