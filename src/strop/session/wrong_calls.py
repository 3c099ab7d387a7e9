"""Errors for calls that are written as for another engine. Each points to the right call."""

from collections.abc import Sequence

from strop.errors import InputError

_ONNX_RUNTIME_OPTIONS = ("providers", "provider_options", "sess_options")
_SWITCHING = "strop.compat.onnxruntime has ONNX Runtime's own interface"


class WrongCall(InputError, TypeError):
    """Python would have raised a TypeError, and a program may expect that."""


def unknown_option(name: str) -> WrongCall:
    if name in _ONNX_RUNTIME_OPTIONS:
        return WrongCall(
            f"a Session takes no {name}=, since it compiles for this CPU: call strop.Session(model), with threads= or"
            f' device="gpu" if needed.'
            f" {_SWITCHING}"
        )
    return WrongCall(f"Session() got an unexpected keyword argument {name!r}")


def extra_arguments_of_run(inputs: Sequence[str]) -> WrongCall:
    return WrongCall(
        f"run takes the inputs alone: call {_run_call(inputs)}, which returns every output in a dict."
        f" Session(model, outputs=[...]) chooses outputs, and {_SWITCHING}"
    )


def named_inputs_in_call(inputs: Sequence[str]) -> WrongCall:
    return WrongCall(f"session(...) takes its inputs by position. To give them by name, call {_run_call(inputs)}")


def _run_call(inputs: Sequence[str]) -> str:
    return "session.run({" + ", ".join(f"{name!r}: ..." for name in inputs) + "})"
