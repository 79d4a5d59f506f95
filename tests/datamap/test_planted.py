"""Real models find bad samples that were planted on one topic: GSM8K's questions about ages."""

import json
import random
import re

import pytest

from megatron.run.cli import main
from tests.support.scored import score, write_records

for library in ("embedding_atlas", "openTSNE", "matplotlib"):
    pytest.importorskip(library)
parquet = pytest.importorskip("pyarrow.parquet")


def read(shared, name):
    return map(json.loads, (shared / "corpora" / f"{name}.jsonl").read_text().splitlines())


def planted_pairs(shared, sound, planted, longest):
    """`sound` pairs each of GSM8K and Self-Instruct, and `planted` whose responses have their words shuffled."""
    problems = [(record["question"], record["answer"]) for record in read(shared, "gsm8k_train")]
    tasks = [
        (f"{task['instruction']}\n\n{task['instances'][0]['input']}", task["instances"][0]["output"])
        for name in ("self_instruct_seed_tasks", "self_instruct_user_oriented")
        for task in read(shared, name)
    ]
    problems, tasks = ([pair for pair in pairs if len("".join(pair)) < longest] for pairs in (problems, tasks))
    ages = [pair for pair in problems if re.search("years old|how old", pair[0], re.IGNORECASE)]
    draw = random.Random(0)
    groups = {
        "gsm8k": [pair for pair in problems if pair not in ages][:sound],
        "self-instruct": tasks[:sound],
        "planted": [(q, " ".join(draw.sample(a.split(), len(a.split())))) for q, a in ages[:planted]],
    }
    records = [{"prompt": q, "response": a, "source": name} for name, pairs in groups.items() for q, a in pairs]
    return draw.sample(records, len(records))


def assert_planted_group_leads(model, records, folder, *flags):
    """Over three quarters of the planted samples are in the first cluster, and over three quarters of it is planted."""
    file = write_records(folder / "pairs.jsonl", records)
    score(model, file, folder / "scores", "--prompt-field", "prompt", "--response-field", "response")
    assert main(["map", str(folder / "scores"), "--output", str(folder / "map"), *map(str, flags)]) == 0

    rows = parquet.read_table(folder / "map/site/data/dataset.parquet").to_pylist()
    planted = {row["id"] for row in rows if row["source"] == "planted"}
    report = (folder / "map" / "report.md").read_text()
    for kind in ("model", "sentence") if flags else ("model",):
        name = f"{kind[0].upper()}1 "
        first = {row["id"] for row in rows if row[f"{kind}_cluster"].startswith(name)}
        assert len(first & planted) > 0.75 * max(len(first), len(planted))
        assert re.search(rf"\| --- \|\n\| {name}\|.*planted.*\bold\b", report)


def test_a_small_model_finds_them(shared, hub_folder, tmp_path):
    model = hub_folder("EleutherAI/pythia-70m")
    assert_planted_group_leads(model, planted_pairs(shared, 70, 16, longest=330), tmp_path)


@pytest.mark.extended
def test_smollm2_finds_them_in_both_layouts(shared, hub_folder, tmp_path):
    pytest.importorskip("sentence_transformers")
    model, sentence_model = hub_folder("HuggingFaceTB/SmolLM2-135M"), "sentence-transformers/all-MiniLM-L6-v2"
    hub_folder(sentence_model)
    records = planted_pairs(shared, 100, 20, longest=330)
    assert_planted_group_leads(model, records, tmp_path, "--sentence-model", sentence_model)
