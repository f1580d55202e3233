import pytest

from physpatch import UserError
from physpatch.io.datasets import find_images


def read_labels(directory, table_text):
    """Return the labels of `0.png` and `1.png` according to a `labels.csv` with `table_text`."""
    for name in "0.png", "1.png":
        (directory / name).touch()
    (directory / "labels.csv").write_text(table_text)
    return [item.label for item in find_images(directory)]


@pytest.mark.parametrize(
    "table_text",
    [
        "file,target,label\n0.png,x,cat\n1.png,x,dog",
        "category,file,label\nx,0.png,cat\nx,1.png,dog",
        "file,target,true_label\n0.png,x,cat\n1.png,x,dog",
        "file,label,True Label\n0.png,x,cat\n1.png,x,dog",
        "ImageId,TargetClass,TrueLabel\n0,x,cat\n1,x,dog",
        "file,target,notes\n0.png,cat,blurred\n1.png,dog",
        ",file,label\n0,1.png,dog\n1,0.png,cat",
        ",image,label\n0,1,dog\n1,0,cat",
        "Export of 2 images\nfile;label\n0.png;cat\n1.png;dog",
        "0.png,,cat\n1.png,,dog",
    ],
)
def test_label_table_selects_true_label_column(tmp_path, table_text):
    assert read_labels(tmp_path, table_text) == ["cat", "dog"]


def test_numeric_label_column_is_not_read_as_file_names(tmp_path):
    assert read_labels(tmp_path, "label,id\n1,0\n0,1") == ["1", "0"]


@pytest.mark.parametrize("header", ["target,category", "label,Label", "target,gt_class"])
def test_label_table_rejects_ambiguous_header(tmp_path, header):
    with pytest.raises(UserError, match="ambiguous header"):
        read_labels(tmp_path, f"file,{header}\n0.png,a,b\n1.png,a,b")


@pytest.mark.parametrize(
    ("table_text", "message"),
    [
        ("0.png,a,b\n1.png,a,b", "does not identify the column"),
        ("0.png,cat\n0.png,dog\n1.png,dog", r"two classes to 0\.png: 'cat' and 'dog'"),
        ("0.png,cat", r"no class for 1\.png"),
        ("", r"no class for 0\.png"),
    ],
)
def test_label_table_requires_exactly_one_label_per_image(tmp_path, table_text, message):
    with pytest.raises(UserError, match=message):
        read_labels(tmp_path, table_text)
