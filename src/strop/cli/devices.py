"""`strop devices`."""

from strop.cli import options
from strop.cli.output import say, say_json, say_table


def devices(as_json: options.Json = False) -> None:
    """List the GPUs that --device can name. The first is the best."""
    from strop.runtime.gpu.adapters import adapters

    found = [
        {"device": f"gpu:{number}", "name": x.name, "kind": x.kind, "interface": x.interface, "driver": x.driver}
        | {"largest_tensor_bytes": x.limits.binding_bytes}
        for number, x in enumerate(adapters())
    ]
    if as_json:
        say_json({"adapters": found})
    elif found:
        say_table("adapters", ([x[key] for key in ("device", "name", "kind", "interface", "driver")] for x in found))
    else:
        say("there is no GPU with a driver for Vulkan, Metal or DirectX 12")
