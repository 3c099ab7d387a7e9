"""Recurrent layers: float, hybrid and integer. Each runs several times, so that its state counts."""

import numpy as np

from tests.formats.tflite.cases.quantized import bias, quantized, result, weights
from tests.formats.tflite.models import Tensor, const, op, state
from tests.formats.tflite.oracle import Case, floats, seed, x

seed(5)

F32, TANH = "float32", 4
BATCH, TIME, INPUTS, UNITS, OUTPUTS = 2, 4, 5, 6, 3


def _float(*shape):
    return const(floats(*shape, low=-0.6, high=0.6))


def _hybrid(*shape):
    return weights(*shape, scale=0.004)


def _gates(make, *shape, coupled=False):
    return [None if coupled else make(*shape), *(make(*shape) for _ in range(3))]


def _cell(make=_float, *, coupled=False, peepholes=False, projection=False, diagonal=False):
    """The 17 weights of one direction, and its state."""
    width = OUTPUTS if projection else UNITS
    return [
        *_gates(make, UNITS, INPUTS, coupled=coupled),
        *(_gates(_float, UNITS) if diagonal else _gates(make, UNITS, width, coupled=coupled)),
        *(_gates(make, UNITS, coupled=coupled)[:3] if peepholes else [None] * 3),
        *_gates(_float, UNITS, coupled=coupled),
        *([make(width, UNITS), _float(width)] if projection else [None] * 2),
    ], [state((BATCH, width)), state((BATCH, UNITS))]


def _lstm(name, shape, *, norms=False, cell=None, **options):
    parameters, states = _cell(**(cell or {}))
    norms = _gates(_float, UNITS, coupled=parameters[0] is None) if norms else [None] * 4
    return op(name, x(*shape), *parameters, *states, *norms, **{"fusedActivationFunction": TANH, **options})


def _sequence(timeMajor=False, **options):
    shape = (TIME, BATCH, INPUTS) if timeMajor else (BATCH, TIME, INPUTS)
    return _lstm("UNIDIRECTIONAL_SEQUENCE_LSTM", shape, timeMajor=timeMajor, **options)


def _two_way_lstm(*, extra=False, extra_weights=False, cell=None, **options):
    (forward, forward_state), (backward, backward_state) = _cell(**(cell or {})), _cell(**(cell or {}))
    shape = (TIME, BATCH, INPUTS) if options["timeMajor"] else (BATCH, TIME, INPUTS)
    extras = [x(*shape) if extra else None, *(_float(UNITS, INPUTS) if extra_weights else None for _ in range(8))]
    inputs = x(*shape), *forward, *backward, *forward_state, *backward_state, *extras
    out = [F32] * (1 if options.get("mergeOutputs") else 2)
    return op("BIDIRECTIONAL_SEQUENCE_LSTM", *inputs, out=out, fusedActivationFunction=TANH, **options)


def _integer_lstm(*, coupled=False, projection=False, norms=False):
    width, scale = OUTPUTS if projection else UNITS, 0.004
    inputs = [
        quantized(BATCH, TIME, INPUTS, scale=0.01),
        *_gates(_hybrid, UNITS, INPUTS, coupled=coupled),
        *_gates(_hybrid, UNITS, width, coupled=coupled),
        *[None] * 3,
        *_gates(lambda size: bias(size, 3e-5 / 1024 if norms else 0.01 * scale), UNITS, coupled=coupled),
        *([_hybrid(width, UNITS), bias(width, scale / 128)] if projection else [None] * 2),
        state((BATCH, width), "int8", (1 / 128, 3)),
        state((BATCH, UNITS), "int16", (2.0**-11, 0)),
        *(_gates(lambda size: weights(size, scale=3e-5, dtype="int16"), UNITS) if norms else [None] * 4),
    ]
    kept = [*(Tensor("int16", (0,), q=(2.0**-12, 0)) for _ in range(4)), Tensor("int8", (0,), q=(1 / 128, 3))]
    options = {"fusedActivationFunction": TANH, "cellClip": 10.0, "intermediates": kept}
    return op("UNIDIRECTIONAL_SEQUENCE_LSTM", *inputs, out=result(1 / 128, 3), **options)


