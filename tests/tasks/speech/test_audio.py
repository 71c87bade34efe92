from pathlib import Path

import numpy as np
import pytest
import soundfile

from edge_harness.errors import BadInput
from edge_harness.tasks.inference.data import Skipped, read_each
from edge_harness.tasks.speech.audio import Audio, Recordings, audio_sample
from edge_harness.tasks.speech.wer import WordErrorRate, word_errors

from ...support.speech_models import melody, write_recordings


def read_all(folder):
    data, skipped = Recordings(folder), Skipped()
    labels = {it.name: it.label for it, _ in read_each(data.select(range(len(data))), skipped)}
    return labels, {it["name"]: it["reason"] for it in skipped.first}


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [
        ("a.wav", 8000, 1),
        ("é.WAV", 96000, 6),
        ("a.flac", 22050, 2),
        ("a.ogg", 48000, 2),
        ("a.mp3", 44100, 2),
    ],
)
def test_each_format_is_read_as_mono_at_its_own_rate(name, rate, channels):
    mono, tracks = melody(0, rate=rate), np.eye(channels, dtype=np.float32)[-1]
    soundfile.write(name, mono[:, None] * tracks, rate)

    sample = audio_sample(name)

    assert sample["rate"] == rate
    assert np.abs(sample["audio"] * channels - mono).mean() < 0.02


def test_transcripts_are_read_as_editors_save_them_and_bad_files_are_named(tmp_path):
    folder = write_recordings(tmp_path / "data", 6)
    (folder / "000.txt").write_bytes(b"\xef\xbb\xbfTwo\r\nlines.\r\n\r\n")
    (folder / "001.txt").write_text("Très bien", "utf-16")
    (folder / "002.txt").write_text("")
    (folder / "003.txt").write_text("Très bien", "latin-1")
    (folder / "004.txt").write_text("cut")
    (folder / "004.wav").write_bytes(b"RIFF")
    for stray in (".DS_Store", "._000.wav", "notes.txt"):
        (folder / stray).write_bytes(b"\0")

    labels, skipped = read_all(folder)

    assert labels == {"000.wav": "Two lines.", "001.wav": "Très bien", "002.wav": ""}
    assert "003.txt, line 1 is not UTF-8" in skipped["003.wav"]
    assert "damaged" in skipped["004.wav"]
    assert "no label" in skipped["005.wav"]


def test_metadata_gives_the_transcripts(tmp_path):
    folder = write_recordings(tmp_path / "data", 1)
    (folder / "metadata.csv").write_text("file_name;Transcription\n000.wav;Yes, please.\n")

    assert read_all(folder) == ({"000.wav": "Yes, please."}, {})


def test_integer_samples_are_scaled():
    assert audio_sample((np.int16([[-32768, 0]]), 8000))["audio"].tolist() == [-0.5]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (np.zeros(9), "a path or \\(samples, rate\\)"),
        ((np.zeros(0), 8000), "empty"),
        ((np.zeros(9), 44.1), "whole number"),
        ((np.zeros((2, 900)), 8000), "frames, channels"),
        ((np.full(9, np.nan), 8000), "NaN"),
        ("missing.wav", "no such file"),
    ],
)
def test_unusable_audio_is_refused(value, reason):
    with pytest.raises(BadInput, match=reason):
        audio_sample(value)


def test_audio_is_not_saved_under_a_wrong_name():
    Path("notes.txt").write_text("mine")
    with pytest.raises(BadInput, match="Name a"):
        Audio(melody(0), 16000).save("notes.txt")

    assert Path("notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("expected", "heard", "errors"),
    [
        ("Don't re-enter it, Zoë!", "don\u2019t re enter it zoe\u0308", 0),
        ("one two three", "one too three four", 2),
        ("one two", "", 2),
        ("", "thank you", 2),
        ("今日は晴れ", "今日は雨", 2),
    ],
)
def test_word_errors_ignore_case_and_punctuation(expected, heard, errors):
    assert word_errors(expected, heard) == errors


def test_the_rate_weighs_each_word_alike():
    rate = WordErrorRate()
    grade = rate.grade("a b c d", "a b c", "a b c d")
    rate.grade("e", "x", "e")

    assert (grade.score, grade.reference_score, grade.weight) == (0.75, 1, 4)
    assert rate.value == 2 / 5


def test_a_transcripts_suffix_may_be_in_capitals(tmp_path):
    (write_recordings(tmp_path / "data", 1) / "000.TXT").write_text("Yes.")

    assert read_all(tmp_path / "data") == ({"000.wav": "Yes."}, {})
