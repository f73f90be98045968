import dataclasses
import re
import shlex

import pytest

from tests.support import QUICK_DMAN, ROOT
from vistaray.jobs.cli import _app
from vistaray.models.dman.config import DmanConfig
from vistaray.pipelines.inputs import synthetic
from vistaray.pipelines.recipes import NAMES, recipe_named

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
TEXT = "\n".join(PAGES.values())


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL), ids=len)
def test_python_examples_run(code, ray_session, tmp_path, monkeypatch, capsys):
    synthetic.social_photos(tmp_path, 60)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(DmanConfig.presets, "default", QUICK_DMAN)
    exec(code, {})
    assert "pizza" in capsys.readouterr().out


def test_commands_in_the_docs_parse():
    blocks = "\n".join(TEXT.split("```")[1::2]).replace("\\\n", " ")
    commands = re.findall(r"(?:^|\s)vistaray ([a-z].*)", blocks)
    assert commands
    for words in commands:
        _app().parse_args(shlex.split(words, comments=True), exit_on_error=False)


def test_every_setting_is_explained_and_every_link_leads_somewhere():
    for model in NAMES:
        text = PAGES[ROOT / "docs/training.md"] + PAGES[ROOT / f"docs/{model}.md"]
        names = [field.name for field in dataclasses.fields(recipe_named(model).config_type)]
        assert [name for name in names if f"`{name}`" not in text] == []
    for path, text in PAGES.items():
        for target in re.findall(r"\]\(([^)#:]+)[#)]", text):
            assert (path.parent / target).exists(), (path, target)
