"""Opens a model's file with the weights that the session's options supply."""

from pathlib import Path

from strop.compat.onnxruntime.options import SessionOptions
from strop.files.contents import Contents
from strop.files.model_file import ModelFile

_FOLDER = "session.model_external_initializers_file_folder_path"


def open_model(source: Path | bytes, options: SessionOptions) -> ModelFile:
    file = ModelFile.open(source)
    side_files = {Path(name).as_posix(): data for name, data in options._files_in_memory.items()}
    if folder := options._entries.get(_FOLDER):
        file = ModelFile(file.name, Contents(file.data), Path(folder).absolute() / file.name)
    if options._initializers:
        from strop.compat.onnxruntime.parser import with_initializers

        data, added = with_initializers(file, options._initializers)
        file = ModelFile(file.name, Contents(data), file.path)
        side_files |= added
    file.side_files |= {name: Contents(data) for name, data in side_files.items()}
    return file
