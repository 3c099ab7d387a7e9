"""The subgraphs of ONNX Runtime's search operators, as steps from tokens to the next token's logits.

Their inputs and outputs are told by the names that ONNX Runtime prescribes: an output `present…` is the next `past…`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from strop.builder import GraphBuilder
from strop.errors import ModelError, UnsupportedError
from strop.formats.common.registry import check_rank
from strop.formats.onnx.proto import readable
from strop.formats.onnx.read.containers import as_tensor
from strop.formats.onnx.read.registry import Node
from strop.formats.onnx.read.scope import Subgraph
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import F32, I32

Tensors: TypeAlias = dict[str, Value]


def _call(b: GraphBuilder, graph: Subgraph, given: Mapping[str, Value], rows: Dim) -> Tensors:
    """Its outputs, under the names that they have as inputs. A past that is not given is empty."""
    arguments = []
    for info, kind in zip(graph.graph.input, graph.takes, strict=True):
        name, sizes = readable(info.name), [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        if name in given:
            arguments.append(b.cast(given[name], given[name].dtype if kind.dtype is None else kind.dtype))
        elif name.startswith("past") and len(sizes) in (4, 5):
            arguments.append(b.full([*sizes[:-4], rows, sizes[-3], 0, sizes[-1]], 0, kind.dtype))
        else:
            raise UnsupportedError(f"its subgraph's input {name!r} is not supported")
    names = (readable(info.name).replace("present", "past", 1) for info in graph.graph.output)
    return {name: as_tensor(x, "an output") for name, x in zip(names, graph(*arguments), strict=True)}


def _last_logits(b: GraphBuilder, outputs: Tensors) -> Value:
    if "logits" not in outputs:
        raise ModelError("its subgraph gives no logits")
    check_rank(logits := outputs.pop("logits"), "3", "the logits")
    return b.cast(logits[:, -1], F32)


def rows_of(b: GraphBuilder, tensors: Mapping[str, Value], rows: Value) -> Tensors:
    """A past of rank 5 holds keys and values, so its rows are its second axis."""
    return {name: b.gather(x, rows, int(x.rank == 5)) for name, x in tensors.items()}


@dataclass
class Decoder:
    """`fixed` are the inputs that stay the same at every step. Each has a row for each beam."""

    b: GraphBuilder
    graph: Subgraph
    fixed: Tensors
    takes_all_tokens: bool = False

    def step(self, sequences: Value, state: Tensors) -> tuple[Value, Tensors]:
        b, state = self.b, dict(state)
        if "position_ids" in state:
            state["attention_mask"] = b.pad(state["attention_mask"], [0, 0], [0, 1], fill=1)
            state["position_ids"] += 1
        tokens = sequences if self.takes_all_tokens else b.narrow(sequences, 1, sequences.shape[1] - 1, 1)
        outputs = _call(b, self.graph, self.fixed | state | {"input_ids": tokens}, sequences.shape[0])
        return _last_logits(b, outputs), {name: outputs.get(name, x) for name, x in state.items()}


def start(
    b: GraphBuilder, node: Node, x: Value, mask: Value | None, prompt: Value | None, owners: Value
) -> tuple[Decoder, Value, Value, Tensors]:
    """The decoder, the first tokens, their logits and the state. `owners` is the item of the batch for each beam."""
    graph, batch, kind = node["decoder"], x.shape[0], node.choice("model_type", 0, {0: "GPT", 1: "T5", 2: "Whisper"})
    if kind != "Whisper":
        check_rank(x, "2", "the tokens")
        present = ~b.map("equal", x, node["pad_token_id"])
        # T5's input may end in its padding token, so only those before the first other token are padding.
        counts = b.cumulate("add", b.cast(present, I32), 1)
        mask = mask or b.cast(present if kind == "GPT" else counts > 0, I32)
    if kind == "GPT":
        assert mask
        given = {"input_ids": x, "attention_mask": mask, "position_ids": b.where(present, counts - 1, 0)}
        outputs = _call(b, node.get("init_decoder", graph), given, batch)
        logits = b.gather(_last_logits(b, outputs), owners)
        state = outputs | {"attention_mask": mask, "position_ids": counts[:, -1:] - 1}
        return Decoder(b, graph, {}), b.gather(x, owners), logits, rows_of(b, state, owners)

    prompt = prompt or b.full([batch, 1], node["decoder_start_token_id"], I32)
    given = {"encoder_input_ids": x, "decoder_input_ids": prompt} | ({"encoder_attention_mask": mask} if mask else {})
    encoded = rows_of(b, given | _call(b, node["encoder"], given, batch), owners)
    sequences, state = encoded["decoder_input_ids"], {name: y for name, y in encoded.items() if "_self_" in name}
    length = [dim for info in graph.graph.input[:1] for dim in info.type.tensor_type.shape.dim[1:]]
    decoder = Decoder(b, graph, encoded, takes_all_tokens=not any(dim.HasField("dim_value") for dim in length))
    if "logits" not in encoded:  # the encoder leaves the first step to the decoder
        state = _call(b, graph, encoded | {"input_ids": sequences}, owners.size)
        return decoder, sequences, _last_logits(b, state), state
    return decoder, sequences, _last_logits(b, encoded), state
