#!/usr/bin/env python
"""Kills, hangs up on and derails a two-rank run at random moments, and compares its end with an unbroken run's."""

import argparse
import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
STEPS_PER_KILL = 6
STOP_SECONDS = 60
RUN_SECONDS = 1800
# Taken in turn. Their counts have no common factor, so every way meets every moment.
WAYS = (
    "SIGKILL to a rank",
    "a divergence",
    "SIGKILL to a loader worker, then a hang-up",
    "Ctrl-C",
    "SIGKILL to the launcher",
    "a hang-up",
    "SIGKILL to everything",
)
MOMENTS = ("a save", "a step", "a save", "a step", "start-up")
CONFIG = {
    "num_gpus": 2,
    "num_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "seq_length": 128,
    "max_position_embeddings": 128,
    "hidden_dropout": 0.1,
    "attention_dropout": 0.1,
    "tokenizer_type": "CharLevelTokenizer",
    "data_path": str(ROOT / "configs" / "sample" / "austen.txt"),
    "text_split": "blank-line",
    "num_workers": 1,
    "lr_decay_style": "cosine",
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    "checkpoint_factor": 3,
    "keep_last_n_checkpoints": 1,
    "extra_save_iters": [0],
    "max_nonfinite_steps": 4,
    "log_interval": 1,
    "eval_interval": 7,
    "eval_iters": 1,
}


def heed_the_terminal() -> None:
    """In the background or under nohup, a child would inherit "ignore"."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Attempt:
    """One start of `deepy train`."""

    def __init__(self, save: Path, steps: int, *overrides: str) -> None:
        self.save, self.log = save, save.with_suffix(".log")
        config = save.with_suffix(".yml")
        config.write_text(json.dumps({**CONFIG, "save": str(save), "train_iters": steps}))
        self._earlier_records = len(self._records())
        with self.log.open("w") as log:
            self.launcher = psutil.Popen(
                [sys.executable, str(ROOT / "deepy.py"), "train", str(config), *(f"--set={o}" for o in overrides)],
                stdout=log,
                stderr=subprocess.STDOUT,
                preexec_fn=heed_the_terminal,
            )

    def ranks(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return [child for child in self.launcher.children() if "megatron.run" in child.cmdline()]
        return []

    def step(self) -> int:
        """The last step that this attempt has recorded."""
        records = self._records()[self._earlier_records :]
        return json.loads(records[-1])["step"] if records else 0

    def start_step(self) -> int | None:
        records = self._records()[self._earlier_records :]
        return json.loads(records[0])["start_step"] if records else None

    def is_saving(self) -> bool:
        return any(self.save.glob(".unfinished-*"))

    def wait_until(self, condition: Callable[[], bool], pause: float = 0.02) -> None:
        deadline = time.monotonic() + RUN_SECONDS
        while not condition():
            if self.launcher.poll() is not None or time.monotonic() > deadline:
                self.launcher.kill()
                self.expect(False, "the run ended or hung by itself")
            time.sleep(pause)

    def finish(self, status: int | None = 0) -> None:
        found = self.launcher.wait(RUN_SECONDS)
        self.expect(status in (None, found), f"the run ended with status {found}")
        self.expect("Traceback" not in self.log.read_text(), "there is a traceback")

    def expect(self, condition: object, otherwise: str) -> None:
        if not condition:
            sys.exit(f"FAILED: {otherwise}:\n{self.log.read_text()}")

    def _records(self) -> list[bytes]:
        path = self.save / "metrics.jsonl"
        return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


def kill(attempt: Attempt, way: str, moment: str, step: int, generator: random.Random) -> float:
    """Returns the seconds that the job's last process lived on."""
    attempt.wait_until(lambda: len(attempt.ranks()) == 2)
    if moment == "start-up" and "loader" not in way:
        deadline = time.monotonic() + generator.uniform(0, 10)
        attempt.wait_until(lambda: time.monotonic() > deadline or attempt.step() > 0)
    else:
        attempt.wait_until(lambda: attempt.step() >= step)
    if "loader" in way:
        generator.choice([worker for rank in attempt.ranks() for worker in rank.children()]).kill()
        attempt.wait_until(lambda: "a loader process ended" in attempt.log.read_text())
    ranks, everything = attempt.ranks(), [attempt.launcher, *attempt.launcher.children(recursive=True)]
    if moment == "a save":
        attempt.wait_until(attempt.is_saving, pause=0.001)
    time.sleep(generator.uniform(0, 0.005 if moment == "a save" else 0.05))
    number = signal.SIGHUP if "hang-up" in way else signal.SIGINT if way == "Ctrl-C" else signal.SIGKILL
    victims = {"SIGKILL to a rank": [generator.choice(ranks)], "SIGKILL to everything": everything}
    for victim in victims.get(way, [attempt.launcher]):
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(number)
    start = time.monotonic()
    while left := [process for process in everything if is_alive(process)]:
        if time.monotonic() - start > STOP_SECONDS:
            for process in left:
                process.kill()
            sys.exit(f"FAILED: {left} outlived {way}")
        time.sleep(0.05)
    saves = number == signal.SIGHUP and attempt.step() > 0
    attempt.finish(0 if saves else None)
    attempt.expect(not saves or last_safe_step(attempt.save) == attempt.step(), "the hang-up lost steps")
    return time.monotonic() - start


