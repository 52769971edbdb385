"""The same two scene graphs, serialized independently of relscene in every supported layout."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from relscene.structures.graph import SceneGraph

CLASSES = ["person", "horse", "hat", "kite"]
PREDICATES = ["ride", "on", "wear", "next to", "fly"]
SCENES = [
    SceneGraph(
        ["person", "horse", "hat"],
        [[128, 96, 384, 672], [64, 288, 640, 768], [192, 96, 320, 192]],
        [[0, 1], [0, 1], [0, 2]],
        ["ride", "on", "wear"],
        image="1.jpg",
        width=1024,
        height=768,
    ),
    SceneGraph(
        ["horse", "person"],
        [[512, 128, 1024, 448], [0, 64, 256, 512]],
        [[1, 0]],
        ["next to"],
        image="2.jpg",
        width=1024,
        height=512,
    ),
]
SCENES_BY_ID = list(enumerate(SCENES, 1))


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def get_size(scene):
    return {"width": scene.width, "height": scene.height}


def to_xywh(box):
    return {"x": box[0], "y": box[1], "w": box[2] - box[0], "h": box[3] - box[1]}


def get_class_ids(scene, first_id=0):
    return [CLASSES.index(label) + first_id for label in scene.labels]


def get_triplets(scene, first_id=0):
    return [[s, o, PREDICATES.index(p) + first_id] for s, p, o, _ in scene.relations]


def write_graph_file(directory):
    records = [
        {"version": 1, "image": scene.image, **get_size(scene)}
        | {"objects": [{"label": label, "box": box} for label, box, _ in scene.objects]}
        | {
            "relations": [
                {"subject": s, "predicate": p, "object": o} for s, p, o, _ in scene.relations
            ]
        }
        for scene in SCENES
    ]
    path = directory / "test.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_vrd(directory):
    def build_object(scene, index):
        x1, y1, x2, y2 = scene.objects[index].box
        return {"category": get_class_ids(scene)[index], "bbox": [y1, y2, x1, x2]}

    write_json(directory / "objects.json", CLASSES)
    write_json(directory / "predicates.json", PREDICATES)
    images = {
        scene.image: [
            {"subject": build_object(scene, s), "predicate": p, "object": build_object(scene, o)}
            for s, o, p in get_triplets(scene)
        ]
        for scene in SCENES
    }
    return write_json(directory / "annotations_test.json", images)


def write_vg150(directory):
    corners = np.concatenate([scene.boxes for scene in SCENES])
    boxes = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    arrays = {
        "split": [2, 2],
        "img_to_first_box": [0, 3],
        "img_to_last_box": [2, 4],
        "img_to_first_rel": [0, 3],
        "img_to_last_rel": [2, 3],
        "boxes_1024": boxes,
        "boxes_512": boxes / 2,
        "labels": [[1], [2], [3], [2], [1]],
        "relationships": [[0, 1], [0, 1], [0, 2], [4, 3]],
        "predicates": [[1], [2], [3], [4]],
    }
    with h5py.File(directory / "VG-SGG.h5", "w") as file:
        for key, values in arrays.items():
            file[key] = np.array(values, dtype=np.int32)
    names = {
        "label_to_idx": {name: record_id for record_id, name in enumerate(CLASSES, 1)},
        "predicate_to_idx": {name: record_id for record_id, name in enumerate(PREDICATES, 1)},
    }
    write_json(directory / "VG-SGG-dicts.json", names)
    head, tail = ({"image_id": record_id, **get_size(scene)} for record_id, scene in SCENES_BY_ID)
    corrupt = [{"image_id": n, "width": 9, "height": 9} for n in (1592, 1722, 4616, 4617)]
    write_json(directory / "image_data.json", [head, *corrupt, tail])
    return directory / "VG-SGG.h5"


def build_vg_objects(scene):
    return [
        {"object_id": 70 + index, "names": [label], **to_xywh(box)}
        for index, (label, box, _) in enumerate(scene.objects)
    ]


def write_visual_genome(directory):
    write_json(
        directory / "image_data.json",
        [{"image_id": n, **get_size(scene)} for n, scene in SCENES_BY_ID],
    )
    write_json(
        directory / "objects.json",
        [{"image_id": n, "objects": build_vg_objects(s)} for n, s in SCENES_BY_ID],
    )
    records = []
    for record_id, scene in SCENES_BY_ID:
        endpoints = [{"name": node.pop("names")[0], **node} for node in build_vg_objects(scene)]
        rows = [
            {"subject": endpoints[s], "predicate": p.upper(), "object": endpoints[o]}
            for s, p, o, _ in scene.relations
        ]
        records.append({"image_id": record_id, "relationships": rows})
    return write_json(directory / "relationships.json", records)


def write_visual_genome_graphs(directory):
    records = [
        {"image_id": record_id, **get_size(scene), "objects": build_vg_objects(scene)}
        | {"relationships": [
            {"subject_id": 70 + s, "predicate": p, "object_id": 70 + o}
            for s, p, o, _ in scene.relations
        ]}
        for record_id, scene in SCENES_BY_ID
    ]  # fmt: skip
    return write_json(directory / "scene_graphs.json", records)


def write_gqa(directory):
    def build_node(scene, index):
        label, box, _ = scene.objects[index]
        edges = [{"name": p, "object": f"7{o}"} for s, p, o, _ in scene.relations if s == index]
        return {"name": label, **to_xywh(box), "relations": edges}

    images = {
        str(n): get_size(s)
        | {"objects": {f"7{index}": build_node(s, index) for index in range(len(s.labels))}}
        for n, s in SCENES_BY_ID
    }
    return write_json(directory / "val_sceneGraphs.json", images)


def write_gqa_200(directory):
    names = {"ind_to_classes": CLASSES, "ind_to_predicates": PREDICATES}
    write_json(
        directory / "GQA_200_ID_Info.json", {k: ["__background__", *v] for k, v in names.items()}
    )
    lists = {
        "filenames_all": [scene.image for scene in SCENES],
        "img_info_all": [get_size(scene) for scene in SCENES],
        "gt_boxes_all": [scene.boxes.tolist() for scene in SCENES],
        "gt_classes_all": [get_class_ids(scene, 1) for scene in SCENES],
        "relationships_all": [get_triplets(scene, 1) for scene in SCENES],
    }
    return write_json(directory / "GQA_200_Test.json", lists)


def write_open_images(directory):
    write_json(directory / "categories_dict.json", {"obj": CLASSES, "rel": PREDICATES})
    records = [
        {"img_fn": str(record_id), "img_size": [scene.width, scene.height]}
        | {
            "bbox": scene.boxes.tolist(),
            "det_labels": get_class_ids(scene),
            "rel": get_triplets(scene),
        }
        for record_id, scene in SCENES_BY_ID
    ]
    return write_json(directory / "vrd-test-anno.json", records)


def write_open_images_csv(directory):
    ids = [name.replace(" ", "_") for name in PREDICATES]
    (directory / "classes-vrd.csv").write_text(
        "".join(f"/m/0{n},{c}\n" for n, c in enumerate(CLASSES))
    )
    (directory / "relationships-description.csv").write_text("".join(f"{p},{p}\n" for p in ids))
    sides = ",".join(side + role for role in "12" for side in ("XMin", "XMax", "YMin", "YMax"))
    lines = [f"ImageID,LabelName1,LabelName2,{sides},RelationshipLabel"]
    for record_id, scene in SCENES_BY_ID:
        fractions = (scene.boxes / ([scene.width, scene.height] * 2))[:, [0, 2, 1, 3]].tolist()
        for s, o, p in get_triplets(scene):
            labels = [f"/m/0{get_class_ids(scene)[role]}" for role in (s, o)]
            lines.append(
                ",".join(map(str, [record_id, *labels, *fractions[s], *fractions[o], ids[p]]))
            )
    path = directory / "validation-annotations-vrd.csv"
    path.write_text("\n".join(lines) + "\n")
    return path


def write_psg(directory):
    data = [
        {"image_id": str(n), "file_name": scene.image, **get_size(scene)}
        | {"relations": get_triplets(scene)}
        | {"annotations": [
            {"bbox": node.box, "category_id": class_id}
            for node, class_id in zip(scene.objects, get_class_ids(scene), strict=True)
        ]}
        for n, scene in SCENES_BY_ID
    ]  # fmt: skip
    names = {"thing_classes": CLASSES[:2], "stuff_classes": CLASSES[2:]}
    document = {"data": data, "test_image_ids": ["1", "2"], "predicate_classes": PREDICATES}
    return write_json(directory / "psg.json", document | names)


def build_coco_document(first_id):
    return {
        "images": [
            {"id": n, "file_name": scene.image, **get_size(scene)} for n, scene in SCENES_BY_ID
        ],
        "categories": [{"id": n, "name": name} for n, name in enumerate(CLASSES, first_id)],
        # IDs descend, so that a reader that confuses IDs with indices fails.
        "annotations": [
            {"id": 100 * n - index, "image_id": n, "bbox": list(to_xywh(box).values())}
            | {"category_id": get_class_ids(scene, first_id)[index]}
            for n, scene in SCENES_BY_ID
            for index, (_, box, _) in enumerate(scene.objects)
        ],
    }


def write_coco(directory, first_id=1):
    rows = [
        {"image_id": n, "subject_id": 100 * n - s, "object_id": 100 * n - o, "predicate_id": p}
        for n, scene in SCENES_BY_ID
        for s, o, p in get_triplets(scene, first_id)
    ]
    names = [{"id": record_id, "name": name} for record_id, name in enumerate(PREDICATES, first_id)]
    document = build_coco_document(first_id) | {"rel_categories": names, "rel_annotations": rows}
    return write_json(directory / "_annotations.coco.json", document)


def write_reltr(directory, first_id=1):
    rows = {str(record_id): get_triplets(scene, first_id) for record_id, scene in SCENES_BY_ID}
    names = ["__background__"] * first_id + PREDICATES
    write_json(directory / "rel.json", {"test": rows, "rel_categories": names})
    return write_json(directory / "test.json", build_coco_document(first_id))


def write_actions(directory):
    images = [
        {"file_name": scene.image, "actions": [p for _, _, p in get_triplets(scene)]}
        | {"boxes_h": scene.boxes[scene.pairs[:, 0]].tolist()}
        | {"boxes_o": scene.boxes[scene.pairs[:, 1]].tolist()}
        | {"objects": [get_class_ids(scene, 1)[o] for _, o, _ in get_triplets(scene)]}
        for scene in SCENES
    ]
    names = {"objects": ["background", *CLASSES], "classes": PREDICATES}
    sizes = [[scene.width, scene.height] for scene in SCENES]
    return write_json(
        directory / "instances_vcoco_val.json", {"annotations": images, "size": sizes} | names
    )


def write_csv(directory):
    path = directory / "labels.csv"
    path.write_text(
        "image,width,height,subject,subject_x1,subject_y1,subject_x2,subject_y2,"
        "predicate,object,object_x1,object_y1,object_x2,object_y2\n"
        "1.jpg,1024,768,person,128,96,384,672,ride,horse,64,288,640,768\n"
        "1.jpg,1024,768,person,128,96,384,672,on,horse,64,288,640,768\n"
        "1.jpg,1024,768,person,128,96,384,672,wear,hat,192,96,320,192\n"
        "2.jpg,1024,512,person,0,64,256,512,next to,horse,512,128,1024,448\n"
    )
    return path


WRITERS = {
    write.__name__.removeprefix("write_"): write
    for write in (
        *(
            write_graph_file,
            write_vrd,
            write_vg150,
            write_visual_genome,
            write_visual_genome_graphs,
            write_gqa,
            write_gqa_200,
        ),
        *(
            write_open_images,
            write_open_images_csv,
            write_psg,
            write_coco,
            write_reltr,
            write_actions,
            write_csv,
        ),
    )
} | {
    "coco_from_0": lambda directory: write_coco(directory, first_id=0),
    "reltr_from_0": lambda directory: write_reltr(directory, first_id=0),
}


def write_layout(layout: str, directory: Path) -> Path:
    directory.mkdir(exist_ok=True)
    for scene in SCENES:
        Image.new("L", (scene.width, scene.height)).save(directory / scene.image)
    return WRITERS[layout](directory)


@pytest.fixture(params=WRITERS)
def layout(request):
    """Parametrizes a test over all layout names."""
    return request.param


@pytest.fixture
def write_sample(tmp_path):
    """A function that writes the graphs and images in a layout and returns the annotation file."""
    return lambda layout: write_layout(layout, tmp_path / layout)


@pytest.fixture
def scenes():
    return SCENES


@pytest.fixture
def summarize_graphs():
    """A function that returns graph content without object order, which some layouts lose."""
    return lambda graphs: [
        (graph.image, graph.width, graph.height, sorted(graph.objects), [
            (graph.objects[s], p, graph.objects[o]) for s, p, o, _ in graph.relations
        ])
        for graph in graphs
    ]  # fmt: skip


@pytest.fixture
def edit_json():
    """A function that sets one value in a file: ``edit_json(file, "images", 0, "id", to=7)``."""

    def set_value(path, *key_path, to):
        document = container = json.loads(path.read_text())
        for key in key_path[:-1]:
            container = container[key]
        container[key_path[-1]] = to
        return write_json(path, document)

    return set_value
