"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import dusknet
from dusknet import train
from dusknet.formats.images import read_image
from dusknet.formats.video import VideoWriter

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/dusknet"
SET_UP = "python3 -m venv"
WITH_EXAMPLES = "your-own-detector", "evaluating", "projects", "onnx", "python", "predicting"


def blocks(page):
    return re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", (ROOT / page).read_text())


def shorten(command):
    if command.startswith("train "):
        return f"{command} -epochs 1 -size 64"
    if command == "new photos":
        return f"{command} -from nano"
    return f"{command} -b 1" if " train " in command else command


def train_briefly(data, *files, **options):
    return train(data, *files, **options, **({} if files else {"epochs": 1, "size": 64}))


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in WITH_EXAMPLES)])
def test_examples(project, run, page, monkeypatch, no_download):
    """Training is cut short, and a preset gets a small input."""
    monkeypatch.setattr(dusknet, "train", train_briefly)
    shutil.copytree("images", "photos")
    Image.open("images/0.png").save("dog.jpg")
    with VideoWriter("clip.avi", fps=10) as writer:
        writer.write(read_image("dog.jpg"))
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.nn.Module, "cuda", lambda net: net)
    names = {"loader": [(torch.rand(4, 3, 32, 64), torch.zeros(4, 1, 5))]}
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
        elif not code.startswith(SET_UP):
            for line in code.splitlines():
                result = run(shorten(line.removeprefix("dusknet ")))
                assert result.code == 0, (line, result.err)


def test_ci_runs_the_readmes_test_command():
    *_, command = (code for _, code in blocks("README.md") if code.startswith(SET_UP))
    assert "pytest" in command and command in (ROOT / ".ci/run").read_text()


def test_the_architecture_page_names_files_that_exist():
    paths = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs/architecture.md").read_text())
    assert paths
    assert [x for x in paths if not (ROOT / x).exists() and not (SOURCE / x).exists()] == []


def test_the_cfg_reference_is_current():
    maker = runpy.run_path(str(ROOT / "docs/make_cfg_reference.py"))
    assert maker["PAGE"].read_text() == maker["page"](), "run docs/make_cfg_reference.py"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        titles = re.findall(r"(?m)^#+ (.*)", (page.parent / file if file else page).read_text())
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles),
        ]
