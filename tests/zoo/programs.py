"""The zoo's networks as PyTorch gives them to strop: saved by torch.export, and through torch.compile."""

import torch

from tests.zoo import exports, networks


def tensors_of(feeds):
    return [torch.from_numpy(x) for x in feeds.values()]


def export(architecture, folder):
    """Keeps the samples at which the exported program gives the network's outputs. It has fixed the other sizes."""
    with networks.quietly():
        network = networks.Network(architecture)
        samples = networks.samples_of(network)
        networks.pad_by_integers(network)
        try:
            example = (tensors_of(samples[0][0]),)
            program = torch.export.export(network, example, dynamic_shapes=networks.free_sizes(network))
            torch.export.save(program, folder / "model.pt2")
            module = program.module()
        except Exception as error:
            return exports.give_up(folder, f"the exporter fails: {exports.root_cause(error)}")
        cases = []
        for feeds, expected in samples:
            try:
                outputs = [x.numpy() for x in module(tensors_of(feeds))]
            except Exception:
                continue
            if exports.distance(outputs, expected) <= exports.TOLERANCE:
                feeds = dict(zip(program.graph_signature.user_inputs, feeds.values(), strict=True))
                cases.append(exports.Case(feeds, expected, exports.TOLERANCE, faithful=True))
    return exports.keep(folder, cases) if cases else exports.give_up(folder, "PyTorch does not run its own program")


def fault_when_compiled(architecture, shapes):
    """What strop does wrong as the back end of torch.compile, or None. Dynamo frees the sizes that it sees change."""
    torch.compiler.reset()
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("strop")(graph, inputs, options={"cache": False})

    with networks.quietly(), torch.no_grad():
        network = networks.Network(architecture)
        samples = networks.samples_of(network)
        compiled = torch.compile(network, backend=counting)
        for number, (feeds, expected) in enumerate(samples[:shapes], 1):
            try:
                outputs = [x.numpy() for x in compiled(tensors_of(feeds))]
            except Exception as error:
                return exports.root_cause(getattr(error, "inner_exception", error))
            if (error := exports.distance(outputs, expected)) > exports.TOLERANCE:
                return f"run {number} is wrong by {error:.1e}"
    return None if graphs else "Dynamo has compiled nothing"
