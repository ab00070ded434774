"""The page of measured figures. Each command rewrites its own section."""

import textwrap
from pathlib import Path

from tvm_prep.cpu.target import describe_target, resolve_target

DOCS = Path(__file__).parent.parent / "docs"
_TOP = """# Benchmark results

This page has every measured figure, and the commands that it names write it. A machine's speed
varies from run to run, so compare the ratios and not the times. One ratio can move by up to a third
between runs; a geometric mean moves by a few hundredths.
"""


def cpu_name() -> str:
    text = Path("/proc/cpuinfo").read_text()
    name = text.partition("model name")[2].partition(":")[2].partition("\n")[0].strip()
    return f"{name} ({describe_target(resolve_target('native'))['cpu']})".strip()


def write_section(title: str, method: str, lines: list[str]) -> None:
    """Replace the section of that title, or add it. `method` says how the lines were measured."""
    page = DOCS / "benchmark.md"
    parts = page.read_text().split("\n## ")[1:]
    sections = {part.partition("\n")[0]: part for part in parts}
    text = textwrap.fill(
        f"{' '.join(method.split())} The CPU was {cpu_name()}.", 100, break_on_hyphens=False
    )
    sections[title] = "\n".join([title, "", text, "", *lines, ""])
    page.write_text("\n## ".join([_TOP, *sections.values()]))


def table(columns: list[str], rows: list[list[str]]) -> list[str]:
    header = [f"| {' | '.join(columns)} |", "| --- |" + " ---: |" * (len(columns) - 1)]
    return [*header, *(f"| {' | '.join(row)} |" for row in rows)]
