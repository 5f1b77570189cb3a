"""Both adapters, each on a local Ray of its own."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

import uqkernels as uq
from tests.serving.servers import photo, question, serve
from uqkernels.cli import _ray, main


@dataclass(frozen=True)
class DiesOnce:
    """A method that kills its own process at the fifth question, unless that has happened before."""

    name = "length"

    def __call__(self, batch):
        marker = Path(os.environ["DEATH_MARKER"])
        if any(question.text == "What 5?" for question in batch.questions) and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return [len(ids) for ids in batch.token_ids]


def test_run_survives_a_killed_worker(folder, tmp_path, monkeypatch):
    items = [{"id": number, "image": f"{number}.png", "question": f"What {number}?"} for number in range(12)]
    for item in items:
        photo(item["id"]).save(tmp_path / item["image"])
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, items)))
    monkeypatch.setenv("DEATH_MARKER", str(marker := tmp_path / "died"))
    options = [
        "run",
        str(data),
        "--model",
        folder,
        "--batch-size",
        "2",
        "--max-new-tokens",
        "4",
        "--methods",
        f"{__name__}:DiesOnce",
    ]
    command = [sys.executable, "-m", "uqkernels", *options, "--out", tmp_path / "ray.jsonl", "--ray"]
    subprocess.run(command, check=True, timeout=900, cwd=Path(__file__).parents[2])
    assert marker.exists()

    assert main([*options, "--out", str(tmp_path / "local.jsonl")]) == 0
    spread, local = (
        list(map(json.loads, (tmp_path / name).read_text().splitlines())) for name in ("ray.jsonl", "local.jsonl")
    )
    assert len(spread) == 12
    for ours, theirs in zip(spread, local, strict=True):
        assert [ours[name] for name in ("id", "token_ids", "settings")] == [
            theirs[name] for name in ("id", "token_ids", "settings")
        ]
        assert ours["scores"] == pytest.approx(theirs["scores"], abs=1e-5)


def test_serve_with_replicas(folder, loaded):
    (answer,) = uq.generate(loaded.model, loaded.prompts([[photo()]], ["What?"]), max_new_tokens=4)
    with serve(folder, "--ray", "--replicas", 2) as server:
        create, options = (
            server.client().chat.completions.create,
            {"model": folder, "messages": question(photo()), "max_tokens": 4},
        )
        whole, last = create(**options).choices[0].message, list(create(**options, stream=True))[-1].choices[0].delta
        assert [whole.uncertainty["vauq"], last.uncertainty["vauq"]] == pytest.approx([answer.vauq] * 2, abs=1e-4)


@pytest.mark.parametrize(
    ("gpus", "cores", "workers", "share"),
    [
        (2, [8], 3, 0.5),
        (2, [8], 1, 1),
        (1, [8], 3, 0.3333),
        (0, [8, 8], 3, 4),
        (0, [8, 8], 2, 8),
        (0, [12, 4], 4, 4),
        (0, [2], 3, 0.66),
    ],
)
def test_every_copy_can_be_placed(gpus, cores, workers, share):
    nodes = [{"Alive": True, "Resources": {"CPU": own}} for own in cores]
    cluster = SimpleNamespace(cluster_resources=lambda: {"GPU": gpus, "CPU": sum(cores)}, nodes=lambda: nodes)
    assert _ray.resources(cluster, workers, None)["num_gpus" if gpus else "num_cpus"] == share
    assert sum(size // share for size in ([1] * gpus or cores)) >= workers
