"""`describe` and its client, against a server on this machine."""

import json
import threading
from pathlib import Path

import pytest
from helpers import serving

from vlprompt.tools import chat
from vlprompt.tools.describing import read_entries

GOOD = "Here they are:\n1. soft fur.\n- 4 legs\n\n* soft fur"
ENTRIES = ["soft fur", "4 legs"]
DROP = object()


def reply(content, finish="stop", **message):
    return 200, {"choices": [{"message": {"content": content, **message}, "finish_reason": finish}]}


def failure(status, message, code=None, **headers):
    return status, {"error": {"message": message, "code": code}}, headers


class Model:
    """Gives the answers in `script[name]` in turn, and then a good one."""

    def __init__(self, command):
        self.command, self.url = command, ""
        self.script, self.asked, self.requests, self.waits = {}, [], [], []
        self.before_answering = lambda: None

    def __call__(self, request):
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        name = body["messages"][0]["content"].split('"')[1]
        self.asked.append(name)
        self.requests.append(request)
        self.before_answering()
        answer = self.script[name].pop(0) if self.script.get(name) else reply(GOOD)
        if answer is DROP:
            return
        status, content, *headers = answer
        request.send_response(status)
        for header, value in {"Content-Type": "application/json", **dict(*headers)}.items():
            request.send_header(header.replace("_", "-"), value)
        request.end_headers()
        request.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def words(self, classes="cat,owl", output="d.json", model="m"):
        return ["describe", "--classes", classes, "-o", output, "--url", f"{self.url}/v1/", "--model", model]

    def describe(self, *given, **options):
        self.command(*self.words(*given, **options))
        return saved()

    def refused(self, *given):
        return self.command.refused(*self.words(*given))


def saved():
    return json.loads(Path("d.json").read_text())


@pytest.fixture
def model(command, monkeypatch, tmp_path):
    model = Model(command)
    monkeypatch.setenv("VLPROMPT_CACHE", str(tmp_path / "replies"))
    monkeypatch.delenv("VLPROMPT_API_KEY", raising=False)
    monkeypatch.setattr(chat.ChatClient, "_pause", lambda self, seconds: model.waits.append(seconds))
    with serving(model) as model.url:
        yield model


def test_it_resumes_and_neither_stores_nor_shows_the_key(model, monkeypatch):
    monkeypatch.setenv("VLPROMPT_API_KEY", "secret\n")
    model.script["owl"] = [failure(401, "Incorrect API key: secret")]
    assert "401: Incorrect API key: ***" in model.refused()
    assert model.describe() == {"cat": ENTRIES, "owl": ENTRIES}
    assert sorted(model.asked) == ["cat", "owl", "owl"]
    assert {(r.path, r.headers["Authorization"]) for r in model.requests} == {("/v1/chat/completions", "Bearer secret")}
    assert not [path for path in Path().rglob("*") if path.is_file() and b"secret" in path.read_bytes()]


def test_openais_own_variables_are_not_sent(model, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: private")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/private")
    model.describe()
    for request in model.requests:
        assert "private" not in f"{request.path} {request.headers}"
        assert "Authorization" not in request.headers


def test_a_reply_is_paid_for_once(model):
    model.describe()
    model.describe(output="again.json")
    assert (len(model.asked), json.loads(Path("again.json").read_text())) == (2, saved())
    model.describe(output="other.json", model="another")
    assert len(model.asked) == 4


def test_requests_run_side_by_side_within_the_limit(model):
    in_flight = []
    together = threading.Barrier(chat.CONCURRENT_REQUESTS, lambda: in_flight.append(len(model.asked)), timeout=30)
    model.before_answering = together.wait
    names = [f"bird{i}" for i in range(3 * chat.CONCURRENT_REQUESTS)]
    assert list(model.describe(",".join(names))) == names
    assert in_flight == [4, 8, 12]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (reply("- big eyes\n- a hooked b", "length"), "cut short"),
        (reply("Let me think.\nOwls have", "length"), "cut short"),
        (reply(None), "empty"),
        (reply([]), "empty"),
        (reply("<think>Owls have\nbig eyes"), "empty"),
        (reply(None, refusal="No."), "refused"),
        (reply([{"type": "refusal", "refusal": "No."}]), "refused"),
        (reply("big eyes", "content_filter"), "refused"),
        (reply("I\u2019m sorry, but I can't help with that."), "refused"),
        (reply("## Owl\n---"), "no line"),
    ],
)
def test_an_unusable_reply_is_named_and_asked_for_again(model, answer, cause):
    model.script["owl"] = [answer]
    line = model.refused("owl,cat")
    assert cause in line.partition("'owl'")[2]
    assert saved() == {"cat": ENTRIES}
    assert model.describe()["owl"] == ENTRIES


