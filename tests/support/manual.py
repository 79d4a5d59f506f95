"""Runs the code blocks of a page of the manual as a reader would type them."""

import json
import os
import re
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

from tests.support.runs import AUSTEN, ROOT

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
CHECKOUT = ["deepy.py", "train.py", "generate.py", "eval.py", "configs", "tools", "examples"]
# What installs or tests Deepy has run by now, and benchmarks are timed on a quiet machine.
ELSEWHERE = ("make ", "pip install", ".venv/bin/", "python -m benchmarks")
SERVERS = ("tensorboard ", "--serve")


def write_readers_files(folder, corpora):
    """The files that the manual takes the reader to have."""
    for name in CHECKOUT:
        (folder / name).symlink_to(ROOT / name)
    paragraphs = AUSTEN.read_text().split("\n\n")
    (folder / "my_text.txt").write_text("\n\n".join(paragraphs[:1500]))
    pairs = [json.loads(line) for line in (corpora / "gsm8k_test.jsonl").read_text().splitlines()[:40]]
    turns = [[("user", pair["question"]), ("assistant", pair["answer"])] for pair in pairs]
    capitals = {"Japan": "Tokyo", "Italy": "Rome", "Peru": "Lima", "Norway": "Oslo"}
    files = {
        "corpus.jsonl": [{"text": text} for text in paragraphs],
        "train.jsonl": pairs,
        "pairs.jsonl": pairs,
        "chats.jsonl": [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns],
        "preferences.jsonl": [
            {"prompt": pair["question"], "chosen": pair["answer"], "rejected": other["answer"]}
            for pair, other in pairwise(pairs[:17])
        ],
        "rated.jsonl": [{"prompt": pair["question"], "completion": pair["answer"], "label": True} for pair in pairs],
        "tasks/capitals.jsonl": [
            {"question": f"The capital of {land} is", "choices": list(capitals.values()), "label": number}
            for number, land in enumerate(capitals)
        ],
    }
    (folder / "tasks").mkdir()
    for name, records in files.items():
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))


def follow(page, folder):
    """Returns how many commands ran. A block that begins with a file's name is saved under it."""
    commands = []
    for language, text in BLOCK.findall(Path(page).read_text()):
        first = text.partition("\n")[0]
        if name := re.fullmatch(r"# ([\w/-]+\.\w+)", first):
            (folder / name[1]).write_text(text)
        elif language == "python":
            commands.append(_run([sys.executable, "-c", text], folder))
        elif language == "bash" and not re.match("#.* need", first):
            lines = re.findall(r"(?:.*\\\n)*.+", text)
            typed = [line for line in lines if not line.startswith(("#", *ELSEWHERE))]
            commands += [_run(["bash", "-c", line], folder) for line in typed]
    return len(commands)


def _run(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"}
    serves, output = any(word in command[-1] for word in SERVERS), ""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=folder, env=variables, text=True, start_new_session=True, **pipes) as process:
        for line in process.stdout:
            output += line
            if served := serves and re.search(r"http://(localhost|127\.0\.0\.1)", line):
                os.killpg(process.pid, signal.SIGKILL)
                break
    print(f"$ {command[-1]}\n{output}")
    assert served if serves else process.returncode == 0, f"{command[-1]}\n{output}"
    warnings = re.findall(r"^.*\bwarning:.*$", output, re.MULTILINE | re.IGNORECASE)
    assert not warnings, f"a first run of `{command[-1]}` warns"
