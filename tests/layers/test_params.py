import numpy as np
import pytest
import torch

import nerv_torch as nt
from nerv_torch import layers as L
from nerv_torch.io.nerv import Chunk, read_nerv, write_nerv


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_repo_reads_back_the_same_bits_types_and_info(tmp_path, dtype):
    weight = L.LinearTransParam("w", torch.randn(3, 2, dtype=dtype) * 1e-12, info={"message": "x"})
    repo = nt.ParamRepo([weight, L.BiasParam("b", torch.randn(2, dtype=dtype)), L.MatrixParam("m", weight.trans.T)])
    repo.save(tmp_path / "a.nerv")
    loaded = nt.ParamRepo.load(tmp_path / "a.nerv", dtype=dtype)
    assert list(loaded) == ["w", "b", "m"]
    for id, param in loaded.items():
        assert (type(param), param.info) == (type(repo[id]), repo[id].info)
        assert param.trans.equal(repo[id].trans)


def test_chunks_of_other_types_are_kept_and_never_taken_for_missing(tmp_path):
    write_nerv(
        tmp_path / "a.nerv", [Chunk("a_ltp", "my.Type", [np.ones((1, 2)), np.zeros((2, 1))], {"info": {"k": 1}})]
    )
    repo = nt.ParamRepo.load(tmp_path / "a.nerv")
    repo.save(tmp_path / "b.nerv")
    (chunk,) = read_nerv(tmp_path / "b.nerv").values()
    assert (chunk.type, len(chunk.matrices), chunk.metadata) == ("my.Type", 2, {"info": {"k": 1}})
    with pytest.raises(ValueError, match="'a_ltp', but that chunk is not of a parameter type"):
        L.AffineLayer("a", 1, 2).init(repo)


def test_an_id_cannot_come_twice(tmp_path):
    nt.ParamRepo([L.BiasParam("b", [1.0])]).save(tmp_path / "a.nerv")
    with pytest.raises(ValueError, match=r"a\.nerv: an earlier file has a parameter 'b'"):
        nt.ParamRepo.load(tmp_path / "a.nerv", tmp_path / "a.nerv")


def test_a_frozen_param_is_not_trained():
    layer, x = L.AffineLayer("a", 1, 1), torch.ones(1, 1)
    layer.init(nt.ParamRepo([L.LinearTransParam("a_ltp", [[2.0]], frozen=True)]))
    layer.back_propagate([x], [None], [x], [x])
    layer.update(nt.SGD(0.5, wcost=0.1))
    assert [param.trans.item() for param in layer.get_params().values()] == [2, -0.5]


@pytest.mark.parametrize("info", [None, {"message": "x"}, "a note"])
def test_a_chunk_file_keeps_rates_and_freezing_beside_any_info(tmp_path, info):
    settings = {"a": (0.25, False), "b": (1.0, True), "c": (1.0, False)}
    params = [L.BiasParam(id, [1.0], info=info, rate=rate, frozen=frozen) for id, (rate, frozen) in settings.items()]
    L.ParamRepo(params).save(tmp_path / "a.nerv")
    loaded = L.ParamRepo.load(tmp_path / "a.nerv")
    assert {id: (param.rate, param.frozen) for id, param in loaded.items()} == settings
    assert [param.info for param in [*params, *loaded.values()]] == [info] * 6


@pytest.mark.parametrize("settings", [3, {"rate": "fast", "frozen": False}, {"rate": -1, "frozen": False}])
def test_a_bad_rate_in_a_chunk_file_is_named(tmp_path, settings):
    chunk = Chunk("a_bp", "nerv.BiasParam", [np.ones((1, 2))], {"info": {"nerv_torch": settings}})
    write_nerv(tmp_path / "a.nerv", [chunk])
    with pytest.raises(ValueError, match=r"a\.nerv: info\.nerv_torch of 'a_bp'"):
        L.ParamRepo.load(tmp_path / "a.nerv")
