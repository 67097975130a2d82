"""Asks a language model at an OpenAI-compatible address to describe classes."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter, Retry
from tqdm import tqdm

from vlprompt import files
from vlprompt.errors import UserError, one_line

QUESTIONS = {
    "attributes": 'List {count} visual features that help to recognise "{name}" in a photo. '
    "Write one short phrase a line, and nothing else.",
    "sentences": 'Write {count} different short sentences that describe what "{name}" looks like in a photo. '
    "Name it in each. Write one sentence a line, and nothing else.",
}
MOST_WORDS = 40  # longer entries might not fit CLIP's 77 tokens


def describe(names: Sequence[str], path: Path, url: str, model: str, kind: str, count: int) -> int:
    """Adds the classes that `path` lacks, saving after each. Returns how many were asked about."""
    known = files.read_json(path) if path.exists() else {}
    if not isinstance(known, dict):
        raise UserError(f"{path} exists and is not a file of descriptions. Choose another name.")
    missing = [name for name in dict.fromkeys(names) if not known.get(name)]
    with requests.Session() as session:
        retry = Retry(
            total=4, connect=1, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504), allowed_methods=None
        )
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        if key := os.environ.get("VLPROMPT_API_KEY", "").strip():  # not OPENAI_API_KEY: the address may be anyone's
            session.headers["Authorization"] = f"Bearer {key}"
        for name in tqdm(missing, "classes", disable=None):
            question = QUESTIONS[kind].format(count=count, name=name.replace("_", " "))
            entries = _entries(_ask(session, url, model, question), kind)[:count]
            if not entries:
                raise UserError(f"The model gave no usable description of {name!r}. The same command asks again.")
            known[name] = entries
            files.write(path, json.dumps(known, indent=1, ensure_ascii=False) + "\n")
    return len(missing)


def _ask(session: requests.Session, url: str, model: str, question: str) -> str:
    address = f"{url.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
    try:
        response = session.post(
            address, json={"model": model, "messages": [{"role": "user", "content": question}]}, timeout=(10, 300)
        )
        response.raise_for_status()
        return response.json()["choices"][0]["message"]["content"] or ""
    except (requests.RequestException, LookupError, TypeError) as error:
        raise UserError(f"{address} gave no answer ({one_line(error)}). The same command goes on from here.") from None


def _entries(answer: str, kind: str) -> list[str]:
    lines = (
        re.sub(r"^\s*([-*•]|\d+[.)])\s+", "", line).strip(' *"') for line in answer.split("</think>")[-1].splitlines()
    )
    entries = [line.rstrip(".!? ") for line in lines if not line.endswith(":") and len(line.split()) <= MOST_WORDS]
    return list(dict.fromkeys(entry + "." * (kind == "sentences") for entry in entries if entry))
