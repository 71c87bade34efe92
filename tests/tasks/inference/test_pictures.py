"""Pictures and their labels, as people have them."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edge_harness import BadInput
from edge_harness.tasks.inference.data import Skipped, read_each
from edge_harness.tasks.vision.classes import ClassNames, find_labels
from edge_harness.tasks.vision.pictures import picture_folder, picture_sample

from ...support.task_models import picture_of

RED = picture_of("red")
CLASSES = ClassNames({"id2label": {"0": "tabby, tabby cat", "1": "T-shirt/top", "2": "Café"}})


def folder_with(*names):
    for path in (Path("data", name) for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        RED.save(path)
    return Path("data")


def classes_in(folder):
    find_labels(data := picture_folder(folder), CLASSES)
    return {name: min(CLASSES.indices(label)) for name, label in data.labels.items()}


@pytest.mark.parametrize("suffix", [".png", ".webp", ".JPG"])
def test_a_picture_is_turned_upright(suffix):
    halves = np.zeros((16, 32, 3), np.uint8)
    halves[:8] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was turned a quarter.
    Image.fromarray(np.rot90(halves)).save(f"turned{suffix}", exif=exif)

    assert np.array_equal(picture_sample(f"turned{suffix}")["picture"] > 128, halves > 128)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "16 bits"])
def test_every_mode_becomes_rgb(mode):
    grey = Image.new("L", (8, 4), 102)
    saved = grey.convert(mode) if mode != "16 bits" else Image.new("I;16", (8, 4), 102 * 257)
    saved.save(name := "a.jpg" if mode == "CMYK" else "a.png")

    assert np.array_equal(picture_sample(name)["picture"], np.full((4, 8, 3), 102))


def test_a_picture_over_12_megapixels_is_reduced():
    assert picture_sample(Image.new("1", (4200, 3200)))["picture"].shape == (1600, 2100, 3)


def test_strays_are_ignored_and_unreadable_pictures_are_named():
    folder = folder_with("a.jpg", "._a.jpg", "__MACOSX/a.jpg", ".cache/a.jpg", "cut.png")
    for name in (".DS_Store", "Thumbs.db", "notes.txt", "empty.jpg", "phone.heic"):
        (folder / name).touch()
    (folder / "cut.png").write_bytes((folder / "cut.png").read_bytes()[:200])
    Image.new("L", (500, 2)).save(folder / "line.png")
    data, skipped = picture_folder(folder), Skipped()

    assert [it.name for it, _ in read_each(data.select(range(len(data))), skipped)] == ["a.jpg"]
    assert [it["name"] for it in skipped.first] == [
        "cut.png",
        "empty.jpg",
        "line.png",
        "phone.heic",
    ]
    assert str(skipped).startswith("4 unreadable, and left out: cut.png (image file is truncated")


def test_a_subfolder_names_a_class_as_well_as_a_folder_can():
    expected = {
        "Tabby_Cat/a.png": 0,
        "test/t-shirt_top/a.png": 1,
        "cafe\u0301/2024/a.png": 2,  # macOS stores an accent separately.
        "1/a.png": 1,
        "tabby/2/a.png": 0,
    }
    assert classes_in(folder_with(*expected)) == expected


def test_imagenets_folders_are_the_classes_in_order():
    expected = {"n01440764/a.png": 0, "n01443537/a.png": 1, "n01484850/a.png": 2}
    assert classes_in(folder_with(*expected)) == expected


def test_other_subfolders_are_no_labels(caplog):
    assert classes_in(folder_with("holiday/a.png", "02/a.png")) == {}
    assert "No subfolder" in caplog.text


def test_a_misspelt_class_is_refused():
    with pytest.raises(BadInput, match=r'"Cafee" .* Did you mean "Café"'):
        classes_in(folder_with("tabby/a.png", "Cafee/a.png"))


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("csv", 'file_name,label\na.png,"tabby, tabby cat"\nx/b.png,Café\n', "utf-8"),
        ("CSV", "File Name;Label\r\n\r\na.png;tabby\r\n;\r\nx\\b.png; Café \r\n", "utf-8-sig"),
        ("csv", "sep=;\nlabel;file_name;note\n0;./a.png;\n2;x/b.png;ok", "utf-8"),
        ("csv", "My pictures,\n,\nfile_name,label\na.png,0\nx/b.png,2\n", "utf-8"),
        ("csv", 'File names and classes\nfilename,label\na.png,0.0\nx/b.png,"2.0" \n', "utf-8"),
        ("csv", "file_name\tlabel\na.png\t0\nx/b.png\tCafé\n", "utf-16"),
        ("jsonl", '{"file_name":"a.png","label":0}\n\n{"file_name":"x/b.png","label":2}', "utf-8"),
    ],
)
def test_a_label_file_is_read_as_a_spreadsheet_saves_it(name, text, encoding):
    folder = folder_with("a.png", "x/b.png")
    (folder / f"metadata.{name}").write_bytes(text.encode(encoding))

    assert classes_in(folder) == {"a.png": 0, "x/b.png": 2}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"name,label\na.png,0", "file_name"),
        (b"file_name,label", "no row has a label"),
        (b"file_name,label\n../a.png,0", "outside the folder"),
        (b"file_name,label\na.png,tabby, tabby cat", "line 2 has too many columns"),
        (b'file_name,label\nb.png,0\na.png,"tabby\nc.png,0', "quotes in line 3"),
        (b"file_name,label\na.png,0\na.png,1", "two labels"),
        (b"file_name,label\na.png,Caf\xe9", "save the file as UTF-8"),
    ],
)
def test_a_wrong_label_file_is_refused_with_the_cause(content, said):
    (folder_with("a.png") / "metadata.csv").write_bytes(content)
    with pytest.raises(BadInput, match=said):
        classes_in(Path("data"))


def test_a_picture_without_a_label_and_a_label_without_a_picture_are_counted():
    rows = [{"file_name": name, "label": 0} for name in ("a.png", "gone.png")]
    (folder_with("a.png", "b.png") / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    skipped = Skipped()

    assert len([*read_each(picture_folder(Path("data")).select(range(3)), skipped)]) == 1
    assert [it["name"] for it in skipped.first] == ["b.png", "gone.png"]


def test_each_subfolder_may_have_a_label_file_and_macos_may_spell_the_names():
    folder = folder_with("train/a.png", "test/cafe\u0301.png")
    (folder / "train" / "metadata.csv").write_text("file_name,label\na.png,1")
    (folder / "test" / "metadata.csv").write_text("file_name,label\ncafé.png,2", "utf-8")

    assert classes_in(folder) == {"train/a.png": 1, "test/cafe\u0301.png": 2}
