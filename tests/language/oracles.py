"""Asks transformers and llama.cpp. A test that does so skips without them, except under .ci/run."""

import json
import subprocess
from pathlib import Path

import numpy as np

from tests.required import require


def _run(*command, **options):
    require(command[0])
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def ask_transformers(questions):
    """Each is the name of a function in `with_transformers` and its arguments. All go to one process."""
    text = json.dumps(questions, default=str).encode()
    output = _run("python-zoo", "-m", "tests.language.with_transformers", input=text, cwd=Path(__file__).parents[2])
    return json.loads(output.splitlines()[-1])


def llama_cpp_tokens(model, texts, separator, folder):
    """The tokens of each text. `separator` is a control token's text and id, with which all go to one process."""
    (folder / "texts").write_bytes(separator[0].join(texts).encode())
    options = ["--ids", "--log-disable", "--no-bos", "--no-escape"]
    groups = [[]]
    for token in json.loads(_run("llama-tokenize", "--model", model, "--file", folder / "texts", *options)):
        if token == separator[1]:
            groups.append([])
        else:
            groups[-1].append(token)
    return groups


def llama_cpp_logits(model, prompt, context, folder):
    """The tokens that it makes of the prompt, and the logits after the last."""
    exact = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--threads", 1, "--no-warmup"]
    saving = ["--save-logits", "--logits-output-dir", folder]
    _run(
        "llama-debug", "--model", model, "--prompt", prompt, "--ctx-size", context, "--device", "none", *exact, *saving
    )
    stem = folder / f"llamacpp-{Path(model).stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)


def llama_cpp_quantize(model, output, kind):
    _run("llama-quantize", model, output, kind, 1)
    return output
