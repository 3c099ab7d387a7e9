"""Branches and loops. The builder makes their subgraphs, and the interpreter runs them."""

from strop.ir.dims import Dim, Symbol
from strop.ir.graph import Graph, Role
from strop.ir.records import record
from strop.ir.types import BOOL, TensorType
from strop.ops.base import Op, Rules

CONDITION = TensorType(BOOL, ())


@record
class If(Op):
    """Inputs: a condition, then the parameters of both branches.

    Where the branches disagree on a size, `types` has one of the `sizes`, which the branch taken binds.
    """

    then: Graph
    otherwise: Graph
    types: tuple[TensorType, ...]
    sizes: tuple[Symbol, ...]
    role = Role.CONTROL
    takes_quantized = True

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.sizes

    @property
    def graphs(self) -> dict[str, Graph]:
        return {"then": self.then, "otherwise": self.otherwise}

    def infer(self, rules: Rules, condition: TensorType, *arguments: TensorType) -> tuple[TensorType, ...]:
        rules.require(condition == CONDITION, f"the condition must be a bool scalar, got {condition}")
        return self.types


@record
class Loop(Op):
    """Runs `body` while its condition holds, at most `limit` times, with `iteration` counting from zero.

    Inputs: the first condition, `carried` initial values, then what the body reads from outside. The body takes all
    but the condition, and gives the next condition, the next carried values, then values to stack along a new first
    axis (only if the loop always runs `limit` times). The results are the last carried values, then the stacks.

    A carried size that changes is one of the `sizes`, bound anew for each iteration and for the results.
    """

    body: Graph
    carried: int
    limit: Dim | None
    iteration: Symbol
    sizes: tuple[Symbol, ...]
    role = Role.CONTROL
    takes_quantized = True

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.iteration, *self.sizes)

    @property
    def graphs(self) -> dict[str, Graph]:
        return {"body": self.body}

    def infer(self, rules: Rules, condition: TensorType, *arguments: TensorType) -> tuple[TensorType, ...]:
        rules.require(condition == self.body.results[0].type == CONDITION, "a loop's condition must be a bool scalar")
        stacks = [
            value.type.with_shape((self.limit or 0, *value.shape)) for value in self.body.results[1 + self.carried :]
        ]
        return (*(value.type for value in self.body.parameters[: self.carried]), *stacks)
