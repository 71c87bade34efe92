"""Export and quantise ResNet-50 and Whisper's encoder: real_graphs.py FOLDER PHOTOS.npz"""

import os
import sys
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static


def quantise(source, target, name, samples, **options):
    left = ({name: it} for it in samples)
    reader = SimpleNamespace(get_next=lambda: next(left, None))
    quantize_static(source, target, reader, activation_type=QuantType.QUInt8, **options)


def crops_of(photos):
    """Return twelve crops of each photo, as ResNet-50 takes them."""
    pixels = (photos / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    random, crops = np.random.default_rng(0), []
    for photo in list(torch.tensor(np.float32(pixels)).permute(0, 3, 1, 2)) * 12:
        size = random.integers(150, 225)
        top, left = random.integers(0, 225 - size, 2)
        crop = photo[None, :, top : top + size, left : left + size]
        crops.append(torch.nn.functional.interpolate(crop, 224, mode="bilinear").numpy())
    return crops


def write_resnet(photos):
    crops = crops_of(photos)
    np.save("crops.npy", crops)
    np.savez("resnet.npz", pixels=crops[0])
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    example = (torch.tensor(crops[0]),)
    torch.onnx.export(model, example, "resnet.onnx", input_names=["pixels"], dynamo=False)
    # Seven-bit weights cannot overflow the 16-bit sums of an x86 CPU without VNNI.
    honest = {"per_channel": True, "reduce_range": True}
    quantise("resnet.onnx", "resnet-int8.onnx", "pixels", crops[:4], **honest)
    quantise("resnet.onnx", "resnet-per-tensor.onnx", "pixels", crops[:4])


def write_whisper():
    seconds = np.arange(5 * 16000) / 16000
    sweep = np.sin(2 * np.pi * 300 * seconds**2) * np.sin(7 * seconds) / 4
    extractor = transformers.WhisperFeatureExtractor()
    features = extractor(sweep, sampling_rate=16000, return_tensors="np").input_features
    np.savez("whisper.npz", features=features)
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder.eval()
    example = (torch.tensor(features),)
    torch.onnx.export(encoder, example, "whisper.onnx", input_names=["features"], dynamo=False)
    # Static quantisation would round attention over 1,500 positions to 8 bits, which ruins it.
    honest = {"per_channel": True, "reduce_range": True, "op_types_to_quantize": ["MatMul"]}
    quantize_dynamic("whisper.onnx", "whisper-int8.onnx", **honest)


if __name__ == "__main__":
    photos = np.load(sys.argv[2])["photos"]
    os.chdir(sys.argv[1])
    with torch.no_grad():
        write_resnet(photos)
        write_whisper()