def diverge(attempt: Attempt) -> str:
    """Return the override with which the run offers to roll back."""
    attempt.finish(status=1)
    offer = re.search(r"--set (iteration=\d+)", attempt.log.read_text())
    attempt.expect(offer, "no healthy checkpoint was offered")
    return offer[1] if offer else ""


def last_safe_step(save: Path) -> int:
    """The newest step that a kill or a divergence cannot cost the run."""
    from megatron.checkpoint.format import find_step_folder
    from megatron.checkpoint.retention import last_healthy_step

    latest = find_step_folder(save)
    return (latest and last_healthy_step(save, int(latest.name.removeprefix("global_step")))) or 0


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def differences(run: Path, reference: Path, steps: int) -> list[str]:
    """Weight and optimizer files are compared as bytes, and losses as `deepy plot` reads them."""
    from megatron.tracking.metrics_file import read_metrics

    def outcome(save: Path) -> dict[str, object]:
        files = {path.name: path.read_bytes() for path in (save / f"global_step{steps}").glob("*.safetensors")}
        (curves,) = read_metrics(save / "metrics.jsonl").runs.values()
        if not files or len(curves["train/loss"]) != steps:
            sys.exit(f"FAILED: {save} lacks its last checkpoint, or the loss of some step")
        return {**files, **{name: curves[name] for name in ("train/loss", "valid/loss", "test/loss")}}

    ours, theirs = outcome(run), outcome(reference)
    return [name for name in sorted(ours.keys() | theirs.keys()) if ours.get(name) != theirs.get(name)]


def soak(folder: Path, kills: int, seed: int) -> None:
    generator = random.Random(seed)
    steps = STEPS_PER_KILL * kills + 30  # the margin keeps the run from ending before its last kill
    Attempt(folder / "unbroken", steps).finish()
    targets = sorted(generator.randint(1, STEPS_PER_KILL * kills) for _ in range(kills))
    save, slowest, saves_cut_short = folder / "killed", 0.0, 0
    # Once the run has gone back, every later command repeats that, as a scheduler's requeue would.
    rollback: list[str] = []
    for number, step in enumerate(targets):
        way, moment, safe = WAYS[number % len(WAYS)], MOMENTS[number % len(MOMENTS)], last_safe_step(save)
        if way == "a divergence":
            ruin = ("optimizer.params.lr=1e12", "override_lr_scheduler=true")
            attempt = Attempt(save, steps, *ruin, *([f"iteration={safe}"] if rollback else []))
            rollback, summary = [diverge(attempt)], way
        else:
            attempt = Attempt(save, steps, *rollback)
            slowest = max(slowest, kill(attempt, way, moment, step, generator))
            saves_cut_short += moment == "a save" and attempt.is_saving()
            summary = f"{way} during {moment}"
        attempt.expect(attempt.start_step() in (None, safe), f"the run did not go on from step {safe}")
        attempt.expect(last_safe_step(save) >= safe, f"the checkpoint of step {safe} is lost")
        errors = [line for line in attempt.log.read_text().splitlines() if line.startswith("error")]
        summary += f", after step {attempt.step()}: status {attempt.launcher.returncode}"
        print(f"{number + 1}. {summary}", *errors, sep="\n   ", flush=True)
    Attempt(save, steps, *rollback).finish()
    if different := differences(save, folder / "unbroken", steps):
        sys.exit(f"FAILED: these differ from the unbroken run's: {', '.join(different)}")
    print(f"{kills} rounds in {steps} steps; {saves_cut_short} cut a save short; the slowest end took {slowest:.1f} s.")
    print("Weights, optimizer state and losses equal the unbroken run's, bit for bit.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="keep the runs in a new folder under this one")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # GPU kernels do not repeat bit for bit
    if arguments.folder:
        arguments.folder.mkdir(parents=True, exist_ok=True)
        soak(Path(tempfile.mkdtemp(dir=arguments.folder.resolve())), arguments.kills, arguments.seed)
    else:
        with tempfile.TemporaryDirectory() as folder:
            soak(Path(folder), arguments.kills, arguments.seed)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    main()
