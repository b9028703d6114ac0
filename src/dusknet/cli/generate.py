"""The commands that make pictures and text: `lsd`, `super`, `nightmare` and `rnn`."""

import os
import random
import sys
from collections.abc import Callable
from itertools import chain, islice
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from dusknet.cli.inputs import (
    ModelFlags,
    Pictures,
    load_model,
    parse_layer_number,
    read_given_images,
    report_time,
    warn_if_random,
)
from dusknet.data.resize import check_takes_images, to_input
from dusknet.devices import choose_device, compute_on
from dusknet.errors import DusknetError
from dusknet.formats.images import read_image, write_image
from dusknet.formats.lists import parse_symbols, read_names
from dusknet.formats.reading import find_path
from dusknet.formats.writing import make_folder
from dusknet.inference.classifier import crop_centre
from dusknet.inference.engine import Engine
from dusknet.log import log
from dusknet.model.layers.base import INPUT
from dusknet.model.loading import load_network
from dusknet.tasks.adversarial import interpolate_noise, sample_noise
from dusknet.tasks.nightmare import NightmareOptions, amplify_features, reconstruct_image
from dusknet.tasks.text import TextModel, read_symbols
from dusknet.training.adversarial import find_image_layer
from dusknet.viz.draw import tile_pictures
from dusknet.viz.tensors import to_picture

_OUT = "out"
_KEYFRAMES, _FRAMES_PER_KEYFRAME = 21, 15
_DEFAULT_PROMPT = "\n\n"
_BYTE_VALUES = 256


def apply_generator(
    cfg: str,
    weights: str | None = None,
    image: str | None = None,
    *,
    out: str = _OUT,
    **flags: Unpack[ModelFlags],
) -> None:
    engine = _load_generator(cfg, weights, flags)
    check_takes_images(engine.net)
    size = engine.net.settings.width, engine.net.settings.height
    _transform(engine, lambda x: crop_centre(x, size)[0], image, out)


def sample_generator(
    cfg: str,
    weights: str | None = None,
    *,
    count: int = 1,
    out: str = _OUT,
    seed: int | None = None,
    **flags: Unpack[ModelFlags],
) -> None:
    engine = _load_generator(cfg, weights, flags)
    pictures = [*map(to_picture, engine(_sample_inputs(engine, count, seed))[0])]
    sheet = tile_pictures(pictures, round(count**0.5)) if count > 1 else pictures[0]
    write_image(f"{out}.jpg", sheet)
    print(f"Wrote {out}.jpg")


def interpolate(
    cfg: str,
    weights: str | None = None,
    *,
    out: str = _OUT,
    seed: int | None = None,
    **flags: Unpack[ModelFlags],
) -> None:
    engine = _load_generator(cfg, weights, flags)
    batches = interpolate_noise(_sample_inputs(engine, _KEYFRAMES, seed), _FRAMES_PER_KEYFRAME)
    for number, image in enumerate(chain.from_iterable(engine(x)[0] for x in batches), 1):
        write_image(f"{out}{number:05}.jpg", to_picture(image))
    print(f"Wrote {out}00001.jpg to {out}{number:05}.jpg")


def enlarge(
    cfg: str,
    weights: str | None = None,
    image: str | None = None,
    *,
    out: str = _OUT,
    **flags: Unpack[ModelFlags],
) -> None:
    engine = load_model(cfg, weights, flags).engine
    check_takes_images(net := engine.net)
    if (last := net.shapes[len(net.layers) - 1]).channels not in (1, 3):
        raise net.layers[-1].section.make_error(f"the last layer makes {last}, which is no image")
    _transform(engine.for_still_images(), lambda x: x, image, out)


def _transform(
    engine: Engine, prepare: Callable[[Tensor], Tensor], source: str | None, out: str
) -> None:
    pictures = Pictures(out, source, named_by_user=out != _OUT)
    for name, path, pixels in read_given_images(source, pictures):
        with report_time(name):
            x = prepare(to_input(pixels, engine.net.settings.channels, engine.device))
            picture = to_picture(engine(x)[0][0])
        pictures.save(picture, path)
        if source is None:
            # With paths on standard input, each result overwrites the last, so save a copy too.
            pictures.save_in_folder(picture, Path(path.name))


def _load_generator(cfg: str, weights: str | None, flags: ModelFlags) -> Engine:
    """Return an engine that stops at the layer whose output is the generated image."""
    whole = load_model(cfg, weights, flags).engine
    return Engine(whole.net, whole.target, [find_image_layer(whole.net)]).for_still_images()


