"""A model in one GGUF file, or in several."""

import math
import re
from collections.abc import Iterator

import numpy as np

from strop.errors import ModelError, UnsupportedError
from strop.files import limits
from strop.files.containment import real
from strop.files.contents import Contents
from strop.files.gguf import Header, read_header
from strop.files.locations import sibling
from strop.files.model_file import ModelFile
from strop.ir.types import Array
from strop.language.architecture import Architecture, Layer, Rotary, Weights
from strop.language.reading import gguf_tokenizer, rotary
from strop.language.reading.families import FAMILIES, KNOWN, check_sizes
from strop.language.reading.settings import Settings
from strop.language.reading.weights import Tensors, byte_count, view
from strop.language.vocabulary import Vocabulary

_LAYER = {
    "attention_norm": "attn_norm",
    "o": "attn_output",
    "post_attention_norm": "post_attention_norm",
    "feed_forward_norm": "ffn_norm",
    "gate_up": "ffn_up",
    "post_feed_forward_norm": "post_ffw_norm",
    **{part: f"attn_{part}" for part in ("q", "k", "v", "qkv", "q_norm", "k_norm")},
    **{part: f"ffn_{part}" for part in ("gate", "up", "down")},
}
_NAMES = {part: f"blk.{{}}.{name}" for part, name in _LAYER.items()}
_NAMES |= {"embedding": "token_embd", "norm": "output_norm", "output": "output"}
_FACTORS, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    x: x for x in ("top_k", "top_p", "min_p")
}
_PART = r"(.*)-\d{5}-of-(\d{5})\.gguf"


