"""A network's inputs, its layers in order, and its outputs: the blobs that no layer consumes."""

import contextlib
from collections.abc import Sequence
from typing import Any

from strop.builder import GraphBuilder
from strop.errors import ModelError, NoWeights, UnsupportedError
from strop.files.model_file import ModelFile
from strop.formats.caffe.read.operators.shaping import declared_inputs
from strop.formats.caffe.read.pairing import NETWORK, WEIGHTS, partner
from strop.formats.caffe.read.registry import OPERATORS, SHAPE, Layer
from strop.formats.caffe.read.text import Message, parse, typed
from strop.formats.caffe.read.weights import blobs_by_layer
from strop.formats.common import custom
from strop.formats.common.made_up import NOTICE
from strop.formats.common.registry import refuse_signature, refuse_unknown
from strop.formats.identify import CAFFEMODEL, matches
from strop.ir.graph import Value
from strop.ir.types import Array

_NET = {"name": "", "input": [str], "input_dim": [int], "input_shape": [SHAPE], "layer": [dict], "layers": [dict]}
_STATE = {"state": {"level": 0, "stage": [str], "phase": None}}
_RULE = {"phase": str, "min_level": -(2**31), "max_level": 2**31, "stage": [str], "not_stage": [str]}
_LAYER = {"name": "", "type": "", "bottom": [str], "top": [str], "include": [_RULE], "exclude": [_RULE]}
# The fields of a layer that serve training, or pick a way to compute, in Caffe and in Intel's and NVIDIA's forks.
_IDLE = """phase loss_weight param blobs propagate_down transform_param loss_param blobs_lr weight_decay blob_share_mode
    engine quantization_param forward_type backward_type forward_math backward_math cudnn_math_override debug
    sigmoid_param tanh_param"""
# Likewise for the whole net. The last two plan its memory, in forks for video.
_IDLE_IN_NET = """force_backward debug_info engine compile_net_state multinode default_forward_type
    default_backward_type default_forward_math default_backward_math default_conv_algos_override
    default_cudnn_math_override global_grad_scale global_grad_scale_adaptive reduce_buckets eltwise_mem_sharing
    mem_param richness"""
_KNOWN = {*_LAYER, *_IDLE.split(), *(operator.block for operator in OPERATORS.values())}


def read(file: ModelFile, b: GraphBuilder, signature: str | None = None) -> None:
    refuse_signature(signature, "Caffe")
    text = partner(file, NETWORK) if matches(CAFFEMODEL, file.data) else file.data
    if text is None:
        raise ModelError(f"it holds a Caffe network's weights: give its path, with the {NETWORK} file beside it")
    net = _net(parse(text))
    layers = _deployed_layers(net)
    weights = _weights(file, file.data if text is not file.data else None, layers)
    b.metadata.update(({"name": net["name"]} if net["name"] else {}) | (NOTICE if weights is None else {}))

    sizes = net["input_dim"]
    shapes = [shape["dim"] for shape in net["input_shape"]] or [sizes[i : i + 4] for i in range(0, len(sizes), 4)]
    blobs = dict(zip(net["input"], declared_inputs(b, net["input"], shapes), strict=True))
    unconsumed = dict.fromkeys(blobs)
    for index, layer in enumerate(layers):
        with b.at(f"layer {index} {layer['name']!r} ({layer['type']})"):
            if absent := [name for name in layer["bottom"] if name not in blobs]:
                raise ModelError(f"no earlier layer gives its input {absent[0]!r}")
            if again := [name for name in layer["top"] if name in blobs and name not in layer["bottom"]]:
                raise ModelError(f"an earlier layer gives its output {again[0]!r} too")
            tops = _lowered(b, layer, [blobs[name] for name in layer["bottom"]], weights, index)
        for name in layer["bottom"]:
            unconsumed.pop(name, None)
        for name, value in zip(layer["top"], tops, strict=True):
            blobs[name], unconsumed[name] = b.name(value, name), None
    if not unconsumed:
        raise ModelError("it has no outputs")
    for name in unconsumed:
        b.output(name, blobs[name])


def _net(message: Message) -> dict[str, Any]:
    for name, values in message.items():
        if name not in _NET and any(isinstance(value, dict) and "top" in value for value in values):
            raise ModelError(f"it has a layer that is called {name!r}, and not 'layer'")
    return typed(message, _NET | _STATE | dict.fromkeys(_IDLE_IN_NET.split()), strict=True)


