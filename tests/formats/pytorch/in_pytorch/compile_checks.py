"""torch.compile with strop, against eager mode."""

import copy
import ctypes
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from strop.compat.pytorch import boundary
from strop.compat.pytorch.compiled import CompiledGraph
from strop.ops.attention import Attention
from strop.ops.reduction import Normalize
from strop.ops.spatial import Conv, Resize


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Every graph that is compiled during the test."""
    torch.compiler.reset()
    torch.manual_seed(0)
    found, session = [], boundary.Session
    monkeypatch.setattr(boundary, "Session", lambda graph, **options: found.append(graph) or session(graph, **options))
    return found


def fast(function, **options):
    return torch.compile(function, backend="strop", fullgraph=True, options={"cache": False}, **options)


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=2e-5, check_stride=True)


def network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 300)
    return nn.Sequential(*layers)  # the last weights are large enough to be hashed


def graph_with(weight):
    graphs = (x for x in gc.get_objects() if type(x) is CompiledGraph)
    return next(graph for graph in graphs if any(weight.data_ptr() in addresses for addresses in graph._sets))


def through_pointer(tensor):
    ctypes.c_float.from_address(tensor.data_ptr() + 4 * 9999).value += 5


def take_a_step(module):
    with torch.enable_grad():
        module(torch.randn(2, 3, 8, 8)).sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()


@torch.no_grad()
def test_no_change_to_the_weights_is_missed(graphs):
    module, x = network().eval(), torch.randn(2, 3, 8, 8)
    early_view = module[5].weight.detach().numpy()
    changes = [
        lambda: early_view.__setitem__((0, 0), 7),
        lambda: early_view.__setitem__((-1, -1), 7),
        lambda: through_pointer(module[5].weight),
        lambda: module[5].weight.data.neg_(),
        lambda: module[0].bias.data.add_(1),
        lambda: module[1].running_var.numpy().__imul__(2),
        lambda: module[0].weight.mul_(2),
        lambda: module.load_state_dict(network().state_dict()),
        lambda: module.load_state_dict(network().state_dict(), assign=True),
        lambda: setattr(module[5].weight, "data", torch.randn(300, 72)),
        lambda: take_a_step(module),
    ]
    module[1].bias.fill_(3)  # so that every weight counts
    compiled = fast(module)
    close(compiled(x), before := module(x))
    assert len(graphs[0].inputs) == 1, "the weights are not folded"
    graph = graph_with(module[0].bias)
    for change in changes:
        for known in graph._sets.values():
            known.patience = 0
        compiled(x)
        assert any(known.folded for known in graph._sets.values())
        change()
        assert not torch.allclose(module(x), before, atol=1e-3)
        close(compiled(x), before := module(x))


@torch.no_grad()
def test_weights_that_keep_changing_are_compiled_for_once(graphs):
    module, x = nn.Linear(4, 4), torch.randn(2, 4)
    compiled = fast(module)
    for _ in range(20):
        close(compiled(x), module(x))
        module.weight.data += 1
    assert [len(graph.inputs) for graph in graphs] == [1, 3]


@torch.no_grad()
def test_modules_of_one_class_keep_their_own_weights():
    modules, x = [network().eval() for _ in range(3)], torch.randn(1, 3, 8, 8)
    run = fast(lambda module, x: module(x))
    for module in modules * 2:
        close(run(module, x), module(x))


@torch.no_grad()
def test_a_program_goes_with_the_weights_that_it_was_folded_from():
    module, x = nn.Linear(4, 4), torch.randn(2, 4)
    compiled = fast(module)
    compiled(x)
    storage = weakref.ref(module.weight.untyped_storage())
    graph = graph_with(module.weight)
    module.weight.data = torch.randn(4, 4)
    gc.collect()
    assert storage() is None and not graph._sets


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.mix = nn.Embedding(10, 16), nn.LayerNorm(16), nn.Linear(16, 32)
        self.conv = nn.Conv2d(16, 4, 3, padding=1)

    def forward(self, tokens):
        q, k, v = (
            x.unflatten(2, (-1, 4)).transpose(1, 2)
            for x in self.mix(self.norm(self.table(tokens))).split([16, 8, 8], 2)
        )
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        image = y.transpose(2, 3).flatten(1, 2)[..., None].expand(-1, -1, -1, 3)
        return functional.interpolate(self.conv(functional.gelu(image)), scale_factor=2, mode="bilinear")


@torch.no_grad()
def test_layers_stay_whole_and_sizes_symbolic(graphs):
    module = Block()
    compiled = fast(module, dynamic=True)
    for shape in [(2, 5), (3, 9), (4, 2)]:
        torch.testing.assert_close(compiled(tokens := torch.randint(10, shape)), module(tokens), rtol=1e-4, atol=2e-5)
    (graph,) = graphs
    assert {Attention, Normalize, Conv, Resize} <= {type(node.op) for node in graph.nodes}


@pytest.mark.parametrize(
    ("make", "example"), [(network, lambda: torch.randn(4, 3, 8, 8)), (Block, lambda: torch.randint(10, (2, 5)))]
)
def test_training_follows_eager_mode(make, example, graphs):
    eager = make()
    module = copy.deepcopy(eager)
    runs = [
        (eager, torch.optim.SGD(eager.parameters(), 0.1)),
        (fast(module), torch.optim.SGD(module.parameters(), 0.1)),
    ]
    for _ in range(3):
        x = example()
        for run, optimizer in runs:
            optimizer.zero_grad()
            run(x).square().mean().backward()
            optimizer.step()
        close([x.grad for x in module.parameters()], [x.grad for x in eager.parameters()])
    close(module.state_dict(), eager.state_dict())  # the running statistics too
    assert len(graphs) == 2


def test_a_frozen_module_passes_a_gradient_to_its_input():
    module, x = network().eval().requires_grad_(False), torch.randn(2, 3, 8, 8, requires_grad=True)
    close(*(torch.autograd.grad(run(x).square().sum(), x) for run in (fast(module), module)))


def test_dropout_follows_the_seed_and_a_checkpoint_draws_the_same_again():
    drop, x = fast(lambda x: functional.dropout(x, 0.25)), torch.ones(4000, requires_grad=True)
    torch.manual_seed(1)
    first, second = drop(x), drop(x)
    torch.manual_seed(1)
    y = checkpoint(drop, x, use_reentrant=False)
    assert torch.equal(y, first) and not torch.equal(first, second)
    assert 0.7 < y.count_nonzero() / 4000 < 0.8
    close(torch.autograd.grad(y.sum(), x)[0], y.detach())


def test_outputs_share_memory_and_inputs_change_as_in_eager_mode():
    def function(x, image):
        x[1:].add_(1)
        y = x * 2
        return y, y.t()[1], x[0], image.relu(), x.shape[0], None

    x, image = torch.randn(3, 4), torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    own = x.clone()
    got, expected = fast(function)(own, image), function(x, image)
    for results in (got, expected):
        results[0].add_(1)
        results[2].zero_()
    close((own, *got), (x, *expected))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.complex64])
def test_types(dtype):
    x = torch.randn(5, 7, dtype=dtype)
    torch.testing.assert_close(fast(lambda x: x * x)(x), x * x)


def test_missing_operators_are_one_error():
    with pytest.raises(Exception, match=r"does not have: aten\.digamma\.default, aten\.lgamma\.default"):
        fast(lambda x: x.lgamma() + x.digamma())(torch.rand(3))


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="there is no option 'thread'"):
        torch.compile(lambda x: x + 1, backend="strop", options={"thread": 1})(torch.rand(3))


def test_filters_whose_size_varies():
    compiled = fast(lambda x, w: functional.conv1d(x, w, groups=x.shape[1]), dynamic=True)
    for channels, taps in [(4, 3), (6, 2)]:
        x, w = torch.randn(2, channels, 9), torch.randn(channels, 1, taps)
        close(compiled(x, w), functional.conv1d(x, w, groups=channels))


def test_a_tensor_that_is_written_in_the_code():
    close(fast(lambda x: x * torch.tensor([1.0, 2.0]))(torch.ones(2)), torch.tensor([1.0, 2.0]))
