import dataclasses
import pickle

import pytest

from strop.ir.records import record


@record
class Base:
    size: int
    name: str = "x"


@record
class Derived(Base):
    scale: float = 1.0
    shared = 3


@record
class Twin(Base):
    pass


@dataclasses.dataclass(frozen=True)
class Plain(Base):
    scale: float = 1.0


def test_fields_are_given_by_position_by_name_or_by_default():
    assert dataclasses.astuple(Derived(2)) == (2, "x", 1.0)
    assert dataclasses.astuple(Derived(2, scale=0.5)) == (2, "x", 0.5)
    assert dataclasses.replace(Derived(2, "y"), size=3) == Derived(3, "y", 1.0)
    assert repr(Derived(2)) == repr(Plain(2)).replace("Plain", "Derived")


@pytest.mark.parametrize(("args", "kwargs"), [((), {}), ((1, "a", 2), {}), ((1,), {"size": 2}), ((1,), {"other": 2})])
def test_wrong_arguments_are_refused(args, kwargs):
    with pytest.raises(TypeError):
        Base(*args, **kwargs)


def test_records_are_equal_if_their_class_and_fields_are():
    assert {Base(1): "found"}[pickle.loads(pickle.dumps(Base(1)))] == "found"
    assert len({Base(1), Base(1), Base(2), Base(1, "y"), Twin(1), Derived(1), Plain(1)}) == 6
    assert Base(1) != Twin(1)
    assert Base(1) != (1, "x")


def test_records_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Base(1).size = 2
