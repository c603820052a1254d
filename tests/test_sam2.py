"""SAM 2.1 against `transformers`. The published weights come from the hub's cache, or are downloaded into it."""

import jax
import numpy as np
import pytest
from PIL import Image

from jboxseg.data import scenes
from jboxseg.labeller.published import PublishedWeights
from jboxseg.models.sam2 import VARIANTS, Sam2, weights
from jboxseg.ops.platform import compiler_options

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def assert_matches_reference(reference, size, params, side):
    pixels = Image.fromarray(scenes.generate_scene(np.random.default_rng(0), (256, 256))[0]).resize((side, side))
    image = np.float32(pixels)[None] / 58 - 2
    boxes = np.float32([[0.1, 0.2, 0.7, 0.8], [0.5, 0.5, 0.6, 0.65]]) * side
    apply = jax.jit(Sam2(size).apply, compiler_options=compiler_options())
    actual = apply({"params": params}, image, boxes)
    reference.eval().mask_decoder.dynamic_multimask_via_stability = False
    with torch.no_grad():
        embeddings = reference.get_image_embeddings(torch.tensor(image).permute(0, 3, 1, 2))
        outputs = [
            reference(image_embeddings=embeddings, input_boxes=torch.tensor(boxes)[None], multimask_output=is_multiple)
            for is_multiple in (False, True)
        ]
    expected_logits = torch.cat([output.pred_masks[0] for output in outputs], 1).permute(0, 2, 3, 1)
    assert expected_logits.std() > 0.1
    np.testing.assert_allclose(actual.logits, expected_logits, atol=1e-3)
    np.testing.assert_allclose(actual.predicted_iou, torch.cat([o.iou_scores[0] for o in outputs], 1), atol=1e-3)


def test_published_tiny_model_equals_transformers():
    repository, revision = weights.REPOSITORIES["tiny"]
    reference = transformers.Sam2Model.from_pretrained(repository, revision=revision)
    assert_matches_reference(reference, "tiny", PublishedWeights("tiny").params, 1024)


@pytest.mark.parametrize("size", VARIANTS)
def test_variant_equals_the_published_config(size):
    repository, revision = weights.REPOSITORIES[size]
    expected = transformers.Sam2Config.from_pretrained(repository, revision=revision).vision_config.backbone_config
    variant = VARIANTS[size]
    assert [variant.width << stage for stage in range(4)] == expected.embed_dim_per_stage
    assert [variant.head_count << stage for stage in range(4)] == expected.num_attention_heads_per_stage
    assert list(variant.stage_depths) == expected.blocks_per_stage
    assert list(variant.global_blocks) == expected.global_attention_blocks
    assert list(variant.window_sides) == expected.window_size_per_stage
    assert [variant.position_side] * 2 == expected.window_positional_embedding_background_size
