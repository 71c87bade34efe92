"""Faults that cost the tiny Whisper its accuracy. Each returns accept's options."""

from pathlib import Path

from tests.support.speech_models import edit_json, write_recordings, write_whisper

from .entries import faults_of

fault = faults_of("task")


def audio_that_is_resampled_to_the_models_rate(count=40):
    models = ("--model", write_whisper(Path("model")), "--reference", write_whisper(Path("source")))
    return *models, "--route", "torch-cpu", "--data", write_recordings(Path("data"), count, 44100)


@fault(audio_that_is_resampled_to_the_models_rate)
def audio_at_the_wrong_rate():
    options = audio_that_is_resampled_to_the_models_rate(count=20)
    edit_json(Path("model/preprocessor_config.json"), sampling_rate=8000)
    return options