class Gguf:
    def __init__(self, file: ModelFile, context: int | None) -> None:
        self.file, self._header = file, read_header(file.peek())
        self._all = Settings(self._header.metadata, "")
        if self._all.whole("split.no", 0):
            self.file = self._first_part()
            self._header = read_header(self.file.peek())
            self._all = Settings(self._header.metadata, "")
        if (kind := self._all.text("general.type", "model")) != "model":
            raise UnsupportedError(f"it is not a model: its general.type is {kind!r:.60}")
        families = {family.name: family for family in FAMILIES.values() if family.name != "mistral"}
        if (name := self._all.text("general.architecture")) not in families:
            raise UnsupportedError(f"it is a {name!r:.60} model, and {KNOWN}")
        self._family = families[name]
        self._all.refuse_unread("(?i)hadamard")  # a mark of weights that are stored rotated
        prefix = f"{name}."
        own = {key.removeprefix(prefix): x for key, x in self._all.values.items() if key.startswith(prefix)}
        self._own = Settings(own, prefix)
        self._tensors = {tensor.name: (tensor, part) for part, header in self._parts() for tensor in header.tensors}
        self.architecture = self._describe(context)

    def _part_names(self) -> list[str]:
        count = self._all.whole("split.count", 1)
        if count <= 1:
            return [self.file.name]
        limits.LAYERS.check(count, "the number of its files")
        if not (match := re.fullmatch(_PART, self.file.name)) or int(match[2]) != count:
            raise ModelError(f"it is one of {count} files, whose names must end like -00001-of-{count:05}.gguf")
        return [f"{match[1]}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]

    def _first_part(self) -> ModelFile:
        name = self._part_names()[0]
        self.file.peek(name)  # it must be in the same folder
        assert self.file.path
        return ModelFile.open(sibling(real(self.file.path.parent) / self.file.path.name, name))

    def _parts(self) -> Iterator[tuple[str | None, Header]]:
        """The name of each file with its header. The first has no name, since it is the model's own."""
        yield None, self._header
        for number, name in enumerate(self._part_names()[1:], 1):
            yield name, _header_of_part(self.file.peek(name), name, number)

    def _describe(self, context: int | None) -> Architecture:
        own, family = self._own, self._family
        count, width, heads = own.size("block_count"), own.size("embedding_length"), own.size("attention.head_count")
        key_heads = own.size("attention.head_count_kv", heads)
        head_size = own.size("attention.key_length", width // heads)
        check_sizes(count, heads, key_heads, head_size)
        if own.size("attention.value_length", head_size) != head_size:
            raise own.refusal("attention.value_length", "keys and values must be of one size")
        if not own.flag("attention.causal", True):
            raise own.refusal("attention.causal")
        most = own.size("context_length")
        original = own.size("rope.scaling.original_context_length", most)
        if own.text("rope.scaling.type", "") == "yarn":
            most = max(most, min(int(original * own.real("rope.scaling.factor", 1)), (1 << 31) - 1))
        context = rotary.context_of(context, most, original if _LONG in self._tensors else None)
        # The format has no key for it: Gemma 3's largest size, of 62 layers, scales by its width for each head.
        scalar = width / heads if family.name == "gemma3" and count == 62 else head_size
        architecture = Architecture(
            family=family.name,
            layers=self._layers(count, head_size, original, context),
            vocabulary=self._vocabulary_size(),
            width=width,
            hidden_width=own.size("feed_forward_length"),
            heads=heads,
            key_heads=key_heads,
            head_size=head_size,
            context=context,
            epsilon=own.positive("attention.layer_norm_rms_epsilon"),
            attention_scale=1 / math.sqrt(scalar),
            embedding_scale=math.sqrt(width) if family.scales_embedding else 1.0,
            activation=family.activation,
        )
        own.refuse_unread(r"^(?!vocab_size$|tensor_data_layout$|rope\.scaling\.finetuned$)")
        return architecture

    def _vocabulary_size(self) -> int:
        if "token_embd.weight" not in self._tensors:
            raise ModelError("it lacks the tensor 'token_embd.weight'")
        shape = self._tensors["token_embd.weight"][0].shape
        if len(shape) != 2 or not 0 < shape[0] < 1 << 31:
            raise ModelError(f"the tensor 'token_embd.weight' has the shape {list(shape)}")
        return shape[0]

    def _layers(self, count: int, head_size: int, original: int, context: int) -> tuple[Layer, ...]:
        own, family = self._own, self._family
        features = own.size("rope.dimension_count", head_size)
        full = self._rotary(features, head_size, original, context)
        window = own.whole("attention.sliding_window", 0) or None
        if family.windows == "periodic" and window:
            local = rotary.finished(rotary.plain(own.positive("rope.freq_base_swa", 1e4), features, head_size))
            return tuple(Layer(local, window) if slides else Layer(full) for slides in self._sliding(count))
        if family.windows == "periodic":
            own.get("rope.freq_base_swa")
        if family.windows == "late" and window:
            raise own.refusal("attention.sliding_window", "the file does not say which layers have it")
        turns = [True] * count
        if family.unturned_period:
            turns = self._by_layer("attention.rope_pattern", count, family.unturned_period)
        return tuple(Layer(full if turned else rotary.unturned(full), window) for turned in turns)

    def _sliding(self, count: int) -> list[bool]:
        return self._by_layer("attention.sliding_window_pattern", count, 6)

    def _by_layer(self, key: str, count: int, usual_period: int) -> list[bool]:
        """A flag for each layer. The file lists them, or gives the period with which one is false."""
        if isinstance(self._own.get(key), np.ndarray):
            return list(self._own.checked(key, None, lambda x: len(x) == count, f"{count} flags") != 0)
        period = self._own.size(key, usual_period)
        return [(i + 1) % period > 0 for i in range(count)]

    def _rotary(self, features: int, head_size: int, original: int, context: int) -> Rotary:
        own = self._own
        base, magnitude = own.positive("rope.freq_base", 1e4), own.positive("rope.scaling.attn_factor", 1)
        frequencies = rotary.plain(base, features, head_size)
        kind = own.text("rope.scaling.type", "linear")
        key = "rope.scaling.factor" if own.has("rope.scaling.factor") else "rope.scale_linear"
        factor = own.positive(key) if own.real(key, 0) else 1.0
        if kind == "yarn":
            turns = own.positive("rope.scaling.yarn_beta_fast", 32), own.positive("rope.scaling.yarn_beta_slow", 1)
            truncate = own.flag("rope.scaling.yarn_truncate", True)
            frequencies = rotary.yarn(frequencies, base, factor, original, turns, truncate)
            magnitude *= rotary.yarn_magnitude(factor)
        elif kind == "linear":
            frequencies = frequencies / factor
        elif kind not in ("none", "longrope"):
            raise own.refusal("rope.scaling.type")
        if _FACTORS in self._tensors:
            frequencies = frequencies / self._factors(_FACTORS, len(frequencies))
        elif kind == "longrope" or _LONG in self._tensors or _SHORT in self._tensors:
            frequencies = frequencies / self._factors(_LONG if context > original else _SHORT, len(frequencies))
        return rotary.finished(frequencies, magnitude, self._family.interleaved_in_gguf)

    def _factors(self, name: str, count: int) -> Array:
        if name not in self._tensors:
            raise ModelError(f"it lacks the tensor {name!r}")
        tensor, part = self._tensors[name]
        size = byte_count(tensor) if tensor.shape == (count,) else 0
        factors = view(tensor, self.file.peek(part).part(tensor.start, tensor.start + size), (count,))
        if not (isinstance(factors, np.ndarray) and (factors > 1e-30).all()):
            raise ModelError(f"the tensor {name!r} must hold positive numbers")
        return factors

    def weights(self) -> Weights:
        if bytes(self.file.data[: len(self._header.data)]) != bytes(self._header.data):
            raise ModelError("it has changed since it was opened")
        tensors = Tensors()
        tensors.add(self._header.tensors, self.file.data)
        for number, name in enumerate(self._part_names()[1:], 1):
            data = self.file.side(name)
            tensors.add(_header_of_part(Contents(data), name, number).tensors, data)
        for name in (_FACTORS, _SHORT, _LONG):
            tensors.left.pop(name, None)
        return tensors.weights(self.architecture, self._family, _NAMES)

    def vocabulary(self) -> Vocabulary:
        return gguf_tokenizer.read(self._all)

    def chat_template(self) -> str | None:
        return self._all.text("tokenizer.chat_template", "") or None

    def sampling(self) -> dict[str, float]:
        keys = {f"general.sampling.{key}": name for key, name in _SAMPLING.items()}
        # Seven digits undo the rounding to float32.
        return {name: float(f"{self._all.real(key):.7g}") for key, name in keys.items() if self._all.has(key)}

    def metadata(self) -> dict[str, str]:
        values = self._all.values.items()
        return {key: str(x) for key, x in values if key.startswith("general.") and isinstance(x, str | int | float)}


def _header_of_part(contents: Contents, name: str, number: int) -> Header:
    try:
        header = read_header(contents)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{name}: {error}") from None
    if Settings(header.metadata, f"{name}'s ").whole("split.no") != number:
        raise ModelError(f"{name} is not the part that its name says")
    return header
