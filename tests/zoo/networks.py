"""Builds an architecture with random weights, and exports it. It needs PyTorch and transformers."""

import contextlib
import gc
import inspect
import io
import logging
import math
import os
import warnings

import numpy as np
import torch
import transformers
import transformers.masking_utils

from tests.zoo import exports
from tests.zoo.architectures import SMALL, VOCABULARY

torch.set_num_threads(1)
gc.set_threshold(200_000)  # the exporters make millions of objects
os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"  # ONNX has no operator for these assertions
# No input packs several sequences into a row. The search for them uses an operator that TorchScript cannot export.
transformers.masking_utils.find_packed_sequence_indices = lambda position_ids: None


def small_config(config_class, settings):
    """A configuration with small sizes, in its nested ones too. `settings` has the last word."""
    chosen = {}
    nested = config_class.sub_configs
    # A default backbone may need timm, so the one that replaces it is made first.
    if "backbone_config" in settings:
        backbone = dict(settings["backbone_config"])
        chosen["backbone_config"] = small_config(transformers.CONFIG_MAPPING[backbone.pop("model_type")], backbone)
    small = {}
    for name, value in vars(config_class(**chosen)).items():
        if name in nested and value is not None and name not in chosen:
            chosen[name] = small_config(type(value), settings.get(name, {}))
        elif type(value) is int and name in SMALL:
            small[name] = SMALL[name]
        elif type(value) is int and name.endswith(("_token_id", "_index")) and value >= VOCABULARY:
            small[name] = 1
    fields = inspect.signature(config_class).parameters  # the others are derived from these
    return config_class(**{name: x for name, x in small.items() if name in fields} | settings | chosen)


def randomise(model):
    """Gives every layer a gain near 1.

    transformers' own start would hide faults: its biases are 0, its scales 1 or tiny, and its weights so small that
    attention is uniform and residual branches hardly count.
    """
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            if not tensor.is_floating_point() or not tensor.numel():
                continue
            if name in ("running_var", "original0", "weight_g"):
                tensor.uniform_(0.7, 1.3)
            elif name == "running_mean" or (is_parameter and "bias" in name and tensor.ndim == 1):
                tensor.normal_(0, 0.1)
            elif name in ("embed", "embed_sum"):  # a codec's codebook
                tensor.normal_(0, 0.5)
            elif not is_parameter:
                continue
            elif tensor.squeeze().ndim <= 1 and not isinstance(module, torch.nn.Linear | torch.nn.Conv1d):
                tensor.uniform_(0.6, 1.2)
            elif isinstance(module, torch.nn.Embedding) or "bias" in name:
                tensor.normal_(0, 0.5)
            else:
                tensor.normal_(0, fan_in(module, tensor) ** -0.5)


def fan_in(module, weight):
    if isinstance(module, torch.nn.ConvTranspose1d | torch.nn.ConvTranspose2d):
        return weight.numel() / module.out_channels / math.prod(module.stride)
    if isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d):
        return weight[0].numel()
    return weight.shape[-1]


def calibrate(network):
    """Runs once, to give batch norms the statistics of their inputs, and to turn down convolutions that are too loud.

    Otherwise a deep network forgets its input, or magnifies rounding errors until no two engines agree.
    """

    def measure(norm, inputs):
        channels = inputs[0].transpose(0, 1).flatten(1)
        norm.running_mean.copy_(channels.mean(1))
        norm.running_var.copy_(channels.var(1, correction=0) + 0.1 * channels.var())

    def turn_down(convolution, inputs, output):
        factor = min(1.0, 0.5 / output.square().mean().sqrt().item())
        for weight in convolution.parameters(recurse=False):
            weight.mul_(factor)
        return output * factor

    with contextlib.ExitStack() as hooks:
        for module in network.modules():
            if getattr(module, "running_var", None) is not None:
                hooks.enter_context(module.register_forward_pre_hook(measure))
            elif type(module) in (torch.nn.Conv1d, torch.nn.ConvTranspose1d):
                hooks.enter_context(module.register_forward_hook(turn_down))
        network(network.feeds(0))


