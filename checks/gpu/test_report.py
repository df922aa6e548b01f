import os
import re
import subprocess
import sys

from tests.support.pages import ROOT


def gpu_check(report, *arguments):
    env = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    command = [ROOT / "scripts/gpu-check", "--out", report, "--only", "torch", *arguments]
    return subprocess.run(command, env=env, cwd=report.parent).returncode, report.read_text()


def test_a_tiny_model_on_the_cpu_gives_a_whole_report(tmp_path):
    code, report = gpu_check(tmp_path / "report.md", "--tiny")
    assert code == 0, report
    assert len(re.findall(r"\| [\d.]+ \| [^|]+ \| [\d.]+ \| [\d.]+ \|", report)) == 4
    assert "in packed batches" in report
    assert len(re.findall(r"(?im)^pass", report)) > 10
    assert all(each in report for each in ("qwen3_5_text:", "mixtral:", "With an adapter"))


def test_without_a_gpu_the_report_says_so(tmp_path):
    code, report = gpu_check(tmp_path / "report.md")
    assert code == 1
    assert "torch finds no GPU" in report
