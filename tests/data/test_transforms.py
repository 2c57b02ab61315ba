import json

import numpy as np
import pytest

from nerv_torch.data import (
    Activation,
    Affine,
    Cmvn,
    DatasetReader,
    Deltas,
    Normalize,
    Pipeline,
    Rearrange,
    Splice,
    survey,
)
from nerv_torch.io import read_kaldi, read_kaldi_object, read_nerv

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("transform", "name"), [(Cmvn(variance=True), "cmvn"), (Deltas(), "deltas"), (Splice(5), "splice5")]
)
def test_equal_kaldis(data, transform, name):
    folder = data / "formats/kaldi"
    statistics, expected = read_kaldi_object(folder / "cmvn.global.mat"), dict(read_kaldi(folder / f"feats.{name}.ark"))
    for key, x in read_kaldi(folder / "feats.ark"):
        np.testing.assert_allclose(Pipeline([transform])(x, statistics), expected[key], atol=1e-5)


def test_equal_nervs(data):
    chunks = read_nerv(data / "nerv/matrix_ops.nerv")
    np.testing.assert_array_equal(Splice(2)(chunks["a"].matrix), chunks["expand_frm"].matrix)
    np.testing.assert_array_equal(Rearrange(3)(chunks["a"].matrix), chunks["rearrange_frm"].matrix)


@pytest.mark.parametrize("frames", [0, 1, 2, 20])
def test_deltas_of_short_utterances(frames):
    x = RANDOM.standard_normal((frames, 3))
    slope = [sum(k * x[min(max(t + k, 0), frames - 1)] for k in range(-3, 4)) / 28 for t in range(frames)]
    np.testing.assert_allclose(Deltas(1, 3)(x), np.hstack([x, np.reshape(slope, (-1, 3))]), atol=1e-12)


def test_utterance_cmvn():
    y = Cmvn(variance=True, per="utterance")(RANDOM.standard_normal((30, 2)) * 5 + 3)
    np.testing.assert_allclose([y.mean(0), y.std(0)], [[0, 0], [1, 1]], atol=1e-12)


def test_context_is_all_that_a_frame_depends_on():
    pipeline, x = Pipeline([Deltas(), Splice(offsets=[-3, 1])]), RANDOM.standard_normal((30, 2))
    assert pipeline.context == (7, 5)
    np.testing.assert_allclose(pipeline(x[8:21])[7], pipeline(x)[15], atol=1e-12)


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [Splice(4)],
        [Deltas(), Splice(2), Rearrange(5)],
        [Splice(offsets=[-2, 0]), Rearrange(2)],
        [Normalize([1, 2])],
    ],
)
def test_fitted_normalisation_whitens_the_corpus(steps):
    corpus = [RANDOM.standard_normal((n, 2)) * [1, 30] + 5 for n in (1, 3, 40, 17)]
    pipeline = Pipeline([*steps, Normalize()])
    survey(DatasetReader(corpus), {"feats": pipeline})
    y = np.concatenate([pipeline(x) for x in corpus])
    np.testing.assert_allclose(y.mean(0), 0, atol=1e-5)
    np.testing.assert_allclose(y.std(0), 1, atol=1e-5)


def test_a_constant_column_is_not_scaled():
    normalize = Normalize()
    survey(DatasetReader([np.full((1000, 1), 0.1)]), {"feats": Pipeline([normalize])})
    assert normalize.scale.tolist() == [1]


def test_state_goes_through_json():
    steps = [Cmvn(per="utterance"), Deltas(1), Splice(offsets=[2, 0]), Rearrange(2), Normalize(scale=np.arange(8))]
    pipeline = Pipeline([*steps, Affine(RANDOM.standard_normal((8, 3)), [1, 2, 3]), Activation("tanh"), Splice(1)])
    entries, arrays = pipeline.state()
    back, x = Pipeline.from_state(json.loads(json.dumps(entries)), arrays), RANDOM.standard_normal((9, 2))
    assert back.output_dim(2) == 9
    np.testing.assert_array_equal(back(x), pipeline(x))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"type": "splise"}, r"transforms\[1\]\.type: expected one of"),
        ({"type": "splice", "contxt": 5}, r"transforms\[1\]\.contxt: unknown key; did you mean context"),
        ({"type": "splice", "context": -1}, "context must be"),
        ({"type": "splice", "context": "5"}, "context: Expected `int"),
        ({"type": "rearrange"}, "step: a value is required"),
        ({"type": "cmvn"}, "must be the first"),
    ],
)
def test_recipe_mistakes(entry, message):
    with pytest.raises(ValueError, match=message):
        Pipeline.from_recipe([{"type": "deltas"}, entry])
