"""Each of the two things that are compared: a model on a back end."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from strop.analysis.comparing.inputs import axis_order
from strop.analysis.comparing.measures import real
from strop.builder.cases import NeedsInputs
from strop.errors import InputError
from strop.files.model_file import ModelFile
from strop.formats import read
from strop.ir.graph import Graph
from strop.ir.types import Array, is_integer
from strop.session import Session
from strop.session.options import Shapes


@dataclass(frozen=True)
class Side:
    """`known` is the model's graph, unless that is built anew for its inputs' values."""

    model: str
    shapes: Shapes
    signature: str | None
    opening: Mapping[str, Any]  # the back end, the threads and the device, as a Session takes them
    known: Graph | NeedsInputs

    @staticmethod
    def read(model: str, shapes: Shapes, signature: str | None, opening: Mapping[str, Any]) -> "Side":
        known: Graph | NeedsInputs
        try:
            known = read(ModelFile.open(model), shapes=shapes, signature=signature)
        except NeedsInputs as need:
            known = need
        return Side(model, shapes, signature, opening, known)

    def counterpart(self, model: str) -> "Side":
        """Another model, with this one's signature if it has it, and with this one's shapes if it needs them."""
        if model == self.model:
            return self
        other = Side.read(model, {}, None, self.opening)
        signature = self.signature if self.signature in other.known.metadata.get("signatures", "").split(", ") else None
        changed = {spec.name: spec for spec in self.known.inputs if spec.name in self.shapes}
        shapes = {
            spec.name: self.shapes[spec.name]
            for spec in other.known.inputs
            if spec.name in changed and axis_order(changed[spec.name], spec) is None
        }
        return Side.read(model, shapes, signature, self.opening) if shapes or signature else other

    @property
    def backend(self) -> str:
        """Or the GPU, if it runs on one."""
        device = self.opening.get("device", "cpu")
        return str(self.opening["backend"] if device == "cpu" else device)

    def __str__(self) -> str:
        return f"{self.model} ({self.backend})"

    @property
    def quantized(self) -> bool:
        """Dynamic quantization shows only in its products of plain integers."""
        nodes = self.known.walk() if isinstance(self.known, Graph) else ()
        return any(
            x.quantization or (node.op.name in ("MatMul", "Conv") and is_integer(x.dtype))
            for node in nodes
            for x in node.inputs
        )

    def outputs(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """As a plain run gives them: asking for more would change what is fused."""
        opening = {"shapes": self.shapes, "signature": self.signature, **self.opening}
        with Session(self.model, seed=0, cache=False, **opening) as session:
            try:
                results = session.run(feeds)
            except InputError as error:
                raise InputError(f"{self}: {error}") from None
            return {spec.name: real(spec, results[spec.name]) for spec in session.outputs}
