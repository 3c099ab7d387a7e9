"""Exported programs, live and saved, against their modules."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim, export
from torch.nn import functional

import strop


class Function(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def saved(program):
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture(params=["live", "saved"])
def opened(request):
    torch.manual_seed(0)
    return lambda program, **options: strop.Session(
        program if request.param == "live" else saved(program), cache=False, threads=1, **options
    )


def assert_agrees(session, module, *inputs):
    got = session(*inputs)
    with torch.no_grad():
        expected = module(*inputs)
    got, expected = (x if isinstance(x, tuple) else (x,) for x in (got, expected))
    for x, y in zip(got, expected, strict=True):
        np.testing.assert_allclose(x, np.asarray(y), rtol=1e-4, atol=1e-5, strict=True)


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, features, extras, *, times):
        return {"logits": self.layer(features) * times, "nothing": None, "pair": (extras["mask"].view(-1, 2), features)}


def test_names_sizes_and_guards(opened):
    module, rows = Named(), Dim("rows", min=3, max=9)
    sizes = {"features": {0: rows}, "extras": {"mask": {0: 2 * rows}}, "times": None}
    session = opened(export(module, (torch.ones(4, 3), {"mask": torch.ones(8)}), {"times": 3}, dynamic_shapes=sizes))
    assert [x.name for x in session.inputs] == ["features", "extras_mask"]
    assert [x.name for x in session.outputs] == ["logits", "pair.0", "pair.1"]
    x = torch.randn(7, 3)
    np.testing.assert_allclose(session(x, torch.ones(14))[0], module.layer(x).detach() * 3, atol=1e-5)
    for count, length, message in [(10, 20, "from 3 to 9, got 10"), (2, 4, "from 3 to 9, got 2"), (4, 10, "agree")]:
        with pytest.raises(strop.InputError, match=message):
            session(torch.ones(count, 3), torch.ones(length))


def test_a_branch_that_the_exporter_took_is_guarded(opened):
    module = Function(lambda _, x: x + 1 if x.shape[0] % 3 == 1 and x.shape[0] ** 0.5 < 4 else x - 1)
    session = opened(export(module, (torch.ones(4),), dynamic_shapes=(({0: Dim.AUTO},),)))
    assert_agrees(session, module, torch.ones(7))
    for length in (5, 19):
        with pytest.raises(strop.InputError, match="exported on the condition"):
            session(torch.ones(length))


def test_static_sizes_cannot_change(opened):
    with pytest.raises(strop.InputError):
        opened(export(nn.Linear(3, 2), (torch.ones(1, 3),)), shapes={"input": (4, 3)})


def remember(self, x, position):
    earlier = self.cache[0]  # a view, which must see the write
    self.cache[:, position] = x
    self.cache.t()[1].mul_(0.5)
    self.count += 1
    return earlier + self.count


@pytest.mark.parametrize("decomposed", [False, True])
def test_changed_buffers_are_state(opened, decomposed):
    module = Function(remember, cache=torch.zeros(2, 5), count=torch.tensor(0))
    program = export(copy.deepcopy(module), (torch.ones(2, 1), torch.tensor([0])))
    session = opened(program.run_decompositions() if decomposed else program)
    for _ in range(2):
        fresh = copy.deepcopy(module)
        for position in (1, 3, 1):
            assert_agrees(session, fresh, torch.randn(2, 1), torch.tensor([position]))
        session.reset()


def test_a_batch_norm_in_training_keeps_its_statistics(opened):
    module = Function(lambda self, x: (self.norm(x), self.norm.running_var * 1))
    module.norm = nn.BatchNorm1d(3)
    session = opened(export(copy.deepcopy(module), (torch.ones(4, 3),)))
    for _ in range(3):
        assert_agrees(session, module, torch.randn(4, 3))


def through_views(_, x):
    y = x * 1
    same, other = y.reshape(-1), y.t().reshape(-1)  # a view, and a copy
    y.contiguous()[0].add_(1)
    y.t().contiguous().zero_()
    y.to(torch.float32).diagonal().neg_()
    y.to(torch.float32, copy=True).zero_()
    with torch.no_grad():
        same[::5] = 9
    y.split(2, 1)[1].mul_(2)
    y.as_strided((2,), (3,), 1).add_(y[0, 0])
    return y, same, other


def counted_loop(_, x):
    return torch.while_loop(lambda i, y: y.sum() < 100, lambda i, y: (i + 1, y.abs() * 2), (torch.tensor(0), x))


def rotary(_, x):
    turn = torch.polar(torch.ones(2), torch.arange(2.0))
    return torch.view_as_real(torch.view_as_complex(x.reshape(-1, 2, 2)) * turn[None]).flatten(1)


def from_data(_, x):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    return torch.ones(count) * x.max().item(), x[x > 0]


FUNCTIONS = [through_views, counted_loop, rotary, from_data]
FUNCTIONS += [lambda _, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))]
FUNCTIONS += [lambda _, x: functional.interpolate(x[None, None], scale_factor=1.5)]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_functions(opened, function):
    module = Function(function)
    session = opened(export(module, (torch.randn(3, 4),), dynamic_shapes=(({0: Dim.AUTO},),)))
    for rows in (3, 5):
        assert_agrees(session, module, torch.randn(rows, 4))


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(layer):
    module = Function(lambda self, x: self.layer(x)[0])
    module.layer = layer(3, 4, 2, batch_first=True, bidirectional=True)
    assert_agrees(strop.Session(export(module, (x := torch.randn(2, 5, 3),)), cache=False), module, x)


def test_a_changed_input_is_another_output(opened):
    x = torch.ones(3)
    results = opened(export(Function(lambda _, x: x.add_(1) * 2), (x.clone(),))).run({"inputs_0": x})
    assert {name: y[0] for name, y in results.items()} == {"mul": 4, "inputs_0_after": 2} and x[0] == 1


def test_a_session_keeps_the_weights_that_it_was_opened_with():
    module, x = nn.Linear(300, 300, bias=False), torch.randn(1, 300)
    session, before = strop.Session(export(module, (x,)), cache=False), copy.deepcopy(module)
    module.weight.data.zero_()
    assert_agrees(session, before, x)
    assert_agrees(pickle.loads(pickle.dumps(session)), before, x)


def test_parameters_can_be_trained_by_their_names():
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()
    x, target = torch.randn(5, 3), torch.randn(5, 2)
    trainer = strop.Trainer(saved(export(module, (x,))), loss="mse")
    functional.mse_loss(module(x), target).backward()
    gradients = trainer.gradients({"input": x.numpy()}, target.numpy())
    assert gradients.keys() == dict(module.named_parameters()).keys()
    for name, parameter in module.named_parameters():
        np.testing.assert_allclose(gradients[name], parameter.grad, atol=1e-5)


def test_missing_operators_are_one_error(opened):
    with pytest.raises(strop.UnsupportedError, match=r"not have: aten\.digamma\.default, aten\.lgamma\.default"):
        opened(export(Function(lambda _, x: x.lgamma() + x.digamma()), (torch.ones(3),)))


def test_scan_and_map(opened):
    def function(_, x):
        last, sums = scan(lambda total, row: (total + row, total * row), torch.zeros(4), x)
        return last, sums, map_rows(lambda row, y: row.sin() + y, x, last)

    module, x = Function(function), torch.randn(3, 4)
    assert_agrees(opened(export(module, (x,))), module, x)
