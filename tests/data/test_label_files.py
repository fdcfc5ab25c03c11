"""A label file and class folders give each image the class that their author meant, or an error."""

import random
import unicodedata
from pathlib import Path

import pytest
from PIL import Image

from sparsetrain import UsageError, data
from sparsetrain.data.images.label_files import files_by_class

IMAGES, CLASSES = ["v_1.png", "v_2.png", "v_3.png"], ["ant", "bée", "sea cow"]
MEANT = {"bée": ["v_1.png", "v_3.png"], "ant": ["v_2.png"]}


def read(text, images=IMAGES, classes=CLASSES):
    Path("labels.csv").write_text(text, encoding="utf-8")
    return files_by_class(Path("labels.csv"), images, classes)


@pytest.mark.parametrize(
    "text",
    [
        "label,image\n1,v_1.png\n0,v_2.png\n1,v_3.png\n",
        "v_1.png,1.0\nv_2.png,0.0\nv_3.png,1\n",
        ",image,label\n0,v_1.png,bée\n1,v_2.png,ant\n2,v_3.png,bée\n",
        ',label,image\n0,1.000e+00,"v_1.png"\n1,0.000e+00,"v_2.png"\n2,1,v_3.png\n',
        "0,1,v_1.png\n1,0,v_2.png\n2,1,v_3.png\n",
        "image;fold;label\nv_1;2;1\nv_2;2;0\nv_3;0;1\n",
        "PredictionString,ImageId\nbée 1 2 3 4 bée 5 6 7 1,v_1\nant 1 2 3 2 ,v_2\nbée,v_3\n",
        "v_1.png\tbée\t0\t2\t1\t1\nv_2.png\tant\t1\t2\t0\t2\nv_3.png\tbée\t2\t2\t1\t0\n",
        '"image" "y"\n"1" "v_1.png" "bée"\n"2" "v_2.png" "ant"\n"3" "v_3.png" "bée"\n',
        "My labels, 2024\n\nimage,label\nval/v_1.png,1\nval\\v_2.png,0\nV_3.PNG,1\nTotal,2\n",
        unicodedata.normalize("NFD", "v_1 bée\nv_2   ant\nv_3 bée\n"),
        "label\nbée\nant\nbée\n",
    ],
)
def test_a_label_file_as_people_write_it(text):
    assert read(text) == MEANT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("v_1,1\nv_2,-1\nv_3,1\n", "line 2 gives v_2.png the label '-1'"),
        ('v_1,1\nv_2,"0,1"\nv_3,1\n', "line 2 gives v_2.png the label '0,1'"),
        ("v_1,1\nv_2,0 1\nv_3,1\n", "line 2 gives v_2.png the label '0 1'"),
        ("v_1,1\nv_2,\nv_3,1\n", "line 2 gives v_2.png the label ''"),
        ("v_1,1\nv_2,2\nv_3,3\n", "line 3 .* nor an index from 0 to 2"),
        ("v_1,ant 1 2 3 4 bée 1 2 3 4\nv_2,ant\nv_3,ant\n", "line 1 gives v_1.png"),
        ("image,fold,label\nv_1,0,1\nv_2,0,9\nv_3,1,1\n", "line 3 gives v_2.png the label '9'"),
        ("v_1,2,1\nv_2,2,0\nv_3,0,1\n", "2 columns that could be the labels"),
        ("image,fold\nv_1,0\nv_2,1\nv_3,0\n", "no columns that could be the labels"),
        ("v_1,1\nv_2,0\nv_3,1\nv_1,0\n", "two different labels, in lines 1 and 4"),
        ("ant\nant\nTotal\n", "line 3 holds 'Total'"),
        ("w_1,1\nw_2,0\nw_3,1\n", "'IMAGE CLASS' for an image such as v_1.png"),
    ],
)
def test_a_label_that_is_unclear_is_refused_with_its_line(text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


def test_numbers_are_never_both_names_and_indices():
    named = read("v_1,01\nv_2,1.0\nv_3,2\n", classes=["01", "1", "2"])
    assert named == {"01": ["v_1.png"], "1": ["v_2.png"], "2": ["v_3.png"]}
    for text in ("v_1,0\nv_2,1\nv_3,2\n", "v_1,01\nv_2,1\nv_3,2\n"):
        with pytest.raises(UsageError, match=r"line 1 .* no class name\."):
            read(text, classes=["1", "2", "3"])


def test_images_that_are_called_by_numbers_or_share_a_stem():
    assert read("label,id\n1,0\n0,1\n2,2\n", ["0.png", "1.png", "2.png"])["bée"] == ["0.png"]
    found = read("a.jpg,sea cow\na.png,ant\nmy é.png,0\n", ["a.jpg", "a.png", "my e\u0301.png"])
    assert found == {"sea cow": ["a.jpg"], "ant": ["a.png", "my e\u0301.png"]}


def test_labels_in_order_need_one_order():
    with pytest.raises(UsageError, match=r"v_10\.png comes before v_2\.png by name"):
        read("ant\nbée\n", ["v_10.png", "v_2.png"])


def test_any_order_of_rows_and_columns_gives_the_same_classes():
    draw = random.Random(0)
    images = [f"{number}.png" for number in range(12)]
    for _ in range(50):
        labels = [draw.randrange(3) for _ in images]
        spelt = draw.choice([labels, [CLASSES[label] for label in labels]])
        columns = [("file", *images), ("label", *spelt), ("", *range(12))]
        columns.append(("fold", *(draw.randrange(3) for _ in images)))
        headings, *rows = zip(*draw.sample(columns, 4), strict=True)
        delimiter = draw.choice(",;\t|")
        lines = [delimiter.join(map(str, row)) for row in (headings, *draw.sample(rows, 12))]
        found = read("\n".join(lines), images)
        assert all(image in found[CLASSES[n]] for image, n in zip(images, labels, strict=True))


def class_folders(*names):
    for split in ("train", "test"):
        for name in names:
            Path("root", split, name).mkdir(parents=True)
            Image.new("L", (4, 4), 99).save(Path("root", split, name, "a.png"))
    return "root"


@pytest.mark.parametrize("names", [("001", "01", "1"), ("1000", "1e3"), ("-1", "1"), ("A", "a")])
def test_class_folders_that_are_spelt_differently_stay_apart(names):
    assert data.folder(class_folders(*names)).class_names == list(names)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("0", "1", "1.0"), "'1' and '1.0'. Merge them"),
        (("cat", "cat "), "'cat' and 'cat '. Merge them"),
        (("-1", "0", "1", "2"), "'-1', which usually marks images that have no label"),
    ],
)
def test_class_folders_that_are_no_classes_are_refused(names, message):
    with pytest.raises(UsageError, match=message):
        data.folder(class_folders(*names))
