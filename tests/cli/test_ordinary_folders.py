"""Folders of labelled pictures, and tiny projects, as public bug reports describe them."""

import pytest
from support.inputs.check import Run, Wrong
from support.inputs.folder_cases import CORPUS
from support.inputs.labelled_folder import Folder


@pytest.mark.parametrize(
    ("fill", "command"), [pytest.param(*case, id=case[0].__name__) for case in CORPUS.cases]
)
def test_case(fill, command, run, tmp_path, monkeypatch):
    right_results = fill(folder := Folder())
    folder.write(tmp_path)
    monkeypatch.chdir(tmp_path)
    outcome, faults = Run(command.split(), run), []
    for right in right_results:
        try:
            outcome.check(right)
        except Wrong as wrong:
            faults.append(str(wrong))
        else:
            return
    pytest.fail(f"{'; and '.join(faults)}\n{outcome.output}")
