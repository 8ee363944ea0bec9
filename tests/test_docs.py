"""Runs the code in the top-level pages and docs/, page by page in an empty folder, on small stand-ins.

A `python` block is run, after the earlier ones of its page; a `py` block is only compiled. An `onward` line
of an `sh` block is run, or only parsed if it needs a GPU, several ranks, a compiler or a large model.
"""

import importlib.util
import itertools
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
import typer

from onward.cli import main
from onward.cli.app import app
from onward.training.plan import Plan
from tests.docs import stand_ins

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
COMMANDS = typer.main.get_command(app).commands
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
NOT_RUN = re.compile(
    r"mpiexec |srun |--device cuda|--id |--workers|--target native|--tokenizer|\.py:| (MODEL|DATA)\b"
    r"|onward \w+ (resnet\d*|xception|transformer)( |$)"
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture
def files(tmp_path, monkeypatch):
    check = Plan.__post_init__

    def shorten(plan):
        check(plan)
        object.__setattr__(plan, "epochs", min(plan.epochs, 2))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Plan, "__post_init__", shorten)
    monkeypatch.setattr(sys.modules["onward.data.load"], "load_builtin", stand_ins.built_in)
    return stand_ins.Files()


def provide_for_python(code, files):
    files.name_columns((f"--{key}", value) for key, value in re.findall(r'(\w+)=\[?"(.*?)"', code))
    for word in re.findall(r'(?:load\w*|inspect|grad|read_texts)\((?:\w+, )?"(.*?)"', code):
        files.provide(word)


def run_onward(arguments):
    with pytest.raises(SystemExit) as ended:
        main(arguments)
    assert ended.value.code == 0, shlex.join(arguments)


def run_shell(line, files):
    words = shlex.split(line, comments=True)
    words = list(itertools.takewhile(lambda word: word not in ("|", ">", "<"), words))
    check_other_programs(words)
    start = next((i for i, word in enumerate(words) if Path(word).name == "onward"), None)
    if start is None or words[0] in ("cd", "git"):
        return
    arguments = words[start + 1 :]
    if NOT_RUN.search(shlex.join(words)):
        COMMANDS[arguments[0]].make_context(arguments[0], arguments[1:])
        return
    files.name_columns(itertools.pairwise(arguments))
    for before, word in itertools.pairwise(arguments):
        earlier_run = re.fullmatch(r"runs/([a-z]+)-([a-z0-9-]+)", word)
        if before in ("--out", "-o", "--dump-passes"):
            continue
        if earlier_run and not Path(word).exists():
            run_onward(["train", *earlier_run.groups(), "--out", word])
        files.provide(word)
    run_onward(arguments)


def check_other_programs(words):
    """The extras, make targets and modules of this project that a command names exist."""
    line = " ".join(words)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for named in re.findall(r"(?:onward|\.)\[([\w,]+)\]", line):
        assert set(named.split(",")) <= extras.keys(), line
    for target in re.findall(r"^make ([\w-]+)", line):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), line
    for module in re.findall(r"python -m ((?:benchmarks|examples|tools)[\w.]*)", line):
        assert importlib.util.find_spec(module), line


@each_page
@pytest.mark.filterwarnings("ignore::onward.OnwardWarning")
def test_the_code_runs(page, files):
    text, names = page.read_text("utf-8"), stand_ins.variables()
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language in ("py", "python"):
            # Padded, so that a traceback gives the line of the page.
            compiled = compile("\n" * text.count("\n", 0, block.start(2)) + code, page, "exec")
        if language == "python":
            provide_for_python(code, files)
            exec(compiled, names)
        elif language in ("sh", "bash", "shell"):
            for line in re.split(r"\n|&&", code.replace("\\\n", " ")):
                run_shell(line, files)


@each_page
def test_commands_in_the_text_have_real_flags(page):
    for span in re.findall(r"`([^`]+)`", BLOCK.sub("", page.read_text("utf-8"))):
        words = span.split()
        check_other_programs(words)
        if (found := re.search(r"(?<!-)\bonward ([a-z]+)", span)) and "import" not in words:
            known = {flag for p in COMMANDS[found[1]].params for flag in (*p.opts, *p.secondary_opts)}
            assert set(re.findall(r" (--[\w-]+)", span[found.end() :])) <= known | {"--help"}, span


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8"))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], path
