"""Run the CUDA tests, the comparison with the CPU and the speed benchmark, and write one report.

python -m benchmarks.gpu_check [--model FILE] [--images PATH] [-o REPORT]. It needs no network.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from synapse_detect.doctor import diagnose
from synapse_detect.errors import InputError
from synapse_detect.io.files import atomic_path, check_output

ROOT = Path(__file__).parents[1]


class Step(NamedTuple):
    title: str
    arguments: list[str]
    """What follows `python -m`."""
    limit_s: float
    prints_markdown: bool = False


def plan(inputs: list[str]) -> list[Step]:
    """The limits add up to less than 10 minutes."""
    tests = ["tests/kernels", "tests/stages", "tests/test_cuda.py", "-k", "cuda", "-q", "-rfEs", "--tb=short"]
    return [
        Step("CUDA tests", ["pytest", *tests], 210),
        Step("Comparison with the CPU", ["benchmarks.agreement", *inputs], 90),
        Step(
            "Speed", ["benchmarks.speed", "--device", "cuda", "--quick", *inputs], 270, prints_markdown=True
        ),
    ]


def run(step: Step) -> tuple[bool, str]:
    """Whether the step passed, and its section of the report. It has its own process, so it may crash."""
    started = time.monotonic()
    command, environment = [sys.executable, "-u", "-m", *step.arguments], os.environ | {"HF_HUB_OFFLINE": "1"}
    try:
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, timeout=step.limit_s)
        verdict = f"failed with exit code {done.returncode}" if done.returncode else "passed"
        out, err = done.stdout, done.stderr
    except subprocess.TimeoutExpired as stopped:
        verdict, out, err = "stopped at its time limit", stopped.stdout or b"", stopped.stderr or b""
    passed = verdict == "passed"
    text = (out if passed else out + err).decode(errors="replace").strip()
    body = text if passed and step.prints_markdown else f"```text\n{text}\n```"
    return passed, f"## {step.title}: {verdict} ({time.monotonic() - started:.0f} s)\n\n{body}"


def check(steps: list[Step], report: Path) -> bool:
    """Run all steps. The report is written after each, so an interrupted check keeps what it has."""
    facts, advice = diagnose("cuda")
    sections = ["# GPU check", "\n".join(f"- {name}: {value}" for name, value in facts.items()), *advice]
    all_passed = True
    for step in steps:
        passed, section = run(step)
        all_passed &= passed
        print(section.partition("\n")[0].removeprefix("## "), flush=True)
        sections.append(section)
        with atomic_path(report) as path:
            path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return all_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a trained model, in place of a synthetic one")
    parser.add_argument("--images", type=Path, help="an image or a folder, in place of synthetic tissue")
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check.md"), help="the report")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier report")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"Error: torch sees no CUDA GPU, so nothing was checked. {diagnose('cuda').advice[0]}")
    given = {name: path.resolve() for name in ("model", "images") if (path := getattr(options, name))}
    try:
        check_output(options.output, given.values(), options.overwrite)
    except InputError as error:
        sys.exit(f"Error: {error}")
    passed = check(plan([f"--{name}={path}" for name, path in given.items()]), options.output)
    print(f"The report is {options.output}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
