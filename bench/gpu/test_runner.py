"""`python -m bench.gpu`: its limits, its isolation of steps, and a short rehearsal."""

import json
import sys

import pytest
import torch

from bench.gpu import __main__ as runner
from bench.gpu.rig import check

pytest.importorskip("triton")


def run(tmp_path, *args):
    status = runner.main([*args, "--out", str(tmp_path / "new" / "gpu.json")])
    return status, json.loads((tmp_path / "new" / "gpu.json").read_text())["steps"]


def test_a_crash_and_a_hang_cost_only_their_own_steps(tmp_path, monkeypatch):
    record = 'open(sys.argv[1], \'w\').write(\'["figure", {"seconds": 1}]\\n["cut sh\')'
    scripts = {
        "crashes": f"{record}; print('a last word', flush=True); os.kill(os.getpid(), 9)",
        "hangs": "signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)",
        "works": record,
    }
    preamble = "import os, signal, sys, time; "
    monkeypatch.setattr(runner, "command", lambda step, path, _: [sys.executable, "-c", preamble + scripts[step], path])
    monkeypatch.setattr(runner, "LIMITS", {"crashes": 10, "hangs": 0, "works": 60})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    status, steps = run(tmp_path)
    assert status == 1
    assert [step["status"] for step in steps.values()] == ["failed", "timed out", "ok"]
    assert steps["crashes"]["results"] == {"figure": {"seconds": 1}}
    assert "a last word" in steps["crashes"]["output"]


def test_a_test_that_failed_before_the_time_limit_keeps_its_traceback(tmp_path, monkeypatch):
    script = "import os, signal\ndef test_a(): assert 6 * 7 == 43\ndef test_b(): os.kill(os.getpid(), signal.SIGKILL)"
    (tmp_path / "test_it.py").write_text(script)
    real = runner.command("tests", None, False)
    plugin = real[real.index("bench.gpu.early_tracebacks") - 1 :][:2]
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(runner, "command", lambda *_: [*real[:3], *plugin, tmp_path / "test_it.py"])
    assert "(6 * 7) == 43" in runner.run_step("tests", 120, False)["output"]


@pytest.mark.parametrize("wrong", [1.1, torch.nan])
def test_a_wrong_result_is_not_timed(wrong):
    with pytest.raises(AssertionError, match="off by"):
        check([torch.ones(2), torch.full((2,), wrong)], [torch.ones(2)] * 2, 1e-2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_it_says_so_and_writes_nothing(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path)
    assert "--rehearse" in capsys.readouterr().err
    assert not (tmp_path / "new" / "gpu.json").exists()


def test_rehearsal(tmp_path):
    status, steps = run(tmp_path, "--rehearse", "attention")
    assert status == 0, steps
    decode = steps["attention"]["results"]["decode, toy, batch 2"]
    assert decode["relative_error"] < 1e-2
    assert decode["time_over_baseline"] == decode["seconds"]["with mass"] / decode["seconds"][decode["baseline"]]
    assert decode["met"] is None, "a rehearsal must not claim a target"
    assert steps["attention"]["results"]["packed, toy, toy"]["relative_error"] < 1e-2
