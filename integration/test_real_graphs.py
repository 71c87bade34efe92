"""The output checks on real models: honest rounding and noise pass, and damage does not."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support.graphs import place
from tests.support.real_faults import RealGraph, blamed, plant_and_diagnose

BUILD_RESNET = """
import numpy as np, torch
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from transformers import ResNetForImageClassification

photos = np.load("photos.npy")
model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
torch.onnx.export(
    model, (torch.tensor(photos[0]),), "float.onnx", input_names=["pixels"], dynamo=False
)

class Photos(CalibrationDataReader):
    def __init__(self):
        self.left = iter(photos[:3])

    def get_next(self):
        return next(({"pixels": photo} for photo in self.left), None)

quantize_static("float.onnx", "a8w8.onnx", Photos(), activation_type=QuantType.QUInt8)
quantize_static(
    "float.onnx", "a16w8.onnx", Photos(), activation_type=QuantType.QUInt16, per_channel=True
)
"""


@pytest.fixture(scope="module")
def resnet(built, tmp_path_factory):
    """Return a folder with ResNet-50 in three formats, and a photo of a cat as its input."""
    folder = tmp_path_factory.mktemp("resnet")
    photos = np.load(built("photos") / "photos.npz")["photos"] / 255
    photos = (photos - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    photos = np.float32(photos.transpose(0, 3, 1, 2)[:, None])
    np.save(folder / "photos.npy", photos)
    np.savez(folder / "cat.npz", pixels=photos[0])
    subprocess.run([sys.executable, "-c", BUILD_RESNET], cwd=folder, check=True)
    return folder


def place_resnet(graph, folder):
    return place(graph, "--inputs", folder / "cat.npz", "--reference", folder / "float.onnx")


@pytest.mark.parametrize("precision", ["a8w8", "a16w8"])
def test_an_honestly_quantised_resnet_passes(resnet, precision):
    ran = place_resnet(resnet / f"{precision}.onnx", resnet)
    assert (ran.status, ran.json["graph"]["format"]) == (0, f"onnx:{precision}"), ran.json[
        "outputs"
    ]


def test_a_resnet_with_rolled_filters_fails_and_the_weight_is_named(resnet):
    model = onnx.load(resnet / "a8w8.onnx")
    filters = [tensor for tensor in model.graph.initializer if len(tensor.dims) == 4][20]
    rolled = np.roll(onnx.numpy_helper.to_array(filters), 1, axis=0)
    filters.CopyFrom(onnx.numpy_helper.from_array(rolled, filters.name))
    onnx.save(model, "rolled.onnx")
    ran = place_resnet("rolled.onnx", resnet)

    (output,) = ran.json["outputs"]
    assert (ran.status, output["ok"], filters.name in output["reason"]) == (3, False, True)


def test_quantised_minilm_passes_on_padded_sentences():
    names = ("onnx/model_quantized.onnx", "onnx/model.onnx", "tokenizer.json")
    graph, reference, vocabulary = (hf_hub_download("Xenova/all-MiniLM-L6-v2", it) for it in names)
    tokenizer = Tokenizer.from_file(vocabulary)
    tokenizer.enable_padding(length=48)
    texts = tokenizer.encode_batch(["Why?", "The cat sat on the mat and watched the rain."])
    np.savez(
        "texts.npz",
        input_ids=[text.ids for text in texts],
        attention_mask=[text.attention_mask for text in texts],
        token_type_ids=[text.type_ids for text in texts],
    )
    ran = place(graph, "--inputs", "texts.npz", "--reference", reference)
    assert ran.status == 0, ran.json["outputs"]


def test_a_voice_passes_although_its_length_depends_on_noise():
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    hello = np.int64([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    np.savez("hello.npz", input=hello, input_lengths=[15], scales=np.float32([0.667, 1, 0.8]))
    ran = place(hf_hub_download("rhasspy/piper-voices", voice), "--inputs", "hello.npz")
    assert ran.status == 0, ran.json["outputs"]


@pytest.mark.parametrize(("name", "in_provider"), [("float", True), ("a16w8", False)])
def test_diagnose_names_two_faults_in_a_resnet(resnet, name, in_provider):
    graph = RealGraph(resnet / f"{name}.onnx", resnet / "float.onnx", resnet / "cat.npz")
    planted, ran = plant_and_diagnose(graph, random.Random(name), in_provider, count=2)
    assert sorted(blamed(ran)) == sorted(node for node, _ in planted), ran.stderr
    assert ran.json["remedy"]["verified"]


@pytest.mark.parametrize(("name", "in_provider"), [("model", False), ("model_quantized", True)])
def test_diagnose_names_a_fault_in_minilm(name, in_provider):
    files = (
        Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{it}.onnx"))
        for it in (name, "model")
    )
    ids = np.int64([[101, 1996, 4937, 2938, 102, 0]])
    np.savez("text.npz", input_ids=ids, attention_mask=np.sign(ids), token_type_ids=0 * ids)
    graph = RealGraph(*files, Path("text.npz"))
    ((node, _),), ran = plant_and_diagnose(graph, random.Random(name), in_provider)
    assert blamed(ran) == [node], ran.stderr