def _described(index: int, message: Message) -> dict[str, Any]:
    try:
        own = {name: values for name, values in message.items() if name in _LAYER}
        return typed(own, _LAYER, strict=True) | {"message": message}
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"layer {index}: {error}") from None


def _deployed_layers(net: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of the test phase, with the old syntax's types (INNER_PRODUCT) spelled the new way."""
    if any("layer" in message for message in net["layers"]):
        raise UnsupportedError("it has Caffe's first syntax, of 2013: convert it with upgrade_net_proto_text")
    layers = [_described(index, message) for index, message in enumerate((*net["layers"], *net["layer"]))]
    layers = [layer for layer in layers if _is_included(layer, net["state"])]
    if not layers:
        raise ModelError("the prototxt holds no layers")
    spellings = {name.upper(): name for name in OPERATORS}
    for layer in layers:
        layer["type"] = spellings.get(layer["type"].replace("_", "").upper(), layer["type"])
    if missing := {x["type"] for x in layers if x["type"] not in OPERATORS and not custom.is_registered(x["type"])}:
        training = any(name.lower().endswith(("data", "loss", "accuracy")) for name in missing)
        advice = ". It is a network for training: use its deploy prototxt" * training
        raise UnsupportedError(f"it needs layers that strop does not have: {', '.join(sorted(missing))}{advice}")
    return layers


def _is_included(layer: dict[str, Any], state: dict[str, Any]) -> bool:
    stages = set(state["stage"])

    def holds(rule: dict[str, Any]) -> bool:
        staged = stages.issuperset(rule["stage"]) and stages.isdisjoint(rule["not_stage"])
        return (
            staged and rule["phase"] in (None, "TEST", "1") and rule["min_level"] <= state["level"] <= rule["max_level"]
        )

    return any(map(holds, layer["include"])) if layer["include"] else not any(map(holds, layer["exclude"]))


def _weights(file: ModelFile, data: memoryview | None, layers: list[dict[str, Any]]) -> dict[str, list[Array]] | None:
    """None if they are to be made up."""
    learners = [layer for layer in layers if layer["type"] in OPERATORS and OPERATORS[layer["type"]].learns]
    if data is None and learners:
        data = partner(file, WEIGHTS)
    if data is not None:
        return blobs_by_layer(data)
    if all(layer["type"] in ("Scale", "Bias") and len(layer["bottom"]) == 2 for layer in learners):
        return {}
    if not file.may_make_up_weights:
        raise NoWeights(f"it has no weights: give its path, with the {WEIGHTS} file beside it")
    return None


def _lowered(
    b: GraphBuilder, source: dict[str, Any], bottoms: list[Value], weights: dict[str, list[Array]] | None, seed: int
) -> Sequence[Value]:
    name, kind, tops, message = (source[key] for key in ("name", "type", "top", "message"))
    if kind not in OPERATORS:
        results = custom.call(b, kind, bottoms, _attributes(message))
    else:
        refuse_unknown("options", (field for field in message if field not in _KNOWN))
        operator = OPERATORS[kind]
        block = typed(message, {operator.block: dict})[operator.block] or {}
        operator.check(block, source["bottom"])
        options = typed(block, operator.schema, strict=True)
        layer = Layer(b, name, kind, tops, options, None if weights is None else weights.get(name, []), seed)
        results = operator.apply(b, layer, bottoms)
        if layer.used < len(layer.blobs or ()):
            raise ModelError(f"it takes {layer.used} blobs, but the caffemodel has {len(layer.blobs or ())} for it")
    if len(results) != len(tops):
        raise ModelError(f"it gives {len(results)} outputs, but names {len(tops)}")
    return results


def _attributes(message: Message) -> dict[str, Any]:
    """For a user's own layer: the fields of its blocks of options."""
    blocks = [x for name, values in message.items() if name.endswith("_param") for x in values if isinstance(x, dict)]
    return {name: value for block in blocks for name, value in _plain(block).items()}


def _plain(value: str | Message) -> Any:
    if isinstance(value, dict):
        return {name: _plain(x[0]) if len(x) == 1 else list(map(_plain, x)) for name, x in value.items()}
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(value)
    return {"true": True, "false": False}.get(value, value)
