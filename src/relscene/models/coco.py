"""COCO's classes, by the category ids that DETR predicts."""

import torch
from torch import Tensor

from relscene.structures.vocabulary import Vocabulary

_NAMES = """-,person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,
fire hydrant,-,stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,
giraffe,-,backpack,umbrella,-,-,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,
baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,-,wine glass,cup,fork,knife,
spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,
potted plant,bed,-,dining table,-,-,toilet,-,tv,laptop,mouse,remote,keyboard,cell phone,microwave,
oven,toaster,sink,refrigerator,-,book,clock,vase,scissors,teddy bear,hair drier,toothbrush,-"""

_NAMES_BY_ID = [name.strip() for name in _NAMES.split(",")]
COCO_ID_COUNT = len(_NAMES_BY_ID)
COCO_CLASSES = {coco_id: name for coco_id, name in enumerate(_NAMES_BY_ID) if name != "-"}


def build_coco_mapping(vocabulary: Vocabulary) -> Tensor:
    """(92, C): 1 where a COCO id and a class of ``vocabulary`` have the same name."""
    mapping = torch.zeros(COCO_ID_COUNT, len(vocabulary.objects))
    for coco_id, name in COCO_CLASSES.items():
        if (class_index := vocabulary.find_object(name)) is not None:
            mapping[coco_id, class_index] = 1
    return mapping
