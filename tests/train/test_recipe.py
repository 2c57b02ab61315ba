import re
from pathlib import Path

import pytest

from nerv_torch.data import Pipeline
from nerv_torch.model import graph as graphs
from nerv_torch.train import Recipe, RecipeError

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*/*.toml"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lrat=1", "train.lrat: unknown key; did you mean train.lrate?"),
        ("max_iter=1", "max_iter: unknown key; did you mean schedule.max_iter?"),
        ("train.lrate=fast", "train.lrate: Expected `float`, got `str`"),
        ("train.lrate=nan", "train.lrate: Expected `float` >= 0"),
        ("train.momentum=1", "train.momentum: Expected `float` < 1"),
        ("train.batch_size=0", "train.batch_size: Expected `int` >= 1"),
        ("precision=fp8", "precision: Invalid enum value 'fp8'"),
        ("data.train.text=a.txt", "data.train: give either feats and labels, or text"),
        ("model.layers.9.dim_out=3", "model.layers has no entry 9"),
        ("seed", "--set seed: expected key=value"),
        ("model.layers.0.type=afine", "not 'afine'; did you mean affine?"),
        ("model.layers.0.dim_ot=3", "model.layers[0].dim_ot: unknown key; did you mean dim_out?"),
        ("model.layers.2.rate=high", "model.layers[2].rate: Expected `float`, got `str`"),
        ("model.layers.1={type='affine'}", "model.layers[1].dim_out: a value is required"),
        ("model.layers.3.dim_in=5", "dropout0[1] has width 24, but affine1[1] has width 5"),
        ("model.layers.1.repeat=1000000", "model.layers[1].repeat"),
        ("model.layers.4.type=relu", "model.layers: training needs a loss"),
        ("data.transforms.1.contxt=1", "data.transforms[1].contxt: unknown key; did you mean context?"),
        ("model.inputs=['feats', 'ali']", "no slot 'ali'"),
        ("model.target_delay=2", "train.chunk_size: this model reads sequences"),
        ("model.layers.0.type=gru", "train.chunk_size: this model reads sequences"),
        ("train.evaluators=['edit_distance']", "train.evaluators[0]: this evaluator scores sequences"),
        ("train.evaluators=[{type='frame_error', k=2}]", "train.evaluators[0].k: unknown key"),
        ("model.layers.3={type='softmax'}", "model.layers[3]: softmax_ce applies the softmax itself"),
        ("model.feature_transform=t.nnet", "model: feature_transform goes with init"),
        ("data={train={feats='scp:feats.scp', cmvn='scp:cmvn.scp'}}", "data.train.cmvn: no transform uses"),
        ("model.layers.0={layers=[{type='relu'}]} ; model.layers.0.gain=4", "none of them states gain"),
        ("model.layers.0={layers=[{dim_out=1}, {dim_out=2}]} ; model.layers.0.dim_out=4", "they differ in dim_out"),
        ("device=tpu", "device: expected auto, cpu, cuda"),
    ],
)
def test_a_mistake_is_reported_with_its_key(train, tmp_path, override, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        train(*override.split(" ; "))
    assert not list(tmp_path.glob("run/[!.]*"))


def test_overrides(corpus):
    overrides = ["train.lrate = 2", "model.layers[0].dim_out=7", "data.train.labels=ark:cat a=b |", "precision=bf16"]
    recipe = Recipe.load(corpus / "dnn.toml", overrides)
    assert (recipe.train.lrate, recipe.model.layers[0]["dim_out"]) == (2.0, 7)
    assert (recipe.data.train.labels, recipe.precision) == ("ark:cat a=b |", "bf16")


def test_the_manuals_override_works_on_its_recipe(tmp_path):
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    (tmp_path / "dnn.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    layers = Recipe.load(tmp_path / "dnn.toml", ["model.layers.0.dim_out=1024"]).model.layers
    widths = [layer["dim_out"] for layer in graphs.stack(429, layers)["layers"] if layer["type"] == "affine"]
    assert widths == [1024, 1024, 1024, 336]


def test_keys_with_no_effect_are_named(train, capsys):
    keys = "data.train.streams", "data.vocabulary_size", "model.dim_in"
    train(*(f"{key}=5" for key in keys), "schedule.max_iter=1")
    assert sorted(re.findall(r"warning: (.*) has no effect", capsys.readouterr().err)) == list(keys)


def test_a_recipe_saved_on_windows_is_the_same(corpus, tmp_path):
    (tmp_path / "r.toml").write_text((corpus / "dnn.toml").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Recipe.load(tmp_path / "r.toml") == Recipe.load(corpus / "dnn.toml")


def test_bad_toml_names_the_file_and_line(tmp_path):
    (tmp_path / "r.toml").write_text("seed = 1\n[model\n")
    with pytest.raises(RecipeError, match=r"r\.toml: .*line 2"):
        Recipe.load(tmp_path / "r.toml")


def test_bad_toml_shows_what_cannot_be_seen(tmp_path):
    (tmp_path / "r.toml").write_text("seed = 1\nprecision =\xa0'bf16'\n", encoding="utf-8")
    with pytest.raises(RecipeError, match=r"line 2.*precision =\\xa0"):
        Recipe.load(tmp_path / "r.toml")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_examples_describe_graphs(path):
    recipe = Recipe.load(path)
    stored = {"an4": 13, "swb": 39, "lm": 1, "conll": 1, "paddle": 1}[path.parent.name]
    stored = 160 if recipe.model.layers[0].get("type") == "fbank" else stored
    width = Pipeline.from_recipe(recipe.data.transforms or []).output_dim(stored)
    names = {"vocabulary": 50, "tags": 9, "tokens": 30}
    graph = graphs.build(graphs.complete({"layers": recipe.model.layers}, [width], names=names))
    assert (graph.dim_in, graph.dim_out) == ([width, 1], [1])


def test_a_stack_gets_ids_widths_and_connections():
    block = {"repeat": 2, "layers": [{"type": "affine", "dim_out": 4}, {"type": "tanh"}]}
    graph = graphs.stack(3, [block, {"type": "softmax_ce"}])
    assert [(layer["id"], layer.get("dim_in", layer.get("dim"))) for layer in graph["layers"]] == [
        ("affine0", 3),
        ("tanh0", 4),
        ("affine1", 4),
        ("tanh1", 4),
        ("softmax_ce0", 4),
    ]
    assert graph["connections"][-1] == ["<input>[2]", "softmax_ce0[2]", 0]


def test_widths_follow_the_connections_into_nested_graphs():
    inner = {"type": "graph", "id": "g", "layers": [{"type": "affine", "dim_out": 5}]}
    wiring = [["<input>[1]", "g[1]"], ["g[1]", "join[1]"], ["<input>[1]", "join[2]", 1], ["join[1]", "<output>[1]"]]
    graph = graphs.complete(
        {"layers": [inner, {"type": "affine", "id": "join", "dim_out": 2}], "connections": wiring}, [3]
    )
    assert graphs.build(graph).layers["join"].dim_in == [5, 3]


def test_a_loss_takes_the_place_of_a_final_softmax():
    graph = graphs.with_loss(graphs.stack(3, [{"type": "affine", "dim_out": 4}, {"type": "softmax"}]))
    assert [layer["type"] for layer in graph["layers"]] == ["affine", "softmax_ce"]
    assert graphs.build(graph).dim_in == [3, 1]
