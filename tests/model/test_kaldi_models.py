"""Models and folders as Kaldi's own programs write them, against what nnet-forward computes."""

import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import nerv_torch as nt
from nerv_torch.cli import main
from nerv_torch.data import Cmvn, Deltas
from nerv_torch.infer import Predictor
from nerv_torch.io import FormatError, read_kaldi, read_nerv, read_nnet1, write_kaldi, write_nnet1
from nerv_torch.model import graph
from nerv_torch.model.convert import convert, load_model, save_model
from nerv_torch.model.kaldi_folder import read_feature_options
from nerv_torch.train import Recipe, Trainer

RANDOM = np.random.default_rng(0)
FEATS = {key: RANDOM.normal(1, 2, (frames, 6)).astype("f") for key, frames in (("a", 70), ("b", 1), ("c", 9))}


def line(name, dim_in, dim_out, options=""):
    return f"<{name}> <InputDim> {dim_in} <OutputDim> {dim_out} {options}\n"


def affine(dim_in, dim_out):
    return line("AffineTransform", dim_in, dim_out, "<ParamStddev> 0.4 <BiasMean> 0")


def parallel(dim_in, dim_out, *names):
    return line("ParallelComponent", dim_in, dim_out, f"<NestedNnetProto> {' '.join(names)} </NestedNnetProto>")


BRANCHES = {
    "soft": affine(3, 2) + line("Softmax", 2, 2),
    "copy": line("Copy", 3, 3, "<BuildVector> 1:3 </BuildVector>") + line("Rescale", 3, 3, "<InitParam> 0.5"),
    "splice": line("Splice", 3, 9, "<BuildVector> 2 -1 1 </BuildVector>") + line("AddShift", 9, 9, "<InitParam> 2"),
}
CELLS = "<CellDim> 5 <ParamRange> 0.6 <CellClip> 0.4"
PATCH, POOL = "<PatchDim> 3 <PatchStep> 1 <PatchStride> 6", "<PoolSize> 2 <PoolStep> 1 <PoolStride> 2"
SPLICE = line("Splice", 6, 18, "<BuildVector> -1:1 </BuildVector>")
CONVOLUTION = SPLICE + line("ConvolutionalComponent", 18, 8, f"{PATCH} <ParamStddev> 0.3 <BiasMean> 0")
PROTOTYPES = {
    "dropout": affine(6, 5) + line("Dropout", 5, 5, "<DropoutRate> 0.2") + affine(5, 4) + line("Softmax", 4, 4),
    "lstm": line("LstmProjectedStreams", 6, 4, CELLS),
    "blstm": line("BlstmProjected", 6, 4, CELLS) + line("BlstmProjectedStreams", 4, 6, CELLS) + affine(6, 4),
    "block softmax": affine(6, 7) + line("BlockSoftmax", 7, 7, "<BlockDims> 3:4"),
    "hidden softmax": line("HiddenSoftmax", 6, 6) + affine(6, 4),
    "parametric relu": line("ParametricRelu", 6, 6, "<Alpha> 0.8 <Beta> 0.25"),
    "length norm": affine(6, 5) + line("LengthNormComponent", 5, 5),
    "copy": line("Copy", 6, 4, "<BuildVector> 6 1:2 2 </BuildVector>") + affine(4, 3),
    "copy, then splice": line("Copy", 6, 6, "<BuildVector> 4:6 1:3 </BuildVector>") + line("Dropout", 6, 6) + SPLICE,
    "recurrent": line("RecurrentComponent", 6, 4, "<ParamScale> 0.4 <GradClip> 5 <DiffClip> 1"),
    "rbm": line("Rbm", 6, 5, "<VisibleType> gauss <HiddenType> bern")
    + line("Rbm", 5, 4, "<VisibleType> bern <HiddenType> gauss"),
    "parallel splice": parallel(6, 12, "splice", "copy") + affine(12, 4),
    "parallel": affine(6, 6) + parallel(6, 5, "soft", "copy"),
    "convolution, max": CONVOLUTION + line("MaxPoolingComponent", 8, 6, POOL),
    "convolution, average": CONVOLUTION + line("AveragePoolingComponent", 8, 6, POOL),
}
IMPORT_ONLY = {"parallel", "convolution, max", "convolution, average"}


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in "data", "exp":
        Path(folder).mkdir()
    write_kaldi("ark,scp:feats.ark,data/feats.scp", FEATS)
    Path("data/utt2spk").write_text("a x\nb x\nc y\n")


