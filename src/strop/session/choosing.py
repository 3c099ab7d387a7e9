"""Opens a model as one program, or as a program for each of its cases."""

from __future__ import annotations

from typing import TYPE_CHECKING

from strop.errors import UnsupportedError
from strop.session.opening import Backend, Config

if TYPE_CHECKING:
    from strop.session.specialising import Specialiser


def open_model(config: Config, *, exclusive: bool = False) -> tuple[Backend | Specialiser, bool]:
    """As `Config.open`. The model's files are released afterwards."""
    try:
        return config.open(exclusive=exclusive)
    except UnsupportedError as error:
        from strop.builder.cases import NeedsInputs
        from strop.session.specialising import Specialiser

        if not isinstance(error, NeedsInputs) or config.options.outputs is not None:
            raise
        return Specialiser(config, error), False
    finally:
        config.release_files()
