"""`rnn generate` and `rnn valid`."""

import os
import sys
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from dusknet.cli.project import open_network
from dusknet.devices import choose_device
from dusknet.errors import DusknetError
from dusknet.formats.lists import read_names
from dusknet.formats.tokens import bytes_as_symbols
from dusknet.notices import log
from dusknet.tasks.text.model import TextModel
from dusknet.tasks.text.training import read_symbols

_OPENING, _BYTES = "\n\n", 256


def generate_text(
    cfg: str,
    weights: str | None = None,
    *,
    length: int = 1000,
    temp: float = 0.7,
    opening: str = _OPENING,
    seed: int | None = None,
    tokens: str | None = None,
    device: str | None = None,
    dialect: str | None = None,
) -> None:
    model = TextModel(open_network(cfg, weights, dialect), choose_device(device))
    if tokens:
        words = read_names(tokens, model.symbols)
        spelled, start = [f"{word} ".encode() for word in words], _as_tokens(opening, words, tokens)
    elif model.symbols <= _BYTES:
        spelled, start = [bytes([n]) for n in range(_BYTES)], _as_symbols(opening, model)
    else:
        raise DusknetError(f"has {model.symbols} symbols, so -tokens must name them", cfg)
    if seed is not None:
        torch.manual_seed(seed)
    sys.stdout.flush()
    for symbol in chain(start.tolist(), islice(model.generate(start, temp), length)):
        sys.stdout.buffer.write(spelled[symbol])
        sys.stdout.buffer.flush()
    print()


def validate_text(
    cfg: str,
    weights: str | None = None,
    *,
    file: str | None = None,
    tokenized: bool = False,
    opening: str = _OPENING,
    device: str | None = None,
    dialect: str | None = None,
) -> None:
    model = TextModel(open_network(cfg, weights, dialect), choose_device(device))
    if tokenized and not file:
        raise DusknetError("-tokenized needs -file")
    if file:
        text = read_symbols(file, model.symbols, tokenized)
    else:
        text = torch.tensor(bytes_as_symbols(sys.stdin.buffer.read(), model.symbols, "the input"))
    if len(text) < 2:
        raise DusknetError("has no text to score", file or "the input")
    if not tokenized:
        model.read(_as_symbols(opening, model))
    elif opening != _OPENING:
        log.warning("-seed has no effect with -tokenized")
    words = np.arange(1, len(text)) if tokenized else 1 + np.isin(text[1:], [*b" \t\n"]).cumsum()
    for symbols, bits in model.accumulate_cross_entropy(text):
        per_symbol, per_word = torch.tensor([bits / symbols, bits / words[symbols - 1]]).exp2()
        print(
            f"{symbols} BPC: {bits / symbols:.4f}   Perplexity: {per_symbol:.4f}    "
            f"Word Perplexity: {per_word:.6g}"
        )


def _as_symbols(opening: str, model: TextModel) -> Tensor:
    return torch.tensor(bytes_as_symbols(os.fsencode(opening), model.symbols, "-seed"))


def _as_tokens(opening: str, words: list[str], listing: str) -> Tensor:
    if unknown := [word for word in opening.split() if word not in words]:
        raise DusknetError(f"has no token {unknown[0]}, which -seed holds", listing)
    return torch.tensor([words.index(word) for word in opening.split()] or [0])