def initialize(kaldi, prototype, path):
    for name, text in {**BRANCHES, "proto": prototype}.items():
        Path(name).write_text(f"<NnetProto>\n{text}</NnetProto>\n")
    kaldi(f"nnet-initialize proto {path}")


def assert_same(outputs, archive="expected.ark"):
    expected = dict(read_kaldi(archive))
    outputs = dict(outputs)
    assert list(outputs) == list(expected)
    for key, rows in expected.items():
        np.testing.assert_allclose(outputs[key], rows, atol=3e-5, rtol=1e-5)


def run(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize("name", PROTOTYPES)
def test_each_component_gives_kaldis_output(kaldi, name):
    initialize(kaldi, PROTOTYPES[name], "a.nnet")
    kaldi("nnet-copy --binary=false a.nnet a.txt && nnet-forward a.nnet ark:feats.ark ark:expected.ark")
    Path("lower.txt").write_text(re.sub(r"(?m)^<\w+>(?= \d+ \d+ $)", lambda m: m[0].lower(), Path("a.txt").read_text()))
    convert("a.nnet", "b.safetensors")
    convert("a.nnet", "b.nerv")
    for path in "a.nnet", "lower.txt", "b.safetensors", "b.nerv":
        assert_same(Predictor(load_model(path), "network", device="cpu").map(FEATS.items()))

    write_nnet1("same.nnet", read_nnet1("a.nnet"))
    write_nnet1("same.txt", read_nnet1("a.nnet"), binary=False)
    written = ["same.nnet", "same.txt"]
    if name in IMPORT_ONLY:
        with pytest.raises(ValueError, match=r"nnet1 .*(Concat|Conv)Layer"):
            convert("a.nnet", "b.nnet")
    else:
        convert("b.safetensors", "b.nnet")
        written.append("b.nnet")
    for path in written:
        kaldi(f"nnet-forward {path} ark:feats.ark ark:out.ark")
        assert_same(read_kaldi("out.ark"))


def test_the_old_names_and_options(kaldi):
    initialize(kaldi, PROTOTYPES["blstm"] + line("Dropout", 4, 4) + PROTOTYPES["lstm"].replace("> 6", "> 4", 1), "a")
    text = kaldi("nnet-copy --binary=false a -").decode().replace("Projected>", "ProjectedStreams>")
    text = re.sub(r"<LearnRateCoef> \S+ <BiasLearnRateCoef> \S+ <CellClip>.*", "<ClipGradient> 5", text)
    Path("old").write_text(text.replace("<DropoutRate> 0.5", "<DropoutRetention> 0.75"))
    kaldi("nnet-forward old ark:feats.ark ark:expected.ark")
    model = load_model("old")
    assert_same(Predictor(model, "network").map(FEATS.items()))
    assert model.build().layers["dropout0"].rate == 0.25


@pytest.mark.parametrize("prototype", [PROTOTYPES["block softmax"], parallel(6, 4, "soft", "soft")])
def test_each_block_has_its_own_softmax(kaldi, prototype):
    initialize(kaldi, prototype, "a.nnet")
    Path("counts").write_text(f"[ {' '.join(map(str, range(1, read_nnet1('a.nnet')[-1].dim_out + 1)))} ]\n")
    for output, options in ("posteriors", ""), ("loglikes", "--apply-log --class-frame-counts=counts"):
        kaldi(f"nnet-forward {options} a.nnet ark:feats.ark ark:expected.ark")
        assert_same(Predictor(load_model("a.nnet", class_frame_counts="counts"), output).map(FEATS.items()))
    with pytest.raises(FormatError, match="one cross-entropy cannot train it"):
        load_model("a.nnet", partial=True)


@pytest.mark.parametrize("binary", ["true", "false"])
def test_kaldis_other_files_are_named(kaldi, binary):
    state = "<State> 0 <PdfClass> 0 <Transition> 0 0.5 <Transition> 1 0.5 </State> <State> 1 </State>"
    Path("topo").write_text(
        f"<Topology> <TopologyEntry> <ForPhones> 1 </ForPhones> {state} </TopologyEntry> </Topology>"
    )
    Path("2.conf").write_text("AffineComponent input-dim=6 output-dim=1\n")
    Path("3.conf").write_text("input-node name=input dim=1\noutput-node name=output input=input\n")
    Path("proto").write_text(f"<NnetProto>\n{affine(6, 2)}</NnetProto>\n")
    Path("bare.proto").write_text(affine(6, 2))
    form = f"--binary={binary}"
    kaldi(
        f"gmm-init-mono {form} topo 6 exp/final.mdl tree && copy-transition-model {form} exp/final.mdl transitions &&"
        f"nnet-init {form} 2.conf 2.raw && nnet-am-init {form} tree topo 2.raw 2.mdl &&"
        f"nnet3-init {form} 3.conf 3.raw && nnet3-am-init {form} transitions 3.raw 3.mdl"
    )
    kinds = {"exp/final.mdl": "GMM", "transitions": "transition model", "proto": "prototype", "bare.proto": "prototype"}
    kinds |= {f"{number}.{ending}": f"nnet{number}" for number in (2, 3) for ending in ("raw", "mdl")}
    for path, kind in kinds.items():
        with pytest.raises(FormatError, match=f"{path}.*: this is .*{kind}"):
            read_nnet1(path)
    for path in "2.raw", "3.raw", "proto":  # a reader of another format knows them too
        with pytest.raises(FormatError, match=f"this is .*{kinds[path]}"):
            read_nerv(path)
    for path in "exp", *kinds:
        with pytest.raises(FormatError, match=f"this is .*{kinds.get(path, 'GMM')}"):
            load_model(path)


@pytest.fixture
def experiment(kaldi):
    """A folder as steps/nnet/train.sh leaves it, and in expected.ark what its decoding computes."""
    Path("exp/nnet").mkdir()
    initialize(kaldi, affine(24, 4) + line("Softmax", 4, 4), "exp/nnet/iter1")
    splice = line("Splice", 12, 24, "<BuildVector> -1 1 </BuildVector>")
    initialize(kaldi, splice + line("Rescale", 24, 24, "<InitParam> 0.5"), "exp/final.feature_transform")
    Path("exp/final.nnet").symlink_to("nnet/iter1")
    Path("exp/cmvn_opts").write_text("--norm-means=true --norm-vars=true\n")
    Path("exp/delta_opts").write_text("--delta-order=1 --delta-window=3\n")
    Path("exp/ali_train_pdf.counts").write_text(" [ 1 2 3 4 ]\n")
    kaldi(
        "compute-cmvn-stats --spk2utt='ark:printf \"x a b\\ny c\\n\" |' ark:feats.ark ark,scp:cmvn.ark,data/cmvn.scp &&"
        "apply-cmvn $(cat exp/cmvn_opts) --utt2spk=ark:data/utt2spk scp:data/cmvn.scp ark:feats.ark ark:- |"
        "add-deltas $(cat exp/delta_opts) ark:- ark:prepared.ark &&"
        "nnet-forward --feature-transform=exp/final.feature_transform --apply-log "
        "--class-frame-counts=exp/ali_train_pdf.counts exp/final.nnet ark:prepared.ark ark:expected.ark"
    )


def assert_forward(*arguments):
    run("forward", *arguments[:2], "ark:out.ark", *arguments[2:])
    assert_same(read_kaldi("out.ark"))


@pytest.mark.usefixtures("experiment")
def test_forward_applies_what_kaldis_decoding_does():
    assert_forward("exp/final.nnet", "data")
    assert_forward("exp", "ark:feats.ark", "--utt2spk=data/utt2spk")
    named = "--feature-transform=exp/final.feature_transform", "--class-frame-counts=exp/ali_train_pdf.counts"
    assert_forward("exp/final.nnet", "data", *named)
    assert_forward("exp/nnet/iter1", "data", *named)
    Path("exp/prior_counts").write_text("[ 4 4 4 1 ]\n")
    assert load_model("exp").class_counts.tolist() == [4, 4, 4, 1]


@pytest.mark.usefixtures("experiment")
def test_a_recipes_transforms_replace_the_option_files():
    steps = '{ type = "cmvn", variance = true }, { type = "deltas", order = 1, window = 3 }'
    Path("same.toml").write_text(f"model.init = 'exp'\ndata.transforms = [{steps}]")
    assert_forward("exp/final.nnet", "data", "--recipe=same.toml")
    assert "transforms = []" in run("forward", "exp/final.nnet", "ark:prepared.ark", "ark:out.ark", status=1)
    Path("none.toml").write_text("model.init = 'exp'\ndata.transforms = []")
    assert_forward("exp/final.nnet", "ark:prepared.ark", "--recipe=none.toml")
    assert_forward("exp/final.nnet", "ark:prepared.ark", "--prepared")
    assert_same(Predictor(load_model("exp", prepared=True)).map(read_kaldi("prepared.ark")))
    own = Recipe.from_dict(
        {"model": {"init": "exp"}, "data": {"transforms": [{"type": "splice", "offsets": [0, 1, 2, 3]}]}}
    )
    assert [step.type for step in load_model("exp/final.nnet", own).transforms] == ["splice"]


@pytest.mark.usefixtures("experiment")
def test_a_converted_model_applies_each_step_once(kaldi):
    Path("new").mkdir()
    for target in "a.safetensors", "a.nerv", "new/final.nnet", "exp/whole.txt.nnet":
        run("convert", "exp/final.nnet", target)
        assert_forward(target, "data")
    kaldi("nnet-concat exp/final.feature_transform exp/final.nnet exp/joined.nnet")
    assert_forward("exp/joined.nnet", "data")

    Path("new/cmvn_opts").write_text("--norm-vars=false\n")
    assert "choose another folder" in run("convert", "exp/final.nnet", "new/b.nnet", status=1)
    assert not Path("new/b.nnet").exists()
    model = load_model("a.nerv")
    model.transforms.transforms[-1].scale *= 2
    with pytest.raises(ValueError, match="not this model's feature transform"):
        save_model(model, "exp/other.nnet")
    model.class_counts = None
    with pytest.raises(FileExistsError, match="would be taken for this model's class counts"):
        save_model(model, "exp/whole.txt.nnet")


def options_of(files):
    for name, text in files.items():
        Path("exp", name).write_bytes(text.encode())
    return read_feature_options(Path("exp"))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, []),
        ({"cmvn_opts": "\n", "delta_opts": "\r\n", "online_cmvn_opts": "\n", "norm_vars": "true"}, []),
        ({"cmvn_opts": "--norm-means=false --norm-vars=false"}, []),
        ({"cmvn_opts": " \n", "delta_opts": "--print-args=false"}, [Cmvn(), Deltas()]),
        ({"cmvn_opts": "\ufeff--norm-means=T\t--norm_vars \r\n"}, [Cmvn(True)]),
        ({"cmvn_opts": "--norm-vars=true\n--Norm-Vars='0'\n"}, [Cmvn(False)]),
        ({"norm_vars": "true\n", "delta_order": "1\n"}, [Cmvn(True), Deltas(1)]),
    ],
)
def test_option_files_are_read_as_the_shell_and_kaldi_read_them(files, expected):
    assert options_of(files) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("cmvn_opts", "--norm-means=false --norm-vars=true", "needs --norm-means=true"),
        ("cmvn_opts", "--norm-vars=yes", "true or false"),
        ("cmvn_opts", "--skip-dims=0:1", "--skip-dims is not supported"),
        ("cmvn_opts", "--config=conf/cmvn.conf", "--config.* is not supported"),
        ("delta_opts", "--truncate=3", "--truncate is not supported"),
        ("delta_opts", "--delta-order=", "whole number"),
        ("online_cmvn_opts", "--cmn-window=600", "online CMVN"),
        ("ivector_dim", "100", "i-vectors"),
        ("pytel_transform.py", "print()", "Python transform"),
    ],
)
def test_what_we_cannot_apply_is_refused_by_name(name, text, message):
    with pytest.raises(FormatError, match=f"exp/{name}: .*{message}"):
        options_of({name: text})