@pytest.mark.parametrize(
    "content",
    [
        [
            {"type": "thinking", "thinking": "- wings"},
            {"type": "text", "text": GOOD[:20]},
            {"type": "text", "text": GOOD[20:]},
        ],
        f"<think>\n- wings\n</think>\n{GOOD}",
        f"- wings\n</think>{GOOD}",
    ],
)
def test_reasoning_and_lists_of_parts(model, content):
    model.script["owl"] = [reply(content)]
    assert model.describe()["owl"] == ENTRIES


@pytest.mark.parametrize(
    "text",
    [
        "Sure!\n### Features\n\n1. **soft** _fur_\n2. `4 legs`\n\n---\nThese help to tell it apart.",
        "- **Body:**\n  - [soft fur](https://example.org)\n  - **4 legs**",
        "Sure, gladly.\n**Cat**\n# Features\n> soft fur\n4 legs\n***\nLet me know if you need more!",
        '```json\n[\n  "soft fur",\n  "4 legs"\n]\n```',
    ],
)
def test_markdown_and_chatter_are_not_descriptions(text):
    assert read_entries(text, "attributes") == ENTRIES
    assert read_entries(text, "sentences") == ["soft fur.", "4 legs."]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (failure(404, "The model `m` does not exist."), "404: The model `m` does not exist"),
        (failure(429, "You exceeded your quota.", "insufficient_quota"), "429: You exceeded your quota"),
        (failure(429, "Daily limit.", Retry_After="86400"), "429: Daily limit"),
        ((400, {"detail": "No such model"}), "400: No such model"),
        ((307, b"", {"Location": "/elsewhere"}), "307"),
        ((200, {"error": {"message": "Upstream failed"}}), "no chat completion: Upstream failed"),
        ((200, b"<html><p>Sign in</p></html>", {"Content-Type": "text/html"}), "no chat completion: Sign in"),
        ((200, b"{"), "JSON"),
    ],
)
def test_a_lasting_fault_is_told_in_the_servers_words_and_not_retried(model, answer, cause):
    model.script["owl"] = [answer]
    assert cause in model.refused()
    assert (model.asked.count("owl"), model.waits) == (1, [])


def test_a_lasting_fault_stops_the_questions_that_are_left(model):
    names = [f"bird{i}" for i in range(40)]
    model.script = {name: [failure(401, "No.")] for name in names}
    model.refused(",".join(names))
    assert len(model.asked) <= chat.CONCURRENT_REQUESTS


def test_passing_faults_are_waited_out(model):
    model.script["owl"] = [DROP, failure(503, "Loading."), failure(429, "Slow down.", Retry_After="20")]
    assert model.describe()["owl"] == ENTRIES
    assert model.waits == [1, 2, 20]


def test_a_limit_per_minute_is_outlasted_and_a_dead_server_is_not_waited_for(model):
    model.script["owl"] = [failure(429, "Slow down.")] * 50
    assert "429: Slow down" in model.refused()
    assert 120 < sum(model.waits) < 180
    model.waits.clear()
    model.script["owl"] = [DROP] * 50
    assert "gave no answer" in model.refused()
    assert sum(model.waits) < 5


def test_a_bad_address_or_key_is_refused_before_any_request(model, monkeypatch):
    good, model.url = model.url, model.url.removeprefix("http://")
    assert "not an address" in model.refused()
    model.url = good
    monkeypatch.setenv("VLPROMPT_API_KEY", "sec\nret")
    assert "line break" in model.refused()
    assert model.asked == []
