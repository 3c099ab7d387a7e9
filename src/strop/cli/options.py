"""The arguments that several commands share."""

import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from strop.cli.groups import Group
from strop.errors import NoWeights
from strop.inputs.images import Fit
from strop.inputs.preprocessing import ChannelOrder, Layout, Preprocessing
from strop.inputs.sounds import RATES
from strop.inputs.waveforms import Waveform
from strop.session import Session

if TYPE_CHECKING:
    from strop.ir.graph import Graph

_MODEL = "Opening the model"
_picture_option = functools.partial(typer.Option, case_sensitive=False, rich_help_panel="Pictures")
_sampling_option = functools.partial(typer.Option, rich_help_panel="Sampling (by default, as the model has it)")
_language_option = functools.partial(typer.Option, metavar="N", rich_help_panel="Language models")
_sound_option = functools.partial(typer.Option, rich_help_panel="Sound")

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model file, or hf://owner/repo/file.")]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(metavar="INPUT", help="A picture, sound, .npy or .npz; or NAME=FILE; or NAME=VALUE, in JSON."),
]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page with charts.")]
Seconds = Annotated[float, typer.Option(min=0, help="How long to keep running.")]
Runs = Annotated[int | None, typer.Option(min=1, help="Run this many times instead.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="[NAME=]SIZES",
        help="Fix or change an input's shape, such as image=4,3,320,320. May be repeated.",
        rich_help_panel=_MODEL,
    ),
]
Signature = Annotated[str | None, typer.Option(help="Which of a TFLite model's signatures.", rich_help_panel=_MODEL)]
Threads = Annotated[
    int | None, typer.Option(min=1, help="By default, all the cores that may be used.", rich_help_panel=_MODEL)
]
Backend = Annotated[Literal["native", "reference"], typer.Option(help="reference is NumPy.", rich_help_panel=_MODEL)]


def _placement(
    device: Annotated[
        str, typer.Option(help="cpu, gpu, or gpu: and a number or name from `strop devices`.", rich_help_panel=_MODEL)
    ] = "cpu",
    precision: Annotated[
        Literal["float32", "float16"], typer.Option(help="Of products' operands on a GPU.", rich_help_panel=_MODEL)
    ] = "float32",
) -> dict[str, Any]:
    """The keywords of a Session."""
    return {"device": device, "precision": precision}


Placement = Annotated[dict[str, Any], Group(_placement)]


def _preprocessing(
    fit: Annotated[Fit, _picture_option(help="How a picture gets the input's size.")] = "stretch",
    mean: Annotated[str | None, _picture_option(metavar="M[,M,M]", help="Subtracted from pixels of 0 to 255.")] = None,
    scale: Annotated[
        str | None, _picture_option(metavar="S[,S,S]", help="Multiplies the result, such as 1/127.5.")
    ] = None,
    channel_order: Annotated[ChannelOrder, _picture_option(help="Mean and scale follow this order.")] = "rgb",
    layout: Annotated[Layout | None, _picture_option(help="Needed only if the shape does not tell.")] = None,
) -> Preprocessing:
    return Preprocessing(fit, _numbers(mean, "--mean"), _numbers(scale, "--scale"), channel_order, layout)


Pictures = Annotated[Preprocessing, Group(_preprocessing)]


def _waveform(
    sample_rate: Annotated[
        int | None, _sound_option(min=RATES[0], max=RATES[-1], metavar="HZ", help="The rate that the model expects.")
    ] = None,
    window: Annotated[int | None, _sound_option(min=1, metavar="N", help="Run on this many samples at a time.")] = None,
    hop: Annotated[
        int | None, _sound_option(min=1, metavar="N", help="How many of a window's samples are new.")
    ] = None,
) -> Waveform:
    if hop and hop > (window or 0):
        raise typer.BadParameter("it needs a --window that is at least as long", param_hint="--hop")
    return Waveform(sample_rate, window, hop)


Sound = Annotated[Waveform, Group(_waveform)]
Carries = Annotated[
    list[str] | None,
    _sound_option("--carry", metavar="OUTPUT=INPUT", help="State to pass from window to window. May be repeated."),
]


LanguageModel = Annotated[
    str, typer.Argument(metavar="MODEL", help="A GGUF file, a Hugging Face folder, or hf://owner/repo[/file].")
]
Context = Annotated[
    int | None, typer.Option(min=1, help="The most tokens of a prompt with its reply.", rich_help_panel=_MODEL)
]
Quantize = Annotated[
    str | None,
    typer.Option(metavar="FORMAT", help="Round a language model's floats to Q8_0 or Q4_0.", rich_help_panel=_MODEL),
]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")]


def is_language_model(model: str, *, tensors: Mapping[str, object], language: Mapping[str, object]) -> bool:
    """Refuses the options that are given, but belong to the other kind of model. Each is keyed by its name."""
    from strop.language import checkpoint

    answer = checkpoint.is_language_model(model)
    for name, value in (tensors if answer else language).items():
        if value is not None:
            raise typer.BadParameter(
                f"it is {'not' if answer else 'only'} for a language model", param_hint=name.replace("_", "-")
            )
    return answer


