"""Faults that cost a real classifier or encoder its accuracy. Each returns accept's options."""

import random
import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from PIL import Image

from edge_harness.config.cache import cache_folder
from edge_harness.tasks.vision.pictures import BUILT_IN_PICTURES
from tests.support.commands import harness
from tests.support.task_models import write_json

from .entries import faults_of

fault = faults_of("task")
RESNET, MINILM = "microsoft/resnet-50", "sentence-transformers/all-MiniLM-L6-v2"
PHOTOS = sorted(BUILT_IN_PICTURES.glob("*.jpg"))


def on_crops(model, count):
    Path("crops").mkdir()
    choose = random.Random(0)
    for number in range(count):
        photo, side = Image.open(PHOTOS[number % len(PHOTOS)]), choose.randint(140, 240)
        left, top = (choose.randint(0, size - side) for size in photo.size)
        photo.crop((left, top, left + side, top + side)).save(f"crops/{number}.png")
    return "--model", model, "--reference", RESNET, "--data", "crops"


def exported_resnet():
    """Return the float32 graph that the harness exports."""
    pattern = "exports/resnet-50-image-classification-float32-*/model.onnx"
    if not any(cache_folder().glob(pattern)):
        assert harness("run", "--model", RESNET, "--input", PHOTOS[0]).status == 0
    return onnx.load(next(cache_folder().glob(pattern)))


def resnet_in_float32():
    return on_crops(RESNET, 40)


@fault(resnet_in_float32)
def resnet_in_int8_with_one_scale_for_each_tensor():
    photos = np.stack([Image.open(it).resize((224, 224)) for it in PHOTOS]) / 255
    pixels = (photos - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    feeds = ({"pixel_values": np.float32(it.transpose(2, 0, 1)[None])} for it in pixels)
    samples = SimpleNamespace(get_next=lambda: next(feeds, None))
    unsigned = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
    quantization.quantize_static(exported_resnet(), "int8.onnx", samples, **unsigned)
    return on_crops("int8.onnx", 64)


@fault(resnet_in_float32)
def resnet_with_swapped_colour_channels():
    model = exported_resnet()
    first = next(node.input[1] for node in model.graph.node if node.op_type == "Conv")
    filters = next(it for it in model.graph.initializer if it.name == first)
    swapped = onnx.numpy_helper.to_array(filters)[:, ::-1]
    filters.CopyFrom(onnx.numpy_helper.from_array(swapped, first))
    onnx.save(model, "bgr.onnx")
    return on_crops("bgr.onnx", 40)


def xenovas_quantised_minilm(count=200):
    Path("minilm").mkdir()
    for file in (
        "onnx/model_quantized.onnx",
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ):
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), "minilm")
    sentences = re.split(r"(?<=\.) ", " ".join(" ".join(topics.values()).split()))
    Path("texts.txt").write_text("\n".join(it for it in sentences if 30 < len(it) < 150), "utf-8")
    model = ("--model", "minilm/model_quantized.onnx", "--reference", MINILM)
    return *model, "--data", "texts.txt", "--max-samples", count


@fault(xenovas_quantised_minilm)
def minilm_pooled_by_its_first_token():
    options = xenovas_quantised_minilm(count=30)
    write_json(Path("minilm/1_Pooling"), config={"pooling_mode_cls_token": True})
    return options