def _sample_inputs(engine: Engine, count: int, seed: int | None) -> Tensor:
    if seed is not None:
        torch.manual_seed(seed)
    return sample_noise(count, engine.net.shapes[INPUT], torch.device("cpu"))


def nightmare(
    cfg: str,
    weights: str,
    image: str,
    layer: str,
    *,
    rounds: int = 1,
    reconstruct: bool = False,
    prefix: str = ".",
    seed: int = 0,
    device: str | None = None,
    dialect: str | None = None,
    **flags: Any,
) -> None:
    net, where = load_network(cfg, weights, dialect), choose_device(device)
    check_takes_images(net)
    net.eval().requires_grad_(False).to(where).set_time_steps(1)
    options = NightmareOptions(layer=parse_layer_number(layer, net), **flags)
    path = find_path(image, beside=Path())
    pixels = read_image(path)
    make_folder(Path(prefix))
    random.seed(seed)
    torch.manual_seed(seed)
    x = to_input(pixels, net.settings.channels, where)
    results = (reconstruct_image if reconstruct else amplify_features)(net, x, options)
    with compute_on(where):
        for number, result in enumerate(islice(results, rounds)):
            stem = f"{path.name.partition('.')[0]}_{net.base_name}_{options.layer}_{number:06}"
            write_image(Path(prefix, f"{stem}.jpg"), to_picture(result[0]))
            print(number, Path(prefix, stem), flush=True)


def generate_text(
    cfg: str,
    weights: str | None = None,
    *,
    length: int = 1000,
    temp: float = 0.7,
    prompt: str = _DEFAULT_PROMPT,
    seed: int | None = None,
    tokens: str | None = None,
    device: str | None = None,
    dialect: str | None = None,
) -> None:
    model = _load_text_model(cfg, weights, dialect, device)
    if tokens:
        words = read_names(tokens, model.symbols)
        spellings = [f"{word} ".encode() for word in words]
        start = _encode_tokens(prompt, words, tokens)
    elif model.symbols <= _BYTE_VALUES:
        spellings = [bytes([n]) for n in range(_BYTE_VALUES)]
        start = _encode_bytes(prompt, model)
    else:
        raise DusknetError(f"has {model.symbols} symbols, so -tokens must name them", cfg)
    if seed is not None:
        torch.manual_seed(seed)
    sys.stdout.flush()
    for symbol in chain(start.tolist(), islice(model.generate(start, temp), length)):
        sys.stdout.buffer.write(spellings[symbol])
        sys.stdout.buffer.flush()
    print()


def validate_text(
    cfg: str,
    weights: str | None = None,
    *,
    file: str | None = None,
    tokenized: bool = False,
    prompt: str = _DEFAULT_PROMPT,
    device: str | None = None,
    dialect: str | None = None,
) -> None:
    model = _load_text_model(cfg, weights, dialect, device)
    if tokenized and not file:
        raise DusknetError("-tokenized needs -file")
    if file:
        text = read_symbols(file, model.symbols, tokenized)
    else:
        text = torch.tensor(parse_symbols(sys.stdin.buffer.read(), model.symbols, "the input"))
    if len(text) < 2:
        raise DusknetError("has no text to score", file or "the input")
    if not tokenized:
        model.read(_encode_bytes(prompt, model))
    elif prompt != _DEFAULT_PROMPT:
        log.warning("-seed has no effect with -tokenized")
    words = np.arange(1, len(text)) if tokenized else 1 + np.isin(text[1:], [*b" \t\n"]).cumsum()
    for symbols, bits in model.accumulate_cross_entropy(text):
        per_symbol, per_word = torch.tensor([bits / symbols, bits / words[symbols - 1]]).exp2()
        print(
            f"{symbols} BPC: {bits / symbols:.4f}   Perplexity: {per_symbol:.4f}    "
            f"Word Perplexity: {per_word:.6g}"
        )


def _load_text_model(
    cfg: str, weights: str | None, dialect: str | None, device: str | None
) -> TextModel:
    net = load_network(cfg, weights, dialect)
    warn_if_random(weights)
    return TextModel(net, choose_device(device))


def _encode_bytes(prompt: str, model: TextModel) -> Tensor:
    return torch.tensor(parse_symbols(os.fsencode(prompt), model.symbols, "-seed"))


def _encode_tokens(prompt: str, words: list[str], listing: str) -> Tensor:
    if unknown := [word for word in prompt.split() if word not in words]:
        raise DusknetError(f"has no token {unknown[0]}, which -seed holds", listing)
    return torch.tensor([words.index(word) for word in prompt.split()] or [0])
