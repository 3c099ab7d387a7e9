"""ONNX's own node tests. They cover every operator, but take ten seconds to build."""

from collections import defaultdict

from tests.formats.onnx.suite import node_cases
from tests.mutations import protobufs

_by_operator = defaultdict(list)
for name, case in sorted(node_cases().items()):
    if "expanded" not in name and case.model.ByteSize() < 4000:
        original = case.model.SerializeToString(), tuple(case.data_sets[0][0])
        _by_operator[case.model.graph.node[0].op_type].append(original)

ORIGINALS = list(_by_operator.values())


def mutated(cases, rng):
    return protobufs.mutated(rng.choice(cases), rng)
