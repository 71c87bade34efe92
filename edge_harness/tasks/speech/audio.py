"""Read audio in any common format, at any rate and with any number of channels."""

import io
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...config.textfile import read_text
from ...errors import BadInput
from ...worker.wire.tensors import Array, Tensors
from ..inference.data import SampleFolder

# libsndfile cannot read the last four. They are listed so that they count as unreadable.
SUFFIXES = ".wav .flac .ogg .oga .opus .mp3 .aif .aiff .m4a .aac .wma .webm".split()  # noqa: SIM905
_TRANSCRIPT_COLUMNS = ("transcription", "transcript", "text", "sentence", "label")
_MAX_TRANSCRIPT_BYTES = 16 << 20
_RATES = range(1000, 768_001)
_MAX_CHANNELS = 64


class Audio(NamedTuple):
    """Mono audio, as a voice returns it and as a recogniser takes it."""

    samples: Array
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the audio in the format that the path's suffix names, such as .wav or .flac."""
        soundfile, encoded, kind = _soundfile(), io.BytesIO(), audio_format(path)
        try:
            soundfile.write(encoded, self.samples.clip(-1, 1), self.rate, format=kind)
            Path(path).write_bytes(encoded.getvalue())
        except (OSError, RuntimeError) as error:
            raise BadInput(f"Cannot write {path} ({error}). Name another file.") from None

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s of audio at {self.rate:,} Hz"


class Recordings(SampleFolder):
    """A folder of audio, with transcripts in a metadata file or in NAME.txt beside each file."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, SUFFIXES, self._read_with_transcript, _TRANSCRIPT_COLUMNS)
        self._problems: dict[Path, str] = {}
        for name in () if self.has_metadata else self.names:
            beside = map((folder / name).with_suffix, (".txt", ".TXT"))
            if transcript := next(filter(os.path.isfile, beside), None):
                try:
                    text = read_text(transcript, _MAX_TRANSCRIPT_BYTES)
                except ValueError as error:
                    text, self._problems[folder / name] = "", f"in {transcript.name}, {error}"
                self.labels[name] = " ".join(text.split())

    def longest(self) -> tuple[int, float]:
        """Return the most samples and the most seconds that any file's header gives."""
        soundfile, frames, seconds = _soundfile(), 0, 0.0
        for path in filter(os.path.isfile, map(self.folder.joinpath, self.names)):
            with suppress(OSError, RuntimeError), path.open("rb") as file:
                info = soundfile.info(file)
                if info.samplerate in _RATES and info.frames < 1 << 40:  # Or else it is unknown.
                    frames, seconds = max(frames, info.frames), max(seconds, info.duration)
        return frames, seconds

    def _read_with_transcript(self, path: Path) -> Tensors:
        if path in self._problems:
            raise BadInput(self._problems[path])
        return _read_file(path)


def audio_format(path: str | os.PathLike[str]) -> str:
    """Return the format that a file of this name is saved in."""
    if (kind := Path(path).suffix[1:].upper()) not in ("WAV", "FLAC", "OGG", "MP3"):
        raise BadInput(f"Cannot save audio as {path}. Name a .wav, .flac, .ogg or .mp3 file.")
    return kind


def audio_sample(value: Any) -> Tensors:
    """Convert a path, or a pair of samples and their rate. A sample has "audio" and "rate"."""
    is_path = isinstance(value, str | os.PathLike)
    if not (is_path or (isinstance(value, tuple) and len(value) == 2)):
        raise BadInput(f"This model takes a path or (samples, rate), not a {type(value).__name__}.")
    try:
        return _read_file(Path(value).expanduser()) if is_path else _to_mono(*value)
    except BadInput as error:
        remedy = "Give a WAV, FLAC, OGG or MP3 file, or (samples, rate)."
        raise BadInput(
            f"Cannot use {value if is_path else 'the audio'}: {error}. {remedy}"
        ) from None


def has_speech_extra() -> bool:
    return all(map(find_spec, ("jiwer", "soundfile", "soxr")))


def _soundfile() -> Any:
    import soundfile

    return soundfile


def _read_file(path: Path) -> Tensors:
    if not os.path.isfile(path):
        raise BadInput("there is no such file")
    try:
        with path.open("rb") as file:
            samples, rate = _soundfile().read(file, dtype="float32")
    except OSError as error:
        raise BadInput(error.strerror) from None
    except (RuntimeError, ValueError, MemoryError):  # A damaged header can claim any length.
        raise BadInput("it is damaged, or not audio in a supported format") from None
    return _to_mono(samples, rate)


def _to_mono(samples: Any, rate: Any) -> Tensors:
    audio = np.asarray(samples)
    if not (isinstance(rate, int | np.integer) and int(rate) in _RATES):
        raise BadInput(f"its rate must be a whole number from 1,000 to 768,000, not {rate!r:.20}")
    if audio.dtype.kind != "f" and audio.dtype not in (np.int16, np.int32):
        raise BadInput(f"its samples are {audio.dtype}, not floats, int16 or int32")
    if audio.ndim not in (1, 2) or audio.shape[1:] > (_MAX_CHANNELS,):
        raise BadInput(f"its shape is {audio.shape}, not (frames,) or (frames, channels)")
    if not audio.size:
        raise BadInput("it is empty")
    if audio.dtype.kind == "i":
        audio = audio / np.float32(-np.iinfo(audio.dtype).min)
    mono = audio.mean(1, dtype=np.float32) if audio.ndim == 2 else np.asarray(audio, np.float32)
    if not np.isfinite(mono).all():
        raise BadInput("it has NaN or infinite samples")
    return {"audio": mono, "rate": np.array(rate, np.int64)}
