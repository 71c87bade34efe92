"""A tiny random Whisper with windows of one second, a tiny Piper voice, and recordings."""

import json
import string

import numpy as np
import soundfile
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

from .graphs import write_graph

WORDS = [f"Ġ{letter}{vowel}" for letter in "bdkmnst" for vowel in "aeiou"]
SPECIAL = ["endoftext", "startoftranscript", "en", "fr", "translate", "transcribe", "notimestamps"]
END, START, ENGLISH, FRENCH, TRANSLATE, TRANSCRIBE, NO_TIMES = range(len(WORDS), len(WORDS) + 7)
WIDTH, HEARD, WRITTEN, MELS = 32, 50, 40, 16
VOCABULARY = NO_TIMES + 1 + HEARD + 1
SIZES = {"layers": 2, "attention_heads": 2, "ffn_dim": WIDTH}
TOKEN_IDS = {
    "decoder_start_token_id": START,
    **{f"{it}_token_id": END for it in ("bos", "eos", "pad")},
}
WHISPER = {
    "config": {
        "architectures": ["WhisperForConditionalGeneration"],
        "model_type": "whisper",
        "d_model": WIDTH,
        "num_mel_bins": MELS,
        "vocab_size": VOCABULARY,
        "max_source_positions": HEARD,
        "max_target_positions": WRITTEN,
        **{f"{side}_{key}": it for side in ("encoder", "decoder") for key, it in SIZES.items()},
        **TOKEN_IDS,
    },
    "generation_config": {
        "is_multilingual": True,
        "lang_to_id": {"<|en|>": ENGLISH, "<|fr|>": FRENCH},
        "task_to_id": {"transcribe": TRANSCRIBE, "translate": TRANSLATE},
        "forced_decoder_ids": [[1, None], [2, TRANSCRIBE]],
        "no_timestamps_token_id": NO_TIMES,
        "max_initial_timestamp_index": 5,
        "suppress_tokens": [3, *range(START, NO_TIMES)],
        "begin_suppress_tokens": [END],
        **TOKEN_IDS,
    },
    "preprocessor_config": {"feature_size": MELS, "chunk_length": 1, "sampling_rate": 16000},
    "tokenizer_config": {"tokenizer_class": "WhisperTokenizer"},
}
PHONEMES = {letter: [number] for number, letter in enumerate("_^$ .," + string.ascii_lowercase)}
VOICE = {
    "audio": {"sample_rate": 16000},
    "espeak": {"voice": "en"},
    "phoneme_type": "text",
    "num_symbols": len(PHONEMES),
    "num_speakers": 1,
    "phoneme_id_map": PHONEMES,
}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_whisper(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in WHISPER.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(WORDS)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{it}|>" for it in SPECIAL])
    tokenizer.save(str(folder / "tokenizer.json"))
    weights = {f"model.{name}": np.float32(it) for name, it in _whisper_weights().items()}
    save_file(weights, folder / "model.safetensors")
    return folder


def _whisper_weights():
    noise, weights = np.random.default_rng(0), {}

    def layer(name, *shape, has_bias=True):
        scale = 1.5 / np.sqrt(np.prod(shape))
        weights[f"{name}.weight"] = noise.normal(0, scale, (WIDTH, *shape))
        weights.update({f"{name}.bias": noise.normal(0, 0.02, WIDTH)} if has_bias else {})

    def norm(name):
        weights.update({f"{name}.weight": np.ones(WIDTH), f"{name}.bias": np.zeros(WIDTH)})

    layer("encoder.conv1", MELS, 3)
    layer("encoder.conv2", WIDTH, 3)
    for side, length, scale in (("encoder", HEARD, 0.3), ("decoder", WRITTEN, 2)):
        weights[f"{side}.embed_positions.weight"] = noise.normal(0, scale, (length, WIDTH))
        norm(f"{side}.layer_norm")
        for block in (f"{side}.layers.{index}" for index in range(SIZES["layers"])):
            for attention in ("self_attn", "encoder_attn")[: 1 + (side == "decoder")]:
                norm(f"{block}.{attention}_layer_norm")
                for part in ("q", "k", "v", "out"):
                    layer(f"{block}.{attention}.{part}_proj", WIDTH, has_bias=part != "k")
            norm(f"{block}.final_layer_norm")
            layer(f"{block}.fc1", WIDTH)
            layer(f"{block}.fc2", WIDTH)
    embedding = weights["decoder.embed_tokens.weight"] = noise.normal(0, 0.5, (VOCABULARY, WIDTH))
    embedding[NO_TIMES + 1 :] *= 0.6  # Most tokens should be words.
    return weights


def melody(seed, seconds=0.8, rate=16000):
    """Return notes of a tenth of a second each. They sound the same at any rate."""
    noise, times = np.random.default_rng(seed), np.arange(int(seconds * rate)) / rate
    hertz = noise.uniform(200, 3000, int(seconds * 10) + 1)[(times * 10).astype(int)]
    return np.float32(0.4 * np.sin(2 * np.pi * hertz * times))


def write_recordings(folder, count, rate=16000):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        soundfile.write(folder / f"{number:03}.wav", melody(number, rate=rate), rate)
    return folder


def write_voice(folder):
    """Write a graph with Piper's interface, its two kinds of noise, and its rounded durations."""
    text = """(int64[1,phonemes] input, int64[1] input_lengths, float[3] scales)
        => (float[1,1,1,?] output) {
        rows = Unsqueeze(input, one)
        usual = Gather(lengths, rows)
        jitter = RandomNormalLike(usual)
        width = Gather(scales, two)
        scaled = Mul(jitter, width)
        varied = Add(usual, scaled)
        exact = Abs(varied)
        whole = Ceil(exact)
        real = Slice(whole, zero, input_lengths, two)
        total = ReduceSum<keepdims = 0>(real)
        steps = Range(start, total, step)
        times = Unsqueeze(steps, one)
        tones = MatMul(times, pitches)
        hiss = RandomNormalLike<scale = 0.1>(tones)
        sound = Add(tones, hiss)
        wave = Sin(sound)
        output = Reshape(wave, flat) }"""
    noise = np.random.default_rng(0)
    weights = {
        "lengths": np.float32(noise.uniform(2, 5, len(PHONEMES))),
        "pitches": np.float32(noise.uniform(0, 0.01, (1, 16))),
        **{"zero": [0], "one": [1], "two": [2], "flat": [1, 1, 1, -1]},
        **{"start": np.float32(0), "step": np.float32(1)},
    }
    path = write_graph(folder / "tiny.onnx", text, weights)
    (folder / "tiny.onnx.json").write_text(json.dumps(VOICE))
    return path
