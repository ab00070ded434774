"""The loops that people write for decoders: each `present` goes back in as `past`."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.models import Feeds, exported

Run = Callable[[Feeds], Sequence[np.ndarray]]
LANGUAGE_MODELS = {"smollm2": "SmolLM2 float32", "smollm2_int4": "SmolLM2 int4"}
_STORY = "The lighthouse keeper counted the ships that passed, and wrote each name in a blue book. "
# Start, English, transcribe, no timestamps.
_WHISPER_PROMPT = [50258, 50259, 50359, 50363]


def decoder_path(name: str) -> Path:
    return exported(name, "decoder_model_merged.onnx" if name == "whisper" else "model.onnx")


def prompt(length: int) -> np.ndarray:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(exported("smollm2", "tokenizer.json")))
    return np.array([tokenizer.compile().encode(_STORY * length).ids[:length]])


def steps(
    name: str, run: Run, length: int, layers: int = 30
) -> Iterator[tuple[Feeds, Sequence[np.ndarray]]]:
    """The inputs and outputs of each call, without end. It always takes the likeliest token."""
    return _transcribe(run) if name == "whisper" else _continue(name, run, prompt(length), layers)


def chosen(outputs: Sequence[np.ndarray]) -> np.ndarray:
    return outputs[0][:, -1:].argmax(axis=2)


def _continue(
    name: str, run: Run, ids: np.ndarray, layers: int
) -> Iterator[tuple[Feeds, Sequence]]:
    names = [
        f"past_key_values.{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")
    ]
    if name == "smollm2_int4":
        names.sort(key=lambda each: each.endswith("value"))
    cache: Sequence[np.ndarray] = [np.zeros((1, 3, 0, 64), np.float32)] * len(names)
    while True:
        past = cache[0].shape[2]
        feeds = {"input_ids": ids, "attention_mask": np.ones((1, past + ids.shape[1]), np.int64)}
        if name == "smollm2":
            feeds["position_ids"] = past + np.arange(ids.shape[1])[None]
        feeds |= dict(zip(names, cache, strict=True))
        outputs = run(feeds)
        yield feeds, outputs
        ids, cache = chosen(outputs), outputs[1:]


def _transcribe(run: Run) -> Iterator[tuple[Feeds, Sequence]]:
    from benchmarks.engines import onnxruntime_runner

    times, bands = np.linspace(0, 30, 3000), np.arange(80)[:, None]
    melody = np.sin(bands / 5 + 4 * np.sin(3 * times)) * np.sin(2 * times) ** 2
    encoder = onnxruntime_runner(exported("whisper", "encoder_model.onnx"))
    (heard,) = encoder({"input_features": melody[None].astype(np.float32)})
    names = [
        f"past_key_values.{layer}.{side}.{kind}"
        for layer in range(4)
        for side in ("decoder", "encoder")
        for kind in ("key", "value")
    ]
    cache = dict.fromkeys(names, np.zeros((1, 6, 0, 64), np.float32))
    ids, is_step = np.array([_WHISPER_PROMPT]), False
    while True:
        feeds = {"input_ids": ids, "encoder_hidden_states": heard, **cache}
        feeds["use_cache_branch"] = np.array([is_step])
        outputs = run(feeds)
        yield feeds, outputs
        present = zip(names, outputs[1:], strict=True)
        cache |= {name: array for name, array in present if "decoder" in name or not is_step}
        ids, is_step = chosen(outputs), True
