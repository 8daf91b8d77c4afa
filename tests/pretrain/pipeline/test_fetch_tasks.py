"""`fetch` stages lm-eval's tasks from a mock Hub on localhost, and they then run without it."""

import json
import os
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer

from pretrain.runs.rows import read_rows
from tests.pretrain.decoding.tiny import build, byte_tokenizer
from tests.pretrain.hf.test_hub import COMMIT, Hub

# huggingface_hub reads HF_ENDPOINT when it is imported, so the commands share one new process.
COMMANDS = """
import shutil, sys, datasets, nltk
from pretrain.cli.main import main
datasets.config.USE_PARQUET_EXPORT = False  # it would ask another host
nltk.download = lambda *_, **__: sys.exit("NLTK would download")
tasks = "evaluation.tasks=[lm-eval:sciq,lm-eval:niah_single_2]"
assert main(["fetch", "tiny", "evaluation.tasks=lm-eval:ruler_qa_squad"]) == 2
assert main(["fetch", "tiny", tasks]) == 0
for folder in ("hf", "nltk", "hub"):
    shutil.rmtree(folder)
assert main(["fetch", "tiny", tasks]) == 0
line = ["eval", "./model", "--task=lm-eval:sciq", "--out=out"]
assert main(line) == 0
"""


class DataHub(Hub):
    """Each data set is the same folder."""

    def do_GET(self):  # noqa: N802
        self.server.late += not self.server.folder.exists()
        if "/datasets/" not in self.path or "/resolve/" not in self.path:
            return self.about()
        path = self.server.folder / self.path.rpartition("/")[2]
        found = path.exists()
        return (
            self.answer(200, path.read_bytes()) if found else self.answer(404, code="EntryNotFound")
        )

    do_HEAD = do_POST = do_GET  # noqa: N815

    def about(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        words, files = self.path.partition("?")[0].split("/"), list(self.server.folder.iterdir())
        if "tree" in words or "paths-info" in words:
            if words[-1] not in (COMMIT, "main"):
                return self.answer(404, code="EntryNotFound")
            listing = [
                {"type": "file", "path": x.name, "size": x.stat().st_size, "oid": "0"}
                for x in files
            ]
            return self.answer(200, json.dumps(listing).encode())
        listing = [{"rfilename": x.name} for x in files]
        info = {"id": "/".join(words[3:5]), "sha": COMMIT, "siblings": listing}
        return self.answer(200, json.dumps(info).encode())


def test_a_staged_task_needs_neither_the_hub_nor_its_cache(tmp_path):
    (tmp_path / "nltk/tokenizers/punkt_tab/english").mkdir(parents=True)
    (hub := tmp_path / "hub").mkdir()
    row = {f"distractor{n}": f"no {n}" for n in (1, 2, 3)} | {"correct_answer": "yes"}
    row |= {"support": "So.", "question": "Staged?", "text": "An essay."}
    for split in ("train", "validation", "test"):
        (hub / f"{split}.jsonl").write_text(f"{json.dumps(row)}\n" * 3)
    (hub / "README.md").write_text("Some rows.")
    build("nope").save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    with ThreadingHTTPServer(("127.0.0.1", 0), DataHub) as server:
        server.folder, server.late = hub, 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        variables |= {"HOME": str(tmp_path), "HF_HOME": f"{tmp_path}/hf"}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        variables |= {"NLTK_DATA": f"{tmp_path}/nltk", "CUDA_VISIBLE_DEVICES": ""}
        # Otherwise `datasets` would count the download at another host.
        variables |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        line = [sys.executable, "-c", COMMANDS]
        done = subprocess.run(line, cwd=tmp_path, env=variables, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    assert "cannot be staged" in done.stderr
    assert done.stdout.count("sciq: 3 documents") == done.stdout.count("3 essays") == 2
    assert server.late == 0
    assert list(tmp_path.glob(".cache/decay-pretrain/*/files/nltk/tokenizers/punkt_tab/english"))
    assert {x["samples"] for x in read_rows(tmp_path / "out/results.jsonl")} == {3}