def _basic_lstm():
    inputs = x(BATCH, INPUTS), state((BATCH, UNITS)), _float(4 * UNITS, INPUTS + UNITS), _float(4 * UNITS)
    return op("LSTM", *inputs, state((BATCH, UNITS)), out=[F32] * 4, kernelType=1, fusedActivationFunction=TANH)[:2]


def _rnn_cell(make=_float):
    return make(UNITS, INPUTS), make(UNITS, UNITS), _float(UNITS), state((BATCH, UNITS))


def _two_way_rnn(extras, out, **options):
    inputs = x(BATCH, TIME, INPUTS), *_rnn_cell(), *_rnn_cell(), *extras
    return op("BIDIRECTIONAL_SEQUENCE_RNN", *inputs, out=out, fusedActivationFunction=TANH, **options)


def _svdf(make, **options):
    inputs = x(BATCH, INPUTS), make(2 * UNITS, INPUTS), make(2 * UNITS, 3), _float(UNITS), state((BATCH, 6 * UNITS))
    return op("SVDF", *inputs, rank=2, **options)


def _integer_svdf():
    inputs = quantized(BATCH, INPUTS, scale=0.01), _hybrid(UNITS, INPUTS), weights(UNITS, 3, scale=2e-5, dtype="int16")
    inputs += bias(UNITS, 2e-5 * 1e-3), state((BATCH, 3 * UNITS), "int16", (np.float32(1e-3), 0))
    return op("SVDF", *inputs, out=result(0.004, -128), rank=1, fusedActivationFunction=1)


_EVERYTHING = {"peepholes": True, "projection": True}
_MODELS = {
    "plain": _sequence(),
    "coupled, clipped": _sequence(True, cell={"coupled": True, **_EVERYTHING}, cellClip=0.4, projClip=0.3),
    "layer norms": _sequence(cell=_EVERYTHING, norms=True, fusedActivationFunction=1),
    "diagonal": _sequence(cell={"diagonal": True}, diagonalRecurrentTensors=True),
    "hybrid": _sequence(cell={"make": _hybrid, **_EVERYTHING}),
    "hybrid, asymmetric": _sequence(cell={"make": _hybrid}, asymmetricQuantizeInputs=True),
    "one step": _lstm("LSTM", (BATCH, INPUTS), cell=_EVERYTHING, norms=True),
    "basic": _basic_lstm(),
    "batch-major": _two_way_lstm(timeMajor=False, cell=_EVERYTHING),
    "merged": _two_way_lstm(timeMajor=True, mergeOutputs=True),  # batch-major, LiteRT would overrun its state
    "stacked": _two_way_lstm(timeMajor=True, extra=True),
    "cross-linked": _two_way_lstm(timeMajor=True, extra=True, extra_weights=True),
    "integer": _integer_lstm(),
    "integer, coupled": _integer_lstm(coupled=True, projection=True),
    "integer, layer norms": _integer_lstm(norms=True),
    "relu": op("RNN", x(BATCH, INPUTS), *_rnn_cell(), fusedActivationFunction=1),
    "hybrid step": op("RNN", x(BATCH, INPUTS), *_rnn_cell(_hybrid), asymmetricQuantizeInputs=True),
    "time-major": op("UNIDIRECTIONAL_SEQUENCE_RNN", x(TIME, BATCH, INPUTS), *_rnn_cell(), timeMajor=True),
    "two ways": _two_way_rnn([None] * 3, [F32], mergeOutputs=True),
    "two inputs": _two_way_rnn([x(BATCH, TIME, 2), _float(UNITS, 2), _float(UNITS, 2)], [F32] * 2),
    "rank 2": _svdf(_float, fusedActivationFunction=1),
    "hybrid features": _svdf(_hybrid, asymmetricQuantizeInputs=True),
    "integer features": _integer_svdf(),
}
CASES = [Case(model, label, runs=4) for label, model in _MODELS.items()]
