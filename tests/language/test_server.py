"""The server, through OpenAI's own client. Every socket here is on loopback."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest

import strop
from strop.cli import main
from strop.language.checkpoint import open_checkpoint
from strop.language.engine import Engine
from strop.language.prompts import Prompter
from strop.language.server import app, listening
from strop.language.server.access import Access
from strop.language.server.protocol import Refusal
from strop.language.server.scheduler import Scheduler
from tests.language.models import write_folder

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # what the client says of /v1/completions

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "tiny", "temperature": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("served") / "tiny")


@pytest.fixture(scope="module")
def model(folder):
    return strop.LanguageModel(folder, threads=1)


class WatchedEngine(Engine):
    """It records how many tokens each pass gives to each sequence, and waits while `open` is clear."""

    def __init__(self, checkpoint):
        super().__init__(checkpoint, threads=1)
        self.passes, self.open, self.failure = [], threading.Event(), None
        self.open.set()

    def feed(self, feeds, **keywords):
        self.passes.append([len(tokens) for _, tokens in feeds])
        assert self.open.wait(60)
        if self.failure:
            raise self.failure
        return super().feed(feeds, **keywords)


class Served:
    def __init__(self, stack, folder, parallel=4, queue=4, **access):
        checkpoint, access = open_checkpoint(folder), Access(**access)
        self.engine = WatchedEngine(checkpoint)
        self.scheduler = Scheduler(self.engine, parallel)
        self.service = app.Service("tiny", Prompter(checkpoint), self.scheduler, parallel + queue)
        listener = stack.enter_context(listening.listen(access, 0))
        self.port, self.server = listener.getsockname()[1], listening.Server(self.service, access)
        thread = threading.Thread(target=self.server.run, args=[[listener]])
        thread.start()
        stack.callback(thread.join)
        stack.callback(self.stop)
        self.client = stack.enter_context(client_of(listening.url_of(listener), access.key or "unused"))

    def stop(self):
        self.engine.open.set()
        self.server.should_exit = True

    def send(self, body=None, path="/v1/completions", method="POST", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        return connection

    def ask(self, *arguments, **keywords):
        with closing(self.send(*arguments, **keywords)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response


def client_of(url, key):
    direct = openai.DefaultHttpxClient(trust_env=False)  # never by way of a proxy
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=60, http_client=direct)


@pytest.fixture
def serve(folder):
    with ExitStack() as stack:
        yield lambda **settings: Served(stack, folder, **settings)


@pytest.fixture(scope="module")
def served(folder):
    with ExitStack() as stack:
        yield Served(stack, folder)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_chat_whole_and_streamed(served, model):
    settings = {"seed": 5, "temperature": 1.2, "top_p": 0.9}
    more = {"top_k": 9, "min_p": 0.01, "repetition_penalty": 1.1}
    generation = model.generate(HELLO, max_tokens=20, **settings, **more)
    text = "".join(generation)
    request = {"model": "tiny", "messages": HELLO, "max_completion_tokens": 20, "extra_body": more, **settings}

    whole = served.client.chat.completions.create(**request, n=1, presence_penalty=0, user="me", stop=None)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (generation.prompt_tokens, 20)

    with served.client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        gathered = stream.current_completion_snapshot
    assert len(pieces) > 5 and "".join(pieces) == text
    assert (gathered.choices[0].message.role, gathered.choices[0].finish_reason) == ("assistant", "length")
    assert gathered.usage.prompt_tokens_details.cached_tokens == generation.prompt_tokens - 1


@pytest.mark.parametrize("prompt", ["The sky", [7, 8, 9]])
def test_a_completion_whole_and_streamed(served, model, prompt):
    text = "".join(model.generate(prompt, temperature=0, max_tokens=16))
    whole = served.client.completions.create(prompt=prompt, **GREEDY)
    openai.types.Completion.model_validate(whole.to_dict())
    assert whole.choices[0].text == text
    chunks = list(served.client.completions.create(prompt=[prompt], stream=True, stop=text[6:9], **GREEDY))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(text[6:9])]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert served.client.completions.create(prompt=prompt, max_tokens=0, **GREEDY).choices[0].text == ""


def test_models(served):
    assert [x.id for x in served.client.models.list()] == [served.client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="has only 'tiny'"):
        served.client.chat.completions.create(model="other", messages=HELLO)
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        served.client.embeddings.create(model="tiny", input="a")


def test_the_context(served):
    with pytest.raises(openai.BadRequestError) as caught:
        served.client.completions.create(prompt=[1] * 513, stream=True, **GREEDY)
    assert caught.value.code == "context_length_exceeded"
    answer = served.client.completions.create(prompt=[1] * 510, **GREEDY)
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *{"n": 2, "logprobs": True, "frequency_penalty": 0.5, "logit_bias": {"1": 2}, "unheard_of": 0}.items(),
        *{"tools": [{"type": "function"}], "response_format": {"type": "json_object"}, "prompt": "a"}.items(),
        *{
            "temperature": "hot",
            "max_tokens": 1.5,
            "seed": [],
            "stream": 1,
            "stream_options": 3,
            "top_p": 10**400,
        }.items(),
        *[("stop", value) for value in ("", ["a"] * 65, {"a": 1})],
        *[("messages", value) for value in ("a", [], [1, 2], [{"role": "\ud800"}], [{"role": "user", "content": 1}])],
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_what_cannot_be_honoured_is_refused_by_name(served, name, value):
    response = served.ask({"messages": HELLO, name: value}, "/v1/chat/completions")
    assert response.status == 400
    assert name in json.loads(response.text)["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"\xff", b"[" * 100_000, {"prompt": ["a", "b"]}, {"prompt": [-1]}, {"prompt": "a", "logprobs": 0}],
    ids=lambda body: str(body)[:20],
)
def test_a_bad_request(served, body):
    assert served.ask(body).status == 400


def test_a_request_that_is_too_large_or_too_slow(served, monkeypatch):
    monkeypatch.setenv("STROP_MAX_REQUEST", "1000")
    assert served.ask({"prompt": "a" * 1000}).status == 413
    assert served.ask(iter([b" " * 600] * 2)).status == 413  # in chunks, with no length
    monkeypatch.setattr(app, "_BODY_SECONDS", 0.05)
    assert served.ask(b"{", **{"Content-Length": "9"}).status == 408
    wait_until(lambda: served.service.places == 8)


def test_concurrent_requests_share_passes_and_the_queue_is_bounded(serve, model):
    served, prompts = serve(parallel=3, queue=1), [[1, 2], [3, 4, 5], [6] * 300, [7]]
    served.engine.open.clear()
    with ThreadPoolExecutor(4) as pool:
        futures = []
        for count, prompt in enumerate(prompts):
            futures.append(pool.submit(served.client.completions.create, prompt=prompt, **GREEDY))
            wait_until(lambda count=count: served.engine.passes and len(served.scheduler._waiting) == count)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            served.client.completions.create(prompt="a", **GREEDY)
        served.engine.open.set()
        texts = [future.result().choices[0].text for future in futures]
    assert texts == ["".join(model.generate(prompt, temperature=0, max_tokens=16)) for prompt in prompts]
    assert served.engine.passes[:6] == [[2], [1, 3], [1, 1, 128], [1, 1, 128], [1, 1, 44], [1, 1, 1]]
    assert max(map(len, served.engine.passes)) == 3


def test_chats_that_take_turns_each_keep_their_cache(serve):
    client = serve(parallel=2).client
    for length, cached in [(20, 0), (30, 20)]:
        for token in (5, 6):
            answer = client.completions.create(prompt=[1, 2] + [token] * (length - 2), max_tokens=1, **GREEDY)
            assert answer.usage.prompt_tokens_details.cached_tokens == cached


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_away_is_not_served(serve, stream):
    served = serve(parallel=1, queue=1)
    served.engine.open.clear()
    running = served.send({"prompt": [1, 2], "stream": stream, **GREEDY})
    wait_until(lambda: served.engine.passes)
    waiting = served.send({"prompt": [3, 4, 5], "stream": stream, **GREEDY})
    wait_until(lambda: served.scheduler._waiting)
    running.close()
    waiting.close()
    wait_until(lambda: served.service.places == 2)
    served.engine.open.set()
    served.client.completions.create(prompt=[6, 7, 8, 9], max_tokens=1, **GREEDY)
    assert served.engine.passes == [[2], [4]]


def test_a_failure_reaches_the_client_and_the_server_goes_on(serve):
    served = serve()
    served.engine.failure = MemoryError()
    with pytest.raises(openai.InternalServerError, match="MemoryError"):
        served.client.completions.create(prompt="a", **GREEDY)
    with pytest.raises(openai.APIError, match="MemoryError"):
        list(served.client.completions.create(prompt="a", stream=True, **GREEDY))
    served.engine.failure = None
    assert served.client.completions.create(prompt="a", **GREEDY).usage.completion_tokens == 16


def test_shutting_down_ends_a_reply_with_an_error(serve):
    served = serve()
    served.engine.open.clear()
    stream = served.client.completions.create(prompt="a", stream=True, **GREEDY)
    served.server.should_exit = True
    wait_until(lambda: served.scheduler._closed)
    served.engine.open.set()
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)


def test_a_foreign_host_or_origin_is_refused(served):
    def status(**headers):
        return served.ask(path="/v1/models", method="GET", **headers).status

    assert {status(Host=host) for host in ("localhost", "LOCALHOST:80", "127.0.0.1:1", "[::1]:8000")} == {200}
    foreign = "site.example", "localhost.site.example", "127.0.0.1.site.example", "a@localhost", "192.0.2.1", ""
    assert {status(Host=host) for host in foreign} == {403}
    assert {status(Origin=origin) for origin in ("https://site.example", "null", "http://localhost:1", "")} == {403}


def test_a_key_and_what_is_allowed(serve):
    served = serve(key="sesame", hosts=("llm.example",), origins=("https://site.example",))
    assert served.client.models.list().data
    for key in ("sesam", "sesame2"):
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key=key).completions.create(prompt="a", **GREEDY)
    assert served.ask({"prompt": "a"}).status == served.ask({"prompt": "a"}, Authorization="Bearer é").status == 401
    assert served.engine.passes == []

    page = {"Host": "llm.example", "Origin": "https://site.example"}
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = served.ask(method="OPTIONS", **page, **asking)
    for response in (preflight, served.ask({"prompt": "a"}, Authorization="Bearer sesame", **page)):
        assert (response.status, response.getheader("access-control-allow-origin")) == (200, "https://site.example")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "llm.example"])
def test_any_other_address_needs_a_key(host, monkeypatch, capsys):
    monkeypatch.setattr(socket, "create_server", lambda *arguments, **keywords: pytest.fail("it must not listen"))
    monkeypatch.setenv("STROP_API_KEY", "")
    assert main(["serve", "model.gguf", "--host", host]) == 1
    assert "needs a key" in capsys.readouterr().err


def test_on_every_address_a_host_must_be_the_one_that_was_reached():
    access = Access("0.0.0.0", "sesame")
    access.check_source({"host": "192.0.2.1:8000"}, "192.0.2.1")
    with pytest.raises(Refusal, match="--allow-host"):
        access.check_source({"host": "site.example"}, "192.0.2.1")


def test_a_port_in_use(served, capsys):
    assert main(["serve", "model.gguf", "--port", str(served.port)]) == 1
    assert f"cannot listen on port {served.port}" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
def test_the_command(folder, model):
    command = [sys.executable, "-m", "strop", "serve", folder, "--port", "0", "--json"]
    environment, pipe = os.environ | {"STROP_API_KEY": "sesame"}, subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, env=environment, text=True) as process:
        try:
            about = json.loads(process.stdout.readline())
            assert about["url"].startswith("http://127.0.0.1:")
            with client_of(about["url"], "sesame") as client:
                answer = client.chat.completions.create(messages=HELLO, max_tokens=5, **GREEDY)
            assert answer.choices[0].message.content == "".join(model.generate(HELLO, temperature=0, max_tokens=5))
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60) == ("", "")
        finally:
            process.kill()
