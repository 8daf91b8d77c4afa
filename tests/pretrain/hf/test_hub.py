"""Every command that takes a Hugging Face name, against a mock Hub on localhost."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from pretrain.hf.exporting.export import export
from tests.pretrain.hf.importing.test_sources import source

COMMIT = "a" * 40
# huggingface_hub reads HF_ENDPOINT when it is imported, so the commands share one new process.
COMMANDS = """
import contextlib, io, json, sys, time
from huggingface_hub import constants
from pretrain.cli.main import main
time.sleep = lambda _: None  # between huggingface_hub's retries
results = {}
for name, words in json.loads(sys.argv[1]).items():
    constants.HF_HUB_OFFLINE = name.startswith("offline")
    with contextlib.redirect_stderr(io.StringIO()) as said:
        results[name] = main(words), said.getvalue()
print(json.dumps(results))
"""


class Hub(http.server.SimpleHTTPRequestHandler):
    """Each repository is the same folder. `ERROR/STEM` gives that error for that file."""

    def do_GET(self):
        words = self.path.partition("?")[0].strip("/").split("/")
        files = {x.name: x.read_bytes() for x in self.server.folder.iterdir()}
        if words[0] == "api" and "tree" in words:
            listing = [
                {"type": "file", "path": x, "size": len(files[x]), "oid": "0"} for x in files
            ]
            return self.answer(200, json.dumps(listing if words[-1] == COMMIT else []).encode())
        if words[0] == "api":
            listing = [{"rfilename": x} for x in files]
            info = {"id": "/".join(words[2:4]), "sha": COMMIT, "siblings": listing}
            return self.answer(429 if words[2] == "429" else 200, json.dumps(info).encode())
        error, failing, name = words[0], words[1], words[-1]
        if error in ("GatedRepo", "RepoNotFound"):
            return self.answer(401, code=error)
        if error.isdecimal() and name.partition(".")[0] == failing:
            return self.answer(int(error))
        if name not in files:  # a mirror may not say why
            return self.answer(404, code=None if error == "mirror" else "EntryNotFound")
        return self.answer(200, files[name])

    do_HEAD = do_GET  # noqa: N815

    def answer(self, status, body=b"", code=None):
        self.send_response(status)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
        for name, value in (headers | {"Content-Length": len(body), "X-Error-Code": code}).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def commands():
    def each(label, name):
        out = name.replace("/", "-") + label.replace(" ", "-")
        staged = [f"init.model={name}@main", f"init_from={out}-staged"]
        return {
            f"{label} import": ["import", name, f"--out={out}"],
            f"{label} prepare": ["prepare", "text.txt", f"--tokenizer={name}", f"--out={out}-data"],
            f"{label} generate": ["generate", name, "--prompt=1987", "--max-new-tokens=1"],
            f"{label} fetch": ["fetch", "tiny", "staging_dir=staging", *staged],
        }

    return (
        each("sound", "sound/model")
        | each("mirror", "mirror/model")
        | each("offline", "mirror/model")
        | each("offline unknown", "sound/unknown")
        | each("busy", "429/generation_config")
        | each("down", "503/tokenizer_config")
        | each("busy weights", "429/model")
        | each("gated", "GatedRepo/model")
        | each("private", "RepoNotFound/model")
    )


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    (folder / "text.txt").write_text("1987")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = source(folder, generation={"eos_token_id": [7, 8]})[0]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        environment |= {"HF_HOME": str(folder / "home"), "no_proxy": "127.0.0.1"}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
        line = [sys.executable, "-c", COMMANDS, json.dumps(commands())]
        done = subprocess.run(line, env=environment, cwd=folder, stdout=subprocess.PIPE, check=True)
        server.shutdown()
    return folder, json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("command", ["import", "prepare", "generate", "fetch"])
@pytest.mark.parametrize(
    ("case", "status", "said"),
    [
        ("sound", 0, ""),
        ("mirror", 0, ""),
        ("offline", 0, ""),
        ("offline unknown", 2, "HF_HUB_OFFLINE is set, and the cache lacks it"),
        ("busy", 1, "the Hub answers 429. Run again later"),
        ("busy weights", 1, "the Hub answers 429. Run again later"),
        ("down", 1, "the Hub answers 503. Run again later"),
        ("gated", 2, "it is gated. Ask for access at http://127.0.0.1"),
        ("private", 2, "if it is private, log in with `hf auth login`"),
    ],
)
def test_no_failure_is_taken_for_a_missing_file(results, command, case, status, said):
    if case.startswith("busy") and command == "prepare":  # it needs neither file
        status, said = 0, ""
    found, message = results[1][f"{case} {command}"]
    assert (found, said in message) == (status, True), message


def test_a_staged_model_keeps_its_name_for_the_card(results, tmp_path):
    export(results[0] / "sound-modelsound-staged", tmp_path / "out")
    assert 'base_model: "sound/model"' in (tmp_path / "out" / "README.md").read_text()


def test_each_import_that_was_written_has_the_generation_config(results):
    configs = [x.read_text() for x in results[0].glob("*/tokenizer/generation_config.json")]
    assert [json.loads(x) for x in configs] == [{"eos_token_id": [7, 8]}] * 6