def random_tensor(kind, shape):
    if kind == "normal":
        return torch.randn(shape)
    if kind == "tokens":
        return torch.randint(4, VOCABULARY, shape)
    if kind == "boxes":
        return torch.randint(0, 100, shape).sort().values
    if kind == "points":
        return torch.rand(shape) * 32
    mask = torch.ones(shape, dtype=torch.int64)
    for row in range(1, shape[0]):  # each row has more padding than the one before it
        mask[row, ..., shape[-1] - row * shape[-1] // 5 :] = 0
    if kind == "causal mask":  # the padding follows the first token, so that every token has one to attend to
        return mask.flip(-1).roll(1, -1)
    return mask


class Network(torch.nn.Module):
    """A model that takes a list of tensors and gives a tuple of them, as both exporters want."""

    def __init__(self, architecture):
        super().__init__()
        torch.manual_seed(0)
        model_class = getattr(transformers, architecture.model_class)
        self.model = model_class(small_config(model_class.config_class, architecture.settings))
        self.inputs, self.tensors = architecture.inputs, dict(architecture.inputs.tensors)
        self.eval().requires_grad_(False)
        randomise(self.model)
        for name, value in architecture.fixed_weights.items():
            self.model.get_parameter(name).fill_(value)
        if self.inputs.has_past:
            cache = self.model(
                random_tensor("tokens", (1, 2)), past_key_values=transformers.DynamicCache(), use_cache=True
            )
            for index, layer in enumerate(cache.past_key_values.layers):
                for name, x in (("key", layer.keys), ("value", layer.values)):
                    self.tensors[f"past.{index}.{name}"] = ("normal", "batch", x.shape[1], "past", x.shape[3])
        calibrate(self)

    def forward(self, tensors):
        count = len(self.inputs.tensors)
        arguments = dict(zip(self.inputs.tensors, tensors[:count], strict=True)) | self.inputs.arguments
        cache = transformers.DynamicCache()
        if self.inputs.has_past:
            for index, start in enumerate(range(count, len(tensors), 2)):
                cache.update(tensors[start], tensors[start + 1], index)
            arguments |= {"past_key_values": cache, "use_cache": True}
        result = self.model(**arguments)
        outputs = [result] if torch.is_tensor(result) else [x for x in result.values() if torch.is_tensor(x)]
        return (*outputs, *(x for layer in cache.layers for x in (layer.keys, layer.values)))

    def feeds(self, case):
        return [random_tensor(kind, self.inputs.shape(axes, case)) for kind, *axes in self.tensors.values()]

    def free_axes(self):
        """For each input, the names of its free axes by their positions."""
        return [
            {
                position: axis
                for position, axis in enumerate(axes)
                if len({self.inputs.shape([axis], case) for case in range(3)}) > 1
            }
            for _, *axes in self.tensors.values()
        ]


def sample(network, case):
    feeds = network.feeds(case)
    return dict(zip(network.tensors, (x.numpy() for x in feeds), strict=True)), [x.numpy() for x in network(feeds)]


def left_padded(network, feeds):
    """A sample whose first tokens see nothing. Exports differ from PyTorch on those, so ONNX Runtime will judge it."""
    feeds = feeds | {"attention_mask": np.roll(feeds["attention_mask"], -1, -1)}
    return feeds, [x.numpy() for x in network([torch.from_numpy(x) for x in feeds.values()])]


def samples_of(network):
    """Feeds and outputs at the three shapes. It refuses a network whose outputs would not show a wrong answer."""
    torch.manual_seed(1)
    samples = [sample(network, case) for case in range(3)]
    if any(kind == "causal mask" for kind, *_ in network.tensors.values()):
        samples.append(left_padded(network, samples[-1][0]))
    if any(np.isnan(x).any() for _, outputs in samples for x in outputs):
        raise ValueError("the network gives NaN")
    change = exports.distance(sample(network, 0)[1][0], samples[0][1][0])
    if change < 100 * exports.TOLERANCE:
        raise ValueError(f"other inputs change the network's first output by only {change:.1e}")
    return samples


def pad_by_integers(network):
    """EnCodec and Mimi compute their padding in tensors, which torch.export cannot follow. The sizes stay the same."""
    for module in network.modules():
        if hasattr(module, "_get_extra_padding_for_conv1d"):
            for name in ("stride", "kernel_size", "padding_total", "padding_left", "padding_right"):
                if hasattr(module, name):
                    value = int(getattr(module, name))
                    delattr(module, name)
                    setattr(module, name, value)
            module._get_extra_padding_for_conv1d = lambda x, stride=module.stride: -x.shape[-1] % stride


def free_sizes(network):
    return ([dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in network.free_axes()],)


def write(network, exporter, feeds, output_count, path, opset=17):
    if exporter == "dynamo":
        pad_by_integers(network)
        options = {"dynamo": True, "dynamic_shapes": free_sizes(network), "external_data": False, "verbose": False}
    else:
        free = dict(zip(network.tensors, network.free_axes(), strict=True))
        options = {"dynamo": False, "dynamic_axes": free, "opset_version": opset}
    tensors = [torch.from_numpy(x) for x in feeds.values()]
    output_names = [f"output_{index}" for index in range(output_count)]
    torch.onnx.export(network, (tensors,), path, input_names=list(feeds), output_names=output_names, **options)


@contextlib.contextmanager
def quietly():
    logging.disable(logging.CRITICAL)
    chatter = io.StringIO()
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(chatter),
        contextlib.redirect_stderr(chatter),
    ):
        yield


def export(architecture, exporter, folder):
    with quietly():
        network = Network(architecture)
        samples = samples_of(network)
        feeds, outputs = samples[0]
        try:
            try:
                write(network, exporter, feeds, len(outputs), folder / "model.onnx")
            except Exception:
                if exporter == "dynamo":
                    raise
                # What a user would try next.
                network.model.set_attn_implementation("eager")
                write(network, exporter, feeds, len(outputs), folder / "model.onnx", opset=20)
        except Exception as error:
            exports.give_up(folder, f"the exporter fails: {exports.root_cause(error)}")
        else:
            exports.record(folder, samples)
