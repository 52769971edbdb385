import pytest
from labeling import label_files

from relscene import SceneGraph, read_graphs, write_graphs


def test_interrupted_labeling_resumes_at_the_unfinished_file(tmp_path):
    paths, calls = [tmp_path / "coco.jsonl", tmp_path / "flickr.jsonl"], []
    for path in paths:
        write_graphs(path, [SceneGraph(["cup"], [[0, 0, 4, 4]])])

    def label_graphs(graphs, *, is_coco):
        calls.append(is_coco)
        yield graphs[0].replace(labels=["mug"])
        if len(calls) == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        label_files(label_graphs, tmp_path / "labeled", paths)
    label_files(label_graphs, tmp_path / "labeled", paths)
    assert calls == [True, False, False]
    assert next(read_graphs(tmp_path / "labeled/flickr.jsonl")).labels == ("mug",)
