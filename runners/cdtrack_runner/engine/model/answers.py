"""A helper process that answers the questions about models and tokenizers for which `enqueue` needs transformers.

It reads one line of JSON for each question from standard input, and writes one for each answer to standard output.
"""

import json
import sys
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
import transformers

from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.model import families, loading, sentences, tensors
from cdtrack_runner.engine.site import Site

# Some templates write the date, which would give an unchanged study other cells every day.
_FIXED_DATE = datetime(2025, 1, 1)


def _answer(about: str, **given: Any) -> dict[str, Any]:
    if about == "tensors":
        return asdict(tensors.dry_load(**given))
    if about == "sites":
        return {"lacking": _lacking(**given)}
    if about == "formats":
        return {"differing": tensors.first_difference(**given)}
    folder = Path(given["folder"])
    if about == "sentences":
        with loading.linked({name: folder / name for name in given["files"]}) as own_files:
            model = loading.load_model(own_files, "causal", torch.device("cpu"))
            return {"log_probabilities": sentences.log_probabilities(model, given["sentences"])}
    if about == "chats":
        return _rendered(folder, given["chats"], given["template"])
    return {
        "tokenizer": loading.load_tokenizer(folder).backend_tokenizer.to_str(),
        **loading.special_tokens(folder),
    }


def _rendered(folder: Path, chats: list[list[dict[str, str]]], template: str | None) -> dict[str, Any]:
    """Each chat up to where the reply begins or, if its last turn is the assistant's, to where that stops."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not (template or tokenizer.chat_template):
        return {"error": "its tokenizer has none"}

    def render(turns: list[dict[str, str]]) -> str:
        is_begun = turns[-1]["role"] == "assistant"
        return tokenizer.apply_chat_template(
            turns,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=not is_begun,
            continue_final_message=is_begun,
            strftime_now=_FIXED_DATE.strftime,
        )

    try:
        return {"texts": [render(turns) for turns in chats]}
    except Exception as error:
        return {"error": str(error).partition("\n")[0].rstrip(".")}


def _lacking(config: dict[str, Any], kind: str, sites: list[str], heads: dict[str, list[int]]) -> str:
    """Why the model lacks one of these sites or attention heads, or "" if it has them all."""
    model = tensors.without_weights(config, kind)
    try:
        for site in sites:
            anatomy = families.dissect(model, site)
            for layer in heads.get(site, ()):
                if not anatomy.has_head(Site(site, layer)):
                    return f"layer {layer} has no attention heads. Take it out of `heads`."
    except EngineError as error:
        return str(error)
    return ""


def _answer_questions() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        try:
            answer = _answer(**json.loads(line))
        except Exception:
            # This happens if the model needs code of its own, or a pickle holds more than tensors. With no answer,
            # `enqueue` leaves the check to the workers.
            answer = None
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _answer_questions()
