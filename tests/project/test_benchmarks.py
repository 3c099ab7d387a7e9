"""The benchmark's judgement and arithmetic. Nothing here depends on a speed."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import strop
from benchmarks import engines, long_graphs, loops, many_cores, networks, other_cpus, report, suites
from benchmarks.cases import Case
from benchmarks.race import Race, race
from benchmarks.work import operations

WANT = np.array([100, 110, 120, 130], np.int16)


@pytest.mark.parametrize(
    ("got", "rule", "fault"),
    [
        (WANT + 1, {}, None),
        (WANT + 1, {"zero_point": 115}, "off by 0.089"),
        (WANT + 1, {"labels": True}, "off by 1"),
        (WANT * np.int16([1, 1, 0, 0]), {"head": 2}, None),
        (WANT * np.int16([1, 1, 0, 0]), {}, "off by"),
        (WANT[None], {}, "is int16[1, 4]"),
        (WANT.astype(np.int32), {}, "is int32"),
    ],
)
def test_answers_are_judged_by_their_rule(got, rule, fault):
    found = Case(Path(), [], [WANT], [{"tolerance": 0.03, **rule}]).fault([got])
    assert fault in found if fault else found is None


def test_nan_is_wrong():
    assert Case(Path(), [], [np.ones(2)], [{"tolerance": 1}]).fault([np.array([1, np.nan])])


def test_the_ratio_pairs_rounds_with_the_fastest_peer():
    result = Race({"strop": [1, 10, 2], "slow": [9, 90, 18], "fast": [3, 15, 4]})
    assert (result.fastest_peer, result.ratio) == ("fast", 2)


def test_each_group_has_its_own_mean():
    seconds = {"transformer": (1, 3), "slow": (0.5e-3, 2e-3), "slower": (1, 16), "tiny": (2e-3, 1e-4)}
    races = {name: Race({"strop": [own], "peer": [peer]}) for name, (own, peer) in seconds.items()}
    rows = [report.Row(name, report.group_of(name == "transformer", x), 1, x, None, 1) for name, x in races.items()]
    assert [means[1] for means in report.geometric_means(rows).values()] == pytest.approx([3, 8, 0.05])


def test_a_wrong_peer_is_not_timed(monkeypatch):
    monkeypatch.setitem(engines.ENGINES, "OpenVINO", (lambda case, threads: lambda: case.inputs, (".onnx",)))
    result = race(suites.built(networks.one_operator, 1, 16), threads=1, rounds=2)
    assert {name: len(times) for name, times in result.seconds.items()} == {"strop": 2, "ONNX Runtime": 2}
    assert result.faults["OpenVINO"].startswith("wrong")


@pytest.mark.slow
@pytest.mark.parametrize(("build", "published"), [(networks.resnet50, 4.09e9), (networks.mobilenet_v2, 0.3e9)])
def test_multiply_adds_are_the_published_ones(build, published):
    assert operations(suites.built(build, 1, 3, 224, 224)) / 2 == pytest.approx(published, rel=0.01)


@pytest.mark.slow
def test_the_command(models, monkeypatch, tmp_path, capsys):
    from benchmarks.__main__ import main

    files = ["--json", str(tmp_path / "r.json"), "--chart", str(tmp_path / "r.svg")]
    monkeypatch.setattr(sys, "argv", ["", "tengine_mnist", "resnet8_fp32", "--threads", "1", "--rounds", "1", *files])
    assert main() == 0
    rows = json.loads((tmp_path / "r.json").read_text())["rows"]
    assert [set(row["seconds"]) - {"strop", "OpenVINO"} for row in rows] == [{"ONNX Runtime"}, {"LiteRT"}]
    assert "| tiny models | 1 | 2 |" in capsys.readouterr().out
    assert "mlperf_resnet8_fp32" in (tmp_path / "r.svg").read_text()


@pytest.mark.parametrize("name", long_graphs.GRAPHS)
def test_the_long_graphs_are_sound_models(name):
    model = long_graphs.GRAPHS[name](12).SerializeToString()
    session = strop.Session(model)
    shape = [size if isinstance(size, int) else 5 for size in session.inputs[0].shape]
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    (wanted,) = onnxruntime.InferenceSession(model).run(None, {"input": x})
    np.testing.assert_allclose(session(x), wanted, atol=1e-4)


def test_chunks_are_dealt_out_as_the_pool_does():
    assert many_cores.makespan([4, 1, 1, 1], [9, 3, 9, 9], [1, 1]) == 5  # the second thread helps the first
    assert many_cores.makespan([1, 1], [1, 1], [1, 0.5]) == 2
    assert many_cores.makespan([1] * 6, [1] * 6, [1, 0.5]) == 4


def test_the_stand_in_pool_does_every_task():
    case = suites.built(networks.matmul, 256, 256)
    pool = many_cores.SerialPool(16)
    assert case.fault([pool.session(case)(*case.inputs)]) is None
    assert np.count_nonzero(pool.launches[0]) > 1


@pytest.mark.parametrize("target", sorted({target for _, target in other_cpus.CPUS.values()}))
def test_no_product_loop_spills(target):
    for graph in other_cpus.graphs().values():
        found = list(loops.product_loops(loops.assembly(graph, target)))
        assert found
        assert not any(loop.spills for loop in found)


def test_a_spill_is_noticed():
    multiplies = ["vfmadd231ps %ymm1, %ymm2, %ymm3"] * 8
    text = "\n".join(["conv_1:", ".L1: # Inner Loop", *multiplies, "vmovaps %ymm3, (%rsp) # 32-byte Spill", "jne .L1"])
    assert [(loop.kernel, loop.spills) for loop in loops.product_loops(text)] == [("conv_1", 1)]
