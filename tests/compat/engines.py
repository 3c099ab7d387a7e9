"""Runs the same calls on a real engine and on strop's stand-in, and compares all that comes out."""

import numpy as np
import onnx

import strop


def onnx_model(text, header="ir_version: 9", **fields):
    model = onnx.parser.parse_model(f'<{header}, opset_import: ["": 18, "ai.onnx.ml": 3]> {text}')
    model.MergeFrom(onnx.ModelProto(**fields))
    return model.SerializeToString()


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=1e-5)
        else:
            assert ours.tolist() == theirs.tolist()
    else:
        assert ours == theirs


class Pair:
    """A scenario takes an engine's module, and yields what is to be compared, or fails."""

    def __init__(self, ours, theirs):
        self.ours, self.theirs = ours, theirs

    def agree(self, scenario):
        theirs = list(scenario(self.theirs))
        assert theirs
        assert_same(list(scenario(self.ours)), theirs)

    def both_fail(self, scenario):
        """A handler of the real engine's exception must catch ours, and so must one of strop's."""
        theirs, ours = (_raised(scenario, engine) for engine in (self.theirs, self.ours))
        assert type(theirs).__name__ in [kind.__name__ for kind in type(ours).__mro__], (ours, theirs)
        assert isinstance(ours, TypeError | AttributeError | strop.StropError)


def _raised(scenario, engine):
    try:
        scenario(engine)
    except Exception as error:
        return error
    raise AssertionError(f"{engine.__name__} raised nothing")
