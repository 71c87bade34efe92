"""A tiny classifier of colours and a tiny text encoder, with samples for them."""

import json
import random
import string

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from .graphs import write_graph

COLOURS = ("red", "green", "blue")
PREPROCESSING = {
    "image_processor_type": "ViTImageProcessor",
    "size": {"height": 32, "width": 32},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
CLASSIFIER = {
    "architectures": ["ResNetForImageClassification"],
    "model_type": "resnet",
    "layer_type": "basic",
    "embedding_size": 8,
    "hidden_sizes": [8],
    "depths": [1],
    "id2label": dict(enumerate(COLOURS)),
}
ENCODER = {
    "architectures": ["BertModel"],
    "model_type": "bert",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 160,
    "type_vocab_size": 2,
    "vocab_size": 31,
}


def write_json(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def write_classifier(folder):
    """Write a ResNet that answers with the strongest colour channel."""
    noise, weights = np.random.default_rng(0), {}
    block = "resnet.encoder.stages.0.layers.0.layer"
    stem = "resnet.embedder.embedder"
    for name, shape in {stem: (3, 7, 7), f"{block}.0": (8, 3, 3), f"{block}.1": (8, 3, 3)}.items():
        weights[f"{name}.convolution.weight"] = noise.normal(0, 0.003, (8, *shape))
        for key, value in {"weight": 1, "bias": 0.1, "running_mean": 0, "running_var": 1}.items():
            weights[f"{name}.normalization.{key}"] = np.full(8, value)
    weights[f"{stem}.convolution.weight"][:3, :, 3, 3] += np.eye(3)
    weights |= {"classifier.1.weight": 5 * np.eye(3, 8), "classifier.1.bias": np.full(3, -0.1)}
    write_json(folder, config=CLASSIFIER, preprocessor_config=PREPROCESSING)
    save_file({name: np.float32(it) for name, it in weights.items()}, folder / "model.safetensors")
    return folder


def write_colour_graph(folder, order=(0, 1, 2), layout="1,3,32,32"):
    """Write a user's own ONNX classifier, which reads the channels in this order."""
    axes = [1, 2] if layout.endswith(",3") else [2, 3]
    text = f"""(float[{layout}] image) => (float[?,3] scores) {{
        means = ReduceMean<keepdims = 0>(image, axes)
        scores = MatMul(means, head) }}"""
    write_json(folder, config=CLASSIFIER, preprocessor_config=PREPROCESSING)
    weights = {"axes": np.int64(axes), "head": np.eye(3, dtype=np.float32)[list(order)]}
    return write_graph(folder / "model.onnx", text, weights)


def picture_of(colour, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 100, (24, 40, 3), np.uint8)
    pixels[..., COLOURS.index(colour)] += 150
    return Image.fromarray(pixels)


def write_pictures(folder, count, labelled=True):
    for number in range(count):
        colour = COLOURS[number % 3]
        path = folder / (colour if labelled else "") / f"{number:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture_of(colour, number).save(path)
    return folder


def write_encoder(folder):
    """Write a BERT with random weights, as sentence-transformers saves it. A word is a letter."""
    noise = np.random.default_rng(0)
    sizes = {"word": 31, "position": 160, "token_type": 2}
    weights = {
        f"embeddings.{name}_embeddings.weight": noise.normal(0, 1, (size, 32))
        for name, size in sizes.items()
    }
    norms, dense = ["embeddings"], {}
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        square = ("self.query", "self.key", "self.value", "output.dense")
        dense |= {f"{layer}.attention.{name}": (32, 32) for name in square}
        dense |= {f"{layer}.intermediate.dense": (64, 32), f"{layer}.output.dense": (32, 64)}
        norms += [f"{layer}.attention.output", f"{layer}.output"]
    for name, shape in dense.items():
        weights[f"{name}.weight"] = noise.normal(0, 0.1, shape)
        weights[f"{name}.bias"] = noise.normal(0, 0.1, shape[0])
    for name in norms:
        weights[f"{name}.LayerNorm.weight"] = noise.normal(1, 0.1, 32)
        weights[f"{name}.LayerNorm.bias"] = noise.normal(0, 0.1, 32)
    kinds = ("Transformer", "Pooling", "Normalize")
    modules = [{"type": f"sentence_transformers.models.{kind}"} for kind in kinds]
    tokenizer = {"tokenizer_class": "BertTokenizer"}
    write_json(folder, config=ENCODER, modules=modules, tokenizer_config=tokenizer)
    write_json(folder / "1_Pooling", config={"pooling_mode_mean_tokens": True})
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    (folder / "vocab.txt").write_text("\n".join([*special, *string.ascii_lowercase]))
    save_file({name: np.float32(it) for name, it in weights.items()}, folder / "model.safetensors")
    return folder


def write_texts(path, count):
    choose = random.Random(0)
    texts = (choose.choices(string.ascii_lowercase, k=choose.randint(2, 60)) for _ in range(count))
    path.write_text("\n".join(map(" ".join, texts)))
    return path
