"""Train a small classifier on Fashion-MNIST, and score it as a plain transformers script does.

    python fashion.py DATASET_FOLDER PICTURES

It writes model/ and data/, and prints the top-1 accuracy. It does not use the harness.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat")
CLASSES += ("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")


def read(folder, part, count):
    with gzip.open(f"{folder}/{part}-images-idx3-ubyte.gz") as file:
        pictures = np.frombuffer(file.read(16 + count * 28 * 28)[16:], np.uint8)
    with gzip.open(f"{folder}/{part}-labels-idx1-ubyte.gz") as file:
        labels = np.frombuffer(file.read(8 + count)[8:], np.uint8)
    return pictures.reshape(-1, 28, 28), labels


def train(pictures, labels):
    torch.manual_seed(0)
    sizes = {"embedding_size": 24, "hidden_sizes": [32], "depths": [1], "layer_type": "basic"}
    config = transformers.ResNetConfig(num_channels=1, id2label=dict(enumerate(CLASSES)), **sizes)
    model = transformers.ResNetForImageClassification(config)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    pixels, labels = torch.tensor(pictures)[:, None] / 127.5 - 1, torch.tensor(labels).long()
    for batch in zip(pixels.split(50), labels.split(50), strict=True):
        optimiser.zero_grad()
        model(pixel_values=batch[0], labels=batch[1]).loss.backward()
        optimiser.step()
    model.save_pretrained("model")
    options = {"size": {"height": 28, "width": 28}, "image_mean": [0.5], "image_std": [0.5]}
    transformers.ViTImageProcessorPil(**options).save_pretrained("model")


def save(pictures, labels):
    for number, (picture, label) in enumerate(zip(pictures, labels, strict=True)):
        path = Path("data", CLASSES[label].replace("/", "_"), f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(path)


def top1_accuracy():
    processor = transformers.AutoImageProcessor.from_pretrained("model", backend="pil")
    model = transformers.AutoModelForImageClassification.from_pretrained("model")
    paths = sorted(Path("data").glob("*/*.png"))
    with torch.no_grad():
        logits = model(**processor([Image.open(it) for it in paths], return_tensors="pt")).logits
    answers = (CLASSES[index].replace("/", "_") for index in logits.argmax(1))
    return np.mean([it == path.parent.name for it, path in zip(answers, paths, strict=True)])


if __name__ == "__main__":
    train(*read(sys.argv[1], "train", 10_000))
    save(*read(sys.argv[1], "t10k", int(sys.argv[2])))
    print(top1_accuracy())
