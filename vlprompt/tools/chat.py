"""A client for a language model at an OpenAI-compatible address."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from multiprocessing.pool import ThreadPool
from threading import Event
from typing import Any, TypeVar
from urllib.parse import urlsplit

import openai

from vlprompt import cache, files
from vlprompt.errors import UserError

T = TypeVar("T")

CONCURRENT_REQUESTS = 4
WAITS = (1, 2, 4, 8, 16, 32, 60)  # seconds before each retry: together they outlast a limit per minute
CONNECTION_RETRIES = 2  # few, since the address may be wrong
LONGEST_WAIT = 120
PLAIN_HEADERS = ("host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent")


class UnusableReply(Exception):
    """The server answered this question with nothing of use. The message says why."""


class ChatClient:
    """Its key is VLPROMPT_API_KEY. The address may be anyone's, so nothing from the OPENAI_* variables is sent."""

    def __init__(self, url: str, model: str) -> None:
        self.url, self.model = url.rstrip("/").removesuffix("/chat/completions"), model
        self._key = os.environ.get("VLPROMPT_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError("VLPROMPT_API_KEY has a line break or another character that no key has.")
        if not _is_address(self.url):
            raise UserError(f"{url!r} is not an address. Write it as in http://localhost:8000/v1.")
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key="set by _set_headers",
            max_retries=0,  # its own wait 8 s at most, and retry a spent quota
            timeout=openai.Timeout(300, connect=10),
            http_client=openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"request": [self._set_headers]}),
        )
        self._failure: UserError | None = None
        self._failed = Event()

    def ask_all(self, questions: Sequence[str], read: Callable[[str], T]) -> Iterator[T | UnusableReply]:
        """
        Yields `read` of each reply's text, in order, with a few requests under way at once.

        `read` may raise UnusableReply. Only usable replies are cached, so the others are asked for again next time.
        A fault of the server raises UserError, once the replies under way have come and are cached.
        """
        self._failure = None
        self._failed.clear()
        with ThreadPool(CONCURRENT_REQUESTS) as pool:  # its threads, unlike an executor's, do not hold up Ctrl-C
            try:
                yield from pool.imap(lambda question: self._ask(question, read), questions)
            except UserError:
                pool.close()
                pool.join()
                raise

    def _ask(self, question: str, read: Callable[[str], T]) -> T | UnusableReply:
        body = {"model": self.model, "messages": [{"role": "user", "content": question}]}
        key = files.digest("chat", self.url, body)
        stored = cache.get(key)
        try:
            text = stored.decode() if stored else self._text(self._post(body))
            result = read(text)
        except UnusableReply as fault:
            return fault
        except UserError as error:
            self._failure = self._failure or error
            self._failed.set()
            raise self._failure from None
        if not stored:
            cache.put(key, text.encode(errors="replace"))
        return result

    def _post(self, body: dict[str, Any]) -> object:
        for attempt in count():
            if self._failure:
                raise self._failure
            try:
                return self._client.post("/chat/completions", body=body, cast_to=object)
            except openai.APIStatusError as error:
                wait, fault = _wait_after(error, attempt), f"answered {error.status_code}: {_message(error.body)}"
            except openai.APIConnectionError as error:
                wait = WAITS[attempt] if attempt < CONNECTION_RETRIES else None
                fault = f"gave no answer: {error.__cause__ or error}"
            except ValueError:
                wait, fault = None, "sent JSON that is not valid"
            if wait is None:
                break
            self._pause(wait)
        raise self._error(fault)

    def _pause(self, seconds: float) -> None:
        self._failed.wait(seconds)

    def _text(self, completion: Any) -> str:
        """The answer, without the model's reasoning."""
        try:
            choice = completion["choices"][0]
            ending, refusal = choice.get("finish_reason"), choice["message"].get("refusal")
            content = choice["message"].get("content") or ""
            if not isinstance(content, str):
                refusal = refusal or any(part.get("type") == "refusal" for part in content)
                content = "".join(part["text"] for part in content if part.get("type") == "text")
        except (LookupError, TypeError, AttributeError):
            raise self._error(f"sent no chat completion: {_message(completion)}") from None
        if refusal or ending == "content_filter":
            raise UnusableReply("it refused")
        if ending == "length":  # even the whole lines may be reasoning, whose opening tag was in the prompt
            raise UnusableReply("its reply was cut short by the server's limit on tokens")
        answer = re.split(r"<think(?:ing)?>", re.split(r"</think(?:ing)?>", content)[-1])[0].strip()
        if not answer:
            raise UnusableReply("its reply was empty")
        return answer

    def _set_headers(self, request: Any) -> None:
        for name in set(request.headers) - set(PLAIN_HEADERS):
            del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _error(self, fault: str) -> UserError:
        if self._key:  # servers repeat a key that they reject
            fault = fault.replace(self._key, "***")
        said = " ".join(fault.split())[:300].rstrip(".: ")
        return UserError(f"{self.url} {said}. The same command goes on from here.")


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        return False


def _wait_after(error: openai.APIStatusError, attempt: int) -> float | None:
    """The seconds to wait before asking again, or None if that would not help."""
    passing = error.status_code in (408, 429) or error.status_code >= 500
    if not passing or "insufficient_quota" in (error.code, error.type) or attempt >= len(WAITS):
        return None
    asked = error.response.headers.get("Retry-After", "")
    wait = float(asked) if re.fullmatch(r"\d+(\.\d+)?", asked) else WAITS[attempt]
    return wait if wait <= LONGEST_WAIT else None


def _message(body: object) -> str:
    """The words in an error's body, wherever this server puts them."""
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message") or body.get("detail")):
        body = inner
    return re.sub(r"<[^>]*>", " ", str(body or ""))
