import io
import math
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from support.projects import cfg_text, edit

NET = "[net] batch=8 time_steps=8 inputs=128 max_batches=150 adam=1 learning_rate=0.02"
HEAD = "[connected] output=128 activation=linear", "[softmax]"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.cfg").write_text(cfg_text(NET, "[lstm] output=16", *HEAD))


def bits(result):
    return float(re.findall(r"BPC: ([\d.]+)   Perplexity: ", result.out)[-1])


def test_an_lstm_beats_the_bigram_entropy_of_held_back_prose(run, device):
    """The bigram entropy is the held-back part's own, which no bigram model can beat."""
    parts = [" ".join(text.split()).encode("ascii", "ignore") for text in topics.values()]
    sentences = list(dict.fromkeys(b" ".join(parts).split(b". ")))  # the manual repeats itself
    held = b". ".join(sentences[-len(sentences) // 20 :])
    Path("train.txt").write_bytes(b". ".join(sentences[: -len(sentences) // 20]))
    Path("held.txt").write_bytes(held)
    pairs, firsts = Counter(pairwise(held)), Counter(held[:-1])
    bigram = -sum(n * math.log2(n / firsts[a]) for (a, _), n in pairs.items()) / pairs.total()

    run("cfg lstm")
    edit(Path("lstm.cfg"), "time_steps=64", "time_steps=16")  # This takes a quarter of the time.
    assert run(f"rnn train lstm.cfg -file train.txt -b 500 -srand 0 -device {device}").code == 0
    got = bits(run(f"rnn valid lstm.cfg backup/lstm.backup -file held.txt -device {device}"))
    print(f"{got} bits a character against {bigram}")
    assert got < bigram


@pytest.mark.parametrize(
    "cell", ["[lstm]", "[gru] tanh=1", "[rnn] activation=tanh", "[crnn] size=1 activation=tanh"]
)
def test_the_state_lasts_from_one_window_to_the_next(run, device, monkeypatch, cell):
    """The letter after an x depends on the one before. Forgetting between windows costs 0.27."""
    net = f"{NET} batch=32 subdivisions=2 time_steps=2 max_batches=300"
    Path("a.cfg").write_text(cfg_text(net, f"{cell} output=32", *HEAD))
    Path("a.txt").write_text("axbxcx" * 20)
    result = run(f"rnn train a.cfg -file a.txt -srand 0 -device {device}")
    assert float(re.findall(r"([\d.]+) avg", result.out)[-1]) < 0.1
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"axbxcx" * 50)))
    assert bits(run("rnn valid a.cfg backup/a_final.weights -seed bxcx")) < 0.1


def test_log_and_generation(run):
    Path("a.txt").write_text("one two three " * 10)
    result = run("rnn train a.cfg -file a.txt -srand 0")
    assert re.search(
        r"\n35: [\d.]+, [\d.]+ avg, 0.020000 rate, [\d.]+ seconds, 16.0+ epochs", result.out
    )
    written = run("rnn generate a.cfg backup/a_final.weights -len 12 -temp .1 -seed", "one t").out
    assert written == "one two three one\n"
    wild = [run(f"rnn generate a.cfg backup/a.backup -temp 9 -srand {n}").out for n in (1, 1, 2)]
    assert wild[0] == wild[1] != wild[2] and len(wild[0]) == 1003


def test_tokens(run):
    Path("a.txt").write_text("0 5 100\n" * 10)
    Path("words.txt").write_text("".join(f"w{n}\n" for n in range(128)))
    assert run("rnn train a.cfg -file a.txt -tokenized -srand 0").code == 0
    model = "a.cfg backup/a_final.weights"
    assert (
        run(f"rnn generate {model} -tokens words.txt -seed w5 -len 2 -temp .1").out
        == "w5 w100 w0 \n"
    )
    assert bits(run(f"rnn valid {model} -tokenized -file a.txt")) < 0.2


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("a\nb\né", "", "a.txt:3: has the byte 195, but the network has only inputs=128"),
        ("1 2\n3 x", "-tokenized", "a.txt:2: expected a number below inputs=128"),
        ("", "", "a.txt: has no text"),
    ],
)
def test_bad_text(run, text, flags, cause):
    Path("a.txt").write_bytes(text.encode())
    assert cause in run(f"rnn train a.cfg -file a.txt {flags}").err


def test_a_network_that_is_not_for_text(run):
    edit(Path("a.cfg"), "output=128", "output=9")
    assert "[softmax] over N outputs" in run("rnn generate a.cfg").err
