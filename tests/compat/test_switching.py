"""`strop.compat.install()` and `strop exec`, in new processes."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import venv

import pytest

from strop.cli import main
from strop.cli.exec import _isolating_option
from strop.compat import litert, onnxruntime
from tests.compat.engines import onnx_model
from tests.formats.tflite.models import fed, op, written

EXEC = [sys.executable, "-m", "strop", "exec"]


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("ahead", [False, True], ids=["by a first start", "by the command"])
def test_install_and_a_warm_start(tmp_path, monkeypatch, ahead):
    (tmp_path / "a.onnx").write_bytes(onnx_model("g (float[n] x) => (float[n] y) { y = Neg(x) }"))
    (tmp_path / "a.tflite").write_bytes(written(op("NEG", fed([1.0]))))
    script = """
        import importlib.util, sys, strop
        strop.compat.install()
        strop.compat.install()
        assert importlib.util.find_spec("tflite_runtime.interpreter") and "numpy" not in sys.modules
        import onnxruntime, ai_edge_litert.interpreter, tflite_runtime.interpreter
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        from onnxruntime.capi._pybind_state import get_available_providers
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        from onnxruntime import datasets  # of the real package
        assert onnxruntime is strop.compat.onnxruntime and importlib.util.find_spec("onnxruntime")
        assert ai_edge_litert.interpreter is tflite_runtime.interpreter is strop.compat.litert
        assert InvalidArgument is onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument
        session = InferenceSession("a.onnx")
        assert session.get_inputs()[0].shape == ["n"] and session.run(None, {"x": [2]})[0] == -2
        made = tflite_runtime.interpreter.Interpreter("a.tflite")
        made.allocate_tensors()
        made.tensor(made.get_input_details()[0]["index"])()[:] = 3
        made.invoke()
        assert made.get_tensor(0) == -3
        print(*sys.modules)
    """
    monkeypatch.setenv("STROP_CACHE_DIR", str(tmp_path / "cache"))
    if ahead:
        assert not any(main(["cache", "warm", str(tmp_path / name)]) for name in ("a.onnx", "a.tflite"))
    else:
        onnxruntime.InferenceSession(tmp_path / "a.onnx")
        litert.Interpreter(tmp_path / "a.tflite").allocate_tensors()
    modules = output(sys.executable, "-W", "error", "-c", textwrap.dedent(script), cwd=tmp_path).split()
    cold = {"strop.formats", "strop.builder", "strop.backends", "llvmlite", "onnx", "flatbuffers", "google.protobuf"}
    assert not cold.intersection(modules)


def test_a_late_install_warns_and_still_switches():
    script = """
        import warnings, strop, ai_edge_litert.interpreter
        with warnings.catch_warnings(record=True) as caught:
            strop.compat.install()
        from ai_edge_litert import interpreter, metrics_portable
        print(interpreter.__name__, caught[0].message)
    """
    printed = output(sys.executable, "-c", textwrap.dedent(script))
    assert printed.startswith("strop.compat.litert ai_edge_litert.interpreter was imported before")


def test_exec_passes_everything_through(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mine = True")
    script = "import json, sys, sitecustomize as s; print(json.dumps([sys.argv[1:], input(), s.mine, sys.path[1]]))"
    arguments = ["--help", "--", "-I", "a b", "", "*", "é"]
    done = subprocess.run(
        [*EXEC, sys.executable, "-c", f"{script}; sys.exit(7)", *arguments],
        input="typed\n",
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
    )
    assert done.returncode == 7
    assert json.loads(done.stdout) == [arguments, "typed", True, str(tmp_path)]


@pytest.mark.parametrize(
    ("script", "used"),
    [
        ("import os; os._exit(3)", False),
        ("import subprocess, sys; subprocess.run([sys.executable, '-c', 'import onnxruntime']); exit(3)", True),
        ("import subprocess, sys; subprocess.run([sys.executable, '-I', '-c', 'import onnxruntime']); exit(3)", False),
        ("from tflite_runtime.interpreter import Interpreter; exit(3)", True),
        ("from strop import Session; exit(3)", True),
    ],
    ids=["no engine", "in a worker", "in an isolated worker", "litert", "directly"],
)
def test_exec_says_if_strop_was_not_used(tmp_path, script, used):
    (folder := tmp_path / "temporary").mkdir()
    environment = os.environ | {"TMPDIR": str(folder)}
    done = subprocess.run([*EXEC, sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (3, "", 0 if used else 1)
    assert used or "ended without using strop" in done.stderr
    assert list(folder.glob("strop*")) == []


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a shell")
def test_exec_says_so_of_any_program_but_one_that_could_not_start(tmp_path):
    assert "without using strop" in subprocess.run([*EXEC, "sh", "-c", "wait"], capture_output=True, text=True).stderr
    (tmp_path / "junk").write_bytes(bytes(9))
    (tmp_path / "junk").chmod(0o700)
    (line,) = subprocess.run([*EXEC, tmp_path / "junk"], capture_output=True, text=True).stderr.splitlines()
    assert "cannot run" in line


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
def test_signals_are_the_programs_own():
    assert subprocess.run([*EXEC, "sh", "-c", "kill -PIPE $$"]).returncode == -signal.SIGPIPE
    with subprocess.Popen([*EXEC, "sh", "-c", "echo $$"], stdout=subprocess.PIPE) as process:
        assert int(process.stdout.read()) == process.pid


@pytest.mark.slow
def test_workers_switch_too(tmp_path):
    (tmp_path / "app.py").write_text(
        textwrap.dedent("""
            import multiprocessing, subprocess, sys

            def engine():
                import onnxruntime
                return onnxruntime.__name__

            if __name__ == "__main__":
                for method in multiprocessing.get_all_start_methods():
                    with multiprocessing.get_context(method).Pool(1) as pool:
                        print(pool.apply(engine), flush=True)
                subprocess.run([sys.executable, "-c", "import app; print(app.engine())"])
        """)
    )
    printed = output(*EXEC, *EXEC, sys.executable, "app.py", cwd=tmp_path).split()
    assert len(printed) > 1 and set(printed) == {"strop.compat.onnxruntime"}


@pytest.mark.slow
def test_a_python_without_the_engines_or_strop(tmp_path):
    venv.create(tmp_path, symlinks=os.name != "nt")
    script = """
        from importlib import metadata, util
        import ai_edge_litert
        assert util.find_spec("onnxruntime") and not util.find_spec("ai_edge_litert.schema_py_generated")
        assert metadata.version("ai-edge-litert") == ai_edge_litert.__version__
        assert metadata.packages_distributions()["onnxruntime"] == ["onnxruntime"]
        assert not list(metadata.distributions(name="onnxruntime-gpu")) and not list(metadata.distributions(path=["."]))
        try:
            import onnxruntime
        except ImportError as error:
            print(error)
    """
    python = tmp_path / ("Scripts" if os.name == "nt" else "bin") / "python"
    printed = output(*EXEC, python, "-c", textwrap.dedent(script), cwd=tmp_path)
    assert printed.startswith("strop stands in for onnxruntime, but is not installed for")


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("python -I app.py", "-I"),
        ("/bin/python3.12 -X dev -W error -uE app.py", "-E"),
        ("python -Wignore::ImportWarning -um app -I", None),
        ("python app.py -S", None),
        ("python - -S", None),
        ("gunicorn -I", None),
    ],
)
def test_options_that_would_undo_the_switch(command, option):
    assert _isolating_option(command.split()) == option


def test_a_missing_program(capsys):
    assert main(["exec", "no such program"]) == 1
    assert "there is no program 'no such program'" in capsys.readouterr().err