@pytest.mark.usefixtures("experiment")
def test_training_starts_from_the_features_that_kaldi_used():
    write_kaldi("ark:labels.ark", {key: np.arange(len(x)) % 4 for key, x in FEATS.items()})
    corpus = {"feats": "ark:feats.ark", "labels": "ark:labels.ark", "utt2spk": "data/utt2spk"}
    recipe = {"model": {"init": "exp/final.nnet"}, "data": {"train": corpus, "valid": corpus}, "train": {"lrate": 0}}
    Trainer(Recipe.from_dict({**recipe, "schedule": {"max_iter": 1}}), "run", data=".").run()
    assert_forward("run", "data", "--class-frame-counts=exp/ali_train_pdf.counts")


def test_learning_rate_coefficients_train_as_in_kaldi(kaldi, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rated = line("AffineTransform", 6, 5, "<ParamStddev> 0.4 <LearnRateCoef> 0.3 <BiasLearnRateCoef> 2")
    Path("proto").write_text(rated + line("Sigmoid", 5, 5) + affine(5, 4) + line("Softmax", 4, 4))
    features, labels = FEATS["a"][:64], np.arange(64) % 4
    write_kaldi("ark:feats.ark", {"a": features})
    write_kaldi("ark:ali.ark", {"a": labels})
    kaldi(
        "nnet-initialize proto start.nnet && nnet-train-frmshuff --use-gpu=no --randomize=false --minibatch-size=16 "
        "--learn-rate=0.02 ark:feats.ark 'ark:ali-to-post ark:ali.ark ark:- |' start.nnet end.nnet"
    )
    convert("start.nnet", "start.safetensors")
    model = load_model("start.safetensors")
    net = nt.Network(graph.build(graph.with_loss(model.graph)), model.params, 16)
    for batch in zip(np.split(features, 4), np.split(labels, 4), strict=True):
        net.train_step(batch, nt.SGD(0.02, batch_size=1))
    for id, param in load_model("end.nnet").params.items():
        np.testing.assert_allclose(net.get_params()[id].trans, param.trans, atol=1e-5)


def test_rates_survive_every_format_and_kaldi_reads_them(kaldi):
    def rated(name, dim_in, dim_out, rate, bias_rate=None, more=""):
        rates = f"<LearnRateCoef> {rate}" + ("" if bias_rate is None else f" <BiasLearnRateCoef> {bias_rate}")
        return line(name, dim_in, dim_out, f"{rates} {more}")

    prototype = rated("AffineTransform", 6, 6, 0.5, 0) + rated("AddShift", 6, 6, 0.25) + rated("Rescale", 6, 6, 0)
    prototype += rated("LinearTransform", 6, 6, 3) + rated("RecurrentComponent", 6, 6, 0.125, 2)
    prototype += rated("BlstmProjected", 6, 4, 0, 4, CELLS) + line(
        "ParametricRelu", 4, 4, "<Beta> 0.5 <BetaLearnRateCoef> 8"
    )
    Path("proto").write_text(prototype)
    kaldi("nnet-initialize proto start.nnet")
    for source, target in ("start.nnet", "a.nerv"), ("a.nerv", "a.safetensors"), ("a.safetensors", "a.nnet"):
        convert(source, target)
    kaldi("nnet-copy --binary=false start.nnet start.txt && nnet-copy --binary=false a.nnet a.txt")
    before, after = (re.findall(r"<\w*LearnRateCoef> \S+", Path(name).read_text()) for name in ("start.txt", "a.txt"))
    assert len(before) == 11
    assert after == before
