"""RRM and SGTR at a tiny size, on random trunk features."""

import pytest
import torch
from torch.testing import assert_close

from relscene.models.registry import build_model
from relscene.structures.predictions import Targets, TextEmbeddings
from relscene.structures.vocabulary import Vocabulary

VOCABULARY = Vocabulary(["person", "hat", "horse", "cup"], ["on", "ride", "near"])
TEXT = TextEmbeddings(*[torch.zeros(0, 1)] * 3, torch.zeros(3))
TRUNK = {
    "resnet_blocks": [1] * 4,
    "resnet_width": 1,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "feed_forward": 4,
}
SIZES = {"width": 32, "heads": 2, "feed_forward": 32, "dropout": 0}
RRM = SIZES | {
    "kind": "rrm",
    "predicate_queries": 5,
    "triplet_queries": 6,
    "rough_layers": 1,
    "refine_layers": 2,
}
SGTR = SIZES | {"kind": "sgtr", "queries": 6, "encoder_layers": 1, "layers": 2, "assembled": 1}
BOXES = torch.tensor([[0.1, 0.1, 0.4, 0.5], [0.3, 0.4, 0.9, 0.9], [0.6, 0.1, 0.8, 0.3]])
LABELS = [[0, 1, 2], [3, 0, -1]]
TRIPLETS = [[[0, 1, 0], [2, 1, 1]], [[1, 0, 2], [-1, -1, -1]]]

each_decoder = pytest.mark.parametrize("decoder", [RRM, SGTR], ids=["rrm", "sgtr"])


def create_model(decoder):
    """Build a model without its trunk, which features replace."""
    torch.manual_seed(0)
    model = build_model({"kind": "one-stage", "trunk": TRUNK, "decoder": decoder}, VOCABULARY)
    model.backbones.clear()
    return model


def create_features(batch_size):
    return {
        "tokens": torch.randn(batch_size, 7, 256),
        "token_positions": torch.randn(batch_size, 7, 256),
        "token_mask": torch.ones(batch_size, 7),
        "entity_states": torch.randn(batch_size, 1, 5, 256),
    }


def create_targets(labels, triplets):
    boxes = BOXES.expand(len(labels), -1, -1)
    return Targets(boxes, torch.tensor(labels), None, torch.tensor(triplets), None, None, {})


@each_decoder
@pytest.mark.slow
def test_model_overfits_two_images_with_three_predicates(decoder):
    model, features, targets = (
        create_model(decoder),
        create_features(2),
        create_targets(LABELS, TRIPLETS),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    for step in range(200):
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / 200)
        optimizer.zero_grad()
        sum(model.compute_losses(features, TEXT, targets).values()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    for graph in model.eval().predict_stages(features, TEXT).values():
        for index, triplets in enumerate(targets.triplets):
            expected = triplets[triplets[:, 2] >= 0]
            predicates, order = graph.predicate_scores[index, : len(expected)].argmax(1).sort()
            pairs, expected_pairs = graph.pair_indices[index, order], expected[:, :2]
            assert_close(predicates, expected[:, 2])
            assert_close(
                graph.label_indices[index, pairs], targets.label_indices[index, expected_pairs]
            )
            assert_close(graph.boxes[index, pairs], BOXES[expected_pairs], atol=0.05, rtol=0)
            assert len(pairs.unique()) == len(expected_pairs.unique())


@each_decoder
@pytest.mark.parametrize("labels", [[-1, -1, -1], [0, -1, -1]])
def test_image_without_relations_gives_finite_gradients(decoder, labels):
    model, targets = create_model(decoder), create_targets([labels], [[[-1, -1, -1]]])
    sum(model.compute_losses(create_features(1), TEXT, targets).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@each_decoder
def test_repeated_triplets_and_padding_do_not_change_the_losses(decoder):
    model, features = create_model(decoder), create_features(1)
    losses = [
        model.compute_losses(features, TEXT, create_targets(LABELS[:1], [triplets]))
        for triplets in (TRIPLETS[0], [*TRIPLETS[0] * 2, [-1, -1, -1]])
    ]
    assert_close(*losses)


@each_decoder
def test_padded_tokens_and_other_images_do_not_change_a_prediction(decoder):
    model, features = create_model(decoder).eval(), create_features(2)
    features["token_mask"][0, 4:] = 0
    single = {name: feature[:1, :4] for name, feature in features.items()}
    batched = model.predict_from_features(features, TEXT)
    assert_close(
        [None if field is None else field[:1] for field in batched],
        list(model.predict_from_features(single, TEXT)),
        atol=1e-4,
        rtol=1e-4,
    )


@each_decoder
def test_boxes_and_losses_are_fp32_under_autocast(decoder):
    model, features = create_model(decoder), create_features(2)
    features["entity_states"] = features["entity_states"].bfloat16()
    expected_boxes = model.detect_entities(features["entity_states"][:, -1]).boxes
    with torch.autocast("cpu", torch.bfloat16):
        encoded, outputs = model.predict_triplets(features)
        losses = model.compute_losses(features, TEXT, create_targets(LABELS, TRIPLETS))
    assert torch.equal(encoded.entities.boxes, expected_boxes)
    tensors = [*losses.values(), *(role.boxes for output in outputs for role in output.entities)]
    assert {tensor.dtype for tensor in tensors} == {torch.float32}


@pytest.mark.parametrize("module", ["eaq", "tqg", "fmi", "emi", "pmi", "epr"])
def test_each_rrm_module_can_be_disabled(module):
    complete, ablated = create_model(RRM), create_model(RRM | {module: False})
    missing_names, unexpected_names = ablated.load_state_dict(complete.state_dict(), strict=False)
    assert not missing_names
    assert bool(unexpected_names) == (module != "epr")
    features = create_features(1)
    first, second = (model.predict_triplets(features)[1][-1] for model in (complete, ablated))
    assert not torch.allclose(first.predicate_logits, second.predicate_logits)
    affects_only_predicates = module in ("eaq", "pmi", "epr")
    assert (
        torch.equal(first.entities[0].logits, second.entities[0].logits) == affects_only_predicates
    )


@pytest.mark.parametrize(
    ("layer_count", "stages", "query_counts"),
    [(0, ("rough",), [5]), (2, ("rough", "refined"), [5, 6, 6])],
)
def test_rrm_supervises_the_rough_part_and_every_refine_layer(layer_count, stages, query_counts):
    model = create_model(RRM | {"refine_layers": layer_count})
    outputs = model.predict_triplets(create_features(1))[1]
    assert [output.predicate_logits.shape[1] for output in outputs] == query_counts
    assert tuple(model.decoder.stages) == stages


@each_decoder
def test_geometry_setting_changes_only_the_box_projection(decoder):
    box, center = (
        create_model(decoder | {"geometry": name}).state_dict() for name in ("box", "centre")
    )
    changed_names = {name.split(".")[-2] for name in box if box[name].shape != center[name].shape}
    assert changed_names == {"box_projection"}
