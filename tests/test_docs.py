"""The manual's code runs, and its links and names are real."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import ffscan
from ffscan._demo.executions import PAST, Execution
from ffscan._service.policy_file import PolicyFile

ROOT = Path(__file__).parent.parent
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# The recipes need data and steps of their own, so test_recipes.py runs them.
RUN_HERE = {page: text for page, text in PAGES.items() if page.stem != "recipes"}


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page, text in RUN_HERE.items()
        for number, code in enumerate(re.findall(f"```{language}\n(.*?)```", text, re.DOTALL))
    ]


@pytest.fixture
def at_the_cluster(cluster):
    cluster.pipe(
        [
            *Execution(0, timeout_at=PAST).commands(),
            ("HSET", "user:1", "a", 1),
            ("SET", "tmp:1", 1),
            ("ZADD", "due:{3}", 1, "a"),
        ]
    )
    return lambda code: code.replace("redis://localhost:6379", cluster.url)


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code, at_the_cluster):
    result = subprocess.run(
        [sys.executable, "-c", at_the_cluster(code)], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    "line", re.findall(r"^ffscan \w+ redis:.*", "".join(RUN_HERE.values()), re.M)
)
def test_commands(line, at_the_cluster, tmp_path):
    line = at_the_cluster(line).partition("#")[0]
    if line.startswith("ffscan run"):
        line += " --once"
    result = subprocess.run(
        f"{sys.executable} -m {line}", shell=True, capture_output=True, cwd=tmp_path
    )
    is_too_young = "--idle-for 30d" in line and b"can vouch for" in result.stderr
    assert result.returncode == (3 if is_too_young else 0), result.stderr


@pytest.mark.parametrize("text", blocks("toml"))
def test_config_files(text, tmp_path):
    (path := tmp_path / "ffscan.toml").write_text(text)
    (tmp_path / "policy.toml").write_text("families = []")
    assert (
        PolicyFile(path).policy() if "[[families]]" in text else ffscan.load_config(path).scanners
    )


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            assert anchor in ["", *(each.lower().replace(" ", "-") for each in headings)], (
                page,
                path,
            )


def test_every_public_name_is_in_the_manual():
    manual = "".join(PAGES.values())
    assert [name for name in ffscan.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []
