"""The manual's examples and tutorials run, its links lead somewhere, and it leaves no layer type or recipe key out."""

import gzip
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest

import nerv_torch as nt
from nerv_torch.recipe.schema import Section

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
REFERENCE = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
SECTIONS = Section.__subclasses__()

# A tutorial's `nerv-torch` is this interpreter's, and it trains for one pass over the data.
COMMAND = f"""
set -e -o pipefail
nerv-torch() {{
    if [ "$1" = train ]; then set -- "$@" --set schedule.max_iter=1 --set data.train.weight=1; fi
    "{sys.executable}" -m nerv_torch "$@"
}}
"""


def follow(page, shell=None):
    """Runs a page's Python and, given a `shell`, its commands, whose output it returns.

    A TOML block that starts with `# NAME.toml` is saved under that name.
    """
    text, names, output = page.read_text(), {"__name__": __name__}, b""
    for block in re.finditer(r"^```(python|sh|toml)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        language, code = block.groups()
        if language == "python":
            exec(compile("\n" * text.count("\n", 0, block.start(2)) + code, page, "exec"), names)
        elif language == "sh" and shell:
            output += shell(COMMAND + code)
        elif name := re.match(r"# (\w+\.toml)\n", code):
            Path(name[1]).write_text(code)
    return output.decode()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", REFERENCE, ids=lambda page: page.name)
def test_examples_run(page):
    follow(page)


def test_pytorch_tutorial(capsys):
    follow(DOCS / "tutorials/pytorch.md")
    module, explanation = capsys.readouterr().out.splitlines()[:2]
    assert module == "nerv_torch.LSTM(40, 128, num_layers=2, bidirectional=True)"
    assert explanation.startswith("Compiled")


def test_recordings_tutorial():
    output = follow(DOCS / "tutorials/recordings.md", lambda script: subprocess.check_output(["bash", "-c", script]))
    said = " ".join(path.read_text() for path in sorted(Path("recordings/test").glob("*.txt"))).split()
    assert re.search(rf"^%WER [\d.]+ \[ \d+ / {len(said)},", output, re.MULTILINE)
    assert [line.split()[4] for line in Path("words.ctm").read_text().splitlines()] == said


def write_kaldi_recipe_folder(an4, kaldi):
    """A part of AN4, laid out as Kaldi's scripts leave it. One training utterance has no alignment."""
    for part, step in ("train", 6), ("test", 26):
        (folder := Path("data", part)).mkdir(parents=True)
        Path(part).symlink_to(an4 / part)  # where the scp files point
        for name in "feats.scp", "utt2spk", "text", "cmvn.scp":
            lines = (an4 / part / name).read_text().splitlines(keepends=True)
            (folder / name).write_text("".join(lines if name == "cmvn.scp" else lines[::step]))
    for link, target in ("exp/tri/graph", "graph"), ("exp/tri_ali/final.mdl", "graph/final.mdl"):
        Path(link).parent.mkdir(parents=True)
        Path(link).symlink_to(an4 / target)

    # AN4's labels are pdf ids, so each gets one of the transition ids that map to it.
    count = int(re.search(rb"transition-ids (\d+)", kaldi("hmm-info exp/tri_ali/final.mdl"))[1])
    pdfs = kaldi(f"echo all $(seq {count}) | ali-to-pdf exp/tri_ali/final.mdl ark:- ark,t:-").split()[1:]
    transitions = np.unique(np.array(pdfs, int), return_index=True)[1] + 1
    labels = list(nt.io.read_kaldi(f"ark:{an4}/train/pdf.ark.gz"))[1:]
    nt.io.write_kaldi("ark:exp/tri_ali/ali.1.gz", {key: transitions[ids] for key, ids in labels})


def test_kaldi_tutorial(data, kaldi):
    write_kaldi_recipe_folder(data / "an4", kaldi)
    rate = re.search(r"^%WER ([\d.]+) \[ \d+ / \d+,", follow(DOCS / "tutorials/kaldi.md", kaldi), re.MULTILINE)
    assert rate[0] in kaldi("compute-wer --text ark:data/test/text ark:exp/dnn/words.txt").decode()
    assert float(rate[1]) < 60
    assert gzip.decompress(Path("exp/dnn/lat.1.gz").read_bytes())


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*REFERENCE, ROOT / "CHANGELOG.md", *sorted(DOCS.glob("tutorials/*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose_of(page)))
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [(path, at) for path, at in targets if not path.exists() or (at and at not in anchors_of(path))] == []


def test_one_table_lists_every_layer_type_and_leads_to_its_options():
    listed = re.findall(r"\[`(\w+)`\]\(([^#]+)#", (DOCS / "layer-types.md").read_text())
    assert sorted(name for name, _ in listed) == sorted(nt.layers.LAYER_TYPES)
    assert [name for name, page in listed if f"`{name}`" not in prose_of(DOCS / page)] == []


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.__name__)
def test_every_recipe_key_has_a_meaning(section):
    page, heading = {
        "Recipe": ("recipes.md", "top-level key"),
        "Data": ("recipes.md", "key of `[data]`"),
        "Corpus": ("recipes.md", "key of a corpus"),
        "Architecture": ("recipes.md", "key of `[model]`"),
        "Training": ("recipes.md", "key of `[train]`"),
        "Halving": ("recipes.md", "key of `[schedule]`"),
        "Distributed": ("distributed.md", "key of `[distributed]`"),
    }[section.__name__]
    table = (DOCS / page).read_text().partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    rows = [line.split("|")[1:-1] for line in table.splitlines()[2:]]
    explained = {key for row in rows if len(row[-1].split()) > 2 for key in re.findall(r"`(\w+)`", row[0])}
    assert explained == {key.name for key in msgspec.structs.fields(section) if key.type not in SECTIONS}


def public_members():
    """Every exported function and class, and the public methods and properties of those classes."""
    packages = "", ".ops", ".nn", ".io", ".layers", ".network", ".optim", ".data", ".recipe", ".model", ".infer"
    packages += ".decode", ".train", ".train.evaluators", ".extension"
    modules = [importlib.import_module(f"nerv_torch{package}") for package in packages]
    exported = [getattr(module, name) for module in modules for name in module.__all__]
    for member in [*exported, nt.ops.recurrent.lstm, nt.ops.recurrent.gru, nt.ops.recurrent.rnn]:
        if inspect.isfunction(member):
            yield member.__name__, member, member.__doc__
        elif inspect.isclass(member):
            # An argument that a class shares with its base, such as a layer's `id`, may be explained there.
            generated = (member.__doc__ or "").startswith(f"{member.__name__}(")  # by dataclass or NamedTuple
            inherited = " ".join(base.__doc__ or "" for base in member.__mro__)
            yield member.__name__, member, inherited if member.__doc__ and not generated else None
            for name in vars(member):
                value, is_new = getattr(member, name), not any(hasattr(base, name) for base in member.__bases__)
                if name[0] != "_" and is_new and (inspect.isroutine(value) or isinstance(value, property)):
                    yield f"{member.__name__}.{name}", value, value.__doc__


def arguments_of(member):
    try:
        return inspect.signature(member).parameters.keys() - {"self", "args", "kwargs", "kw"}
    except (TypeError, ValueError):  # a property, or a class with a constructor in C
        return set()


def test_docstrings_name_every_argument():
    missing = set()
    for name, member, text in public_members():
        unnamed = arguments_of(member) - set(re.findall(r"\w+", text or ""))
        missing |= {f"{name}({argument})" for argument in unnamed} if text else {name}
    assert sorted(missing) == []