def _workload(
    prompt_tokens: Annotated[int | None, _language_option(min=1, help="By default 128.")] = None,
    reply_tokens: Annotated[int | None, _language_option(min=0, help="By default 32.")] = None,
    sequences: Annotated[int | None, _language_option(min=1, help="How many are fed at once.")] = None,
) -> dict[str, int]:
    """Those that are given."""
    sizes = {"prompt_tokens": prompt_tokens, "reply_tokens": reply_tokens, "sequences": sequences}
    return {name: size for name, size in sizes.items() if size is not None}


Workload = Annotated[dict[str, int], Group(_workload)]


def _generating(
    max_tokens: Annotated[int | None, typer.Option(min=0, help="The most tokens of a reply.")] = None,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End before it. May be repeated.")] = None,
    variables: Annotated[
        list[str] | None,
        typer.Option("--variable", metavar="NAME=JSON", help="For the chat template, such as enable_thinking=false."),
    ] = None,
    temperature: Annotated[float | None, _sampling_option(min=0, help="0 always takes the likeliest token.")] = None,
    top_k: Annotated[int | None, _sampling_option(min=0, help="Keep this many tokens. 0 keeps all.")] = None,
    top_p: Annotated[float | None, _sampling_option(min=0, max=1, help="Keep this much probability.")] = None,
    min_p: Annotated[float | None, _sampling_option(min=0, max=1, help="Drop what is below this × the best.")] = None,
    repetition_penalty: Annotated[float | None, _sampling_option(min=0.001, help="1 is none.")] = None,
    seed: Annotated[int | None, _sampling_option(help="Makes a reply repeatable.")] = None,
) -> dict[str, Any]:
    """The keywords of `LanguageModel.generate`."""
    try:
        named = {name: json.loads(value) for name, _, value in (text.partition("=") for text in variables or ())}
    except (ValueError, RecursionError):
        raise typer.BadParameter(
            'it is not like enable_thinking=false or day="Friday"', param_hint="--variable"
        ) from None
    settings = {"max_tokens": max_tokens, "stop": stop, "template_variables": named, "temperature": temperature}
    return settings | {
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
    }


Generating = Annotated[dict[str, Any], Group(_generating)]


def check_carries(carries: Sequence[str] | None, waveform: Waveform) -> None:
    if carries and not waveform.window:
        raise typer.BadParameter("it needs --window", param_hint="--carry")


def open_session(model: str, shapes: Sequence[str] | None, signature: str | None, **opening: Any) -> Session:
    return Session(model, shapes=parse_shapes(shapes, model, signature), signature=signature, **opening)


def read_graph(
    model: str, shapes: Sequence[str] | None, signature: str | None, *, may_make_up_weights: bool = False
) -> "Graph":
    """Made-up weights are for a file that has none. As a Graph, it stays out of the cache that others use."""
    from strop.files.model_file import ModelFile
    from strop.formats import read

    file = ModelFile.open(model)
    file.may_make_up_weights = may_make_up_weights
    return read(file, shapes=parse_shapes(shapes, model, signature), signature=signature)


def _input_names(model: str, signature: str | None) -> list[str]:
    try:
        return [spec.name for spec in Session(model, signature=signature, backend="reference").inputs]
    except NoWeights:
        return [spec.name for spec in read_graph(model, None, signature, may_make_up_weights=True).inputs]


def parse_shapes(texts: Sequence[str] | None, model: str, signature: str | None) -> dict[str, list[int | str]]:
    """A size is a number, or a name for one that varies. A shape with no name is that of the only input."""
    shapes: dict[str, list[int | str]] = {}
    for text in texts or ():
        name, _, sizes = text.rpartition("=")
        parts = re.split(r"\s*,\s*|(?<=\d)[x×](?=\d)", sizes.strip("[]() "))
        if not all(re.fullmatch(r"\d{1,18}|-1|\?|[^\W\d]\w*", part) for part in parts):
            raise typer.BadParameter(f"{text!r} is not like image=1,3,224,224", param_hint="--shape")
        if not name:
            names = _input_names(model, signature)
            if len(names) != 1:
                raise typer.BadParameter(f"write NAME={sizes}, with one of: {', '.join(names)}", param_hint="--shape")
            (name,) = names
        shapes[name] = [int(part) if part.lstrip("-").isdecimal() else part for part in parts]
    return shapes


def _numbers(text: str | None, option: str) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        fractions = [part.partition("/") for part in text.strip("[]() ").split(",")]
        numbers = tuple(float(above) / float(below if slash else 1) for above, slash, below in fractions)
        if all(map(math.isfinite, numbers)):
            return numbers
    except (ValueError, ZeroDivisionError):
        pass
    raise typer.BadParameter(f"{text!r} is not like 127.5, 1/255 or 104,117,123", param_hint=option)
