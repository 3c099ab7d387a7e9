"""A whole compute shader: its entry point, its bindings, and its text."""

from collections import Counter
from collections.abc import Hashable

from strop.backends.gpu.codegen.function import Function
from strop.backends.gpu.codegen.memory import Array, Binding, row_text
from strop.backends.gpu.codegen.scalars import Scalar
from strop.ir.types import I32, DType


class Shader(Function):
    """Workgroups lie along one axis. `runtime/gpu/program.py` describes binding 0, which holds the sizes."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self.threads = threads
        self.bindings: dict[Hashable, Binding] = {}
        self._shared: dict[tuple[str, int], tuple[str, int]] = {}  # the name and the length of each, by type and number
        self._taken = Counter[str]()
        self.thread = self.bind(self.emit("i32(local)", I32), 0, threads - 1)
        self.group = self.bind(self.emit("i32(group.x) + sizes.first_group", I32))
        self.first_failure = Scalar(self, "sizes.first_failure", I32)

    def binding(self, key: Hashable) -> Binding:
        return self.bindings.setdefault(key, Binding(self, f"b{len(self.bindings)}"))

    def shared(self, dtype: DType, count: int, lanes: int = 1) -> Array:
        """An array for all the threads of a workgroup."""
        row = row_text(dtype, lanes)
        self._taken[row] += 1
        name, longest = self._shared.get((row, self._taken[row])) or (self.fresh(), 0)
        self._shared[row, self._taken[row]] = name, max(count, longest)
        return Array(self, name, dtype, lanes)

    @property
    def shared_bytes(self) -> Counter[tuple[str, int]]:
        """Of each shared array, by its type and number. Kernels in one shader have those arrays in common."""
        words = {"vec2": 2, "vec3": 4, "vec4": 4}
        sizes = {key: 4 * words.get(key[0][:4], 1) * count for key, (_, count) in self._shared.items()}
        return Counter({key: size + -size % 16 for key, size in sizes.items()})

    def reuse_shared_arrays(self) -> None:
        """For code that no workgroup runs as well as the earlier."""
        self._taken.clear()

    def private(self, dtype: DType, count: int) -> Array:
        """An array for each thread."""
        self.statement(f"var {(name := self.fresh())}: array<{row_text(dtype, 1)}, {count}>;")
        return Array(self, name, dtype, 1)

    def barrier(self) -> None:
        """Every thread of the workgroup must come here. Afterwards each sees what the others wrote to shared arrays."""
        self.statement("workgroupBarrier();")

    def text(self) -> str:
        sizes = "".join(f", s{i}: i32" for i in range(len(self.parameters)))
        lines = [
            f"struct Sizes {{ zero: u32, first_group: i32, first_failure: i32{sizes} }}",
            "@group(0) @binding(0) var<uniform> sizes: Sizes;",
            *(line for number, x in enumerate(self.bindings.values(), 1) for line in x.declarations(number)),
            *(f"var<workgroup> {name}: array<{row}, {count}>;" for (row, _), (name, count) in self._shared.items()),
            *self.declarations,
            f"@compute @workgroup_size({self.threads})",
            "fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) local: u32) {",
            *self.lines,
            "}\n",
        ]
        return "\n".join(lines)
