"""Write down up to 30 seconds of English speech with Whisper. Needs tokenizers 1.

python examples/transcribe_speech.py FOLDER SPEECH.wav

The folder is Optimum's export for the task `automatic-speech-recognition-with-past`. The recording
has one channel of 16 bits.
"""

import sys
import wave
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import tvm_prep

RATE, WINDOW, HOP, FRAMES, BANDS = 16000, 400, 160, 3000, 80
START = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
LONGEST = 448


def read_speech(path: str) -> np.ndarray:
    with wave.open(path) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        places = np.arange(FRAMES * HOP) * file.getframerate() / RATE
    return np.interp(places, np.arange(len(samples)), samples, right=0)


def log_mel(samples: np.ndarray) -> np.ndarray:
    """Whisper's features. Its scale of pitch is linear up to 1 kHz, and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    filters = [np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners]
    frames = np.lib.stride_tricks.sliding_window_view(
        np.pad(samples, WINDOW // 2, "reflect"), WINDOW
    )
    power = np.abs(np.fft.rfft(frames[::HOP][:FRAMES] * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(filters @ power.T, 1e-10))
    return (np.maximum(levels, levels.max() - 8)[None] / 4 + 1).astype(np.float32)


folder = Path(sys.argv[1])
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
encoder = tvm_prep.InferenceSession(folder / "encoder_model.onnx")
decoder = tvm_prep.InferenceSession(folder / "decoder_model_merged.onnx")
(heard,) = encoder.run(None, {"input_features": log_mel(read_speech(sys.argv[2]))})

pasts = [value for value in decoder.get_inputs() if value.name.startswith("past")]
cache = {v.name: np.zeros((1, v.shape[1], 0, v.shape[3]), np.float32) for v in pasts}
*start, end = tokenizer.encode(START + "<|endoftext|>", add_special_tokens=False).ids
tokens: list[int] = []
while end not in tokens and len(start) + len(tokens) < LONGEST:
    feeds = {"input_ids": np.array([tokens[-1:] or start]), "encoder_hidden_states": heard}
    logits, *presents = decoder.run(
        None, {**feeds, **cache, "use_cache_branch": np.array([bool(tokens)])}
    )
    # Only the first call computes the keys and values of the speech.
    cache |= {
        name: new
        for name, new in zip(cache, presents, strict=True)
        if not tokens or "decoder" in name
    }
    tokens.append(int(logits[0, -1].argmax()))
print(tokenizer.decode([token for token in tokens if token < end]).strip())
