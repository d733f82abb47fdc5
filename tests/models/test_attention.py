import pytest
import timm
import torch
import torchvision

import kdcache
from kdcache import KdcacheError, losses
from kdcache.models.taps import Layers, run_tapped


def vit(num_classes=3, width=16, heads=2, patch=8):
    settings = {"img_size": 16, "patch_size": patch, "depth": 2, "num_heads": heads}
    return timm.models.VisionTransformer(num_classes=num_classes, embed_dim=width, **settings)


def attention(model, layer, images):
    found, tapped = [], Layers(model, model, images, "model")[layer].attention()
    run_tapped(model.eval(), lambda: model(images), [tapped], lambda _, x: found.append(x))
    return found[0]


def test_fused_and_plain_kernels_give_the_distribution_that_the_model_uses():
    model, images, used = vit(), torch.randn(3, 3, 16, 16), []
    torch.nn.init.normal_(model.blocks[1].attn.qkv.weight)
    fused = attention(model, "blocks.1", images)
    model.blocks[1].attn.fused_attn = False
    model.blocks[1].attn.attn_drop.register_forward_hook(lambda *call: used.append(call[2]))
    assert attention(model, "blocks.1", images).allclose(fused, atol=1e-5)
    assert used[-1].mean(1).allclose(fused, atol=1e-5) and fused.std() > 0.05


def test_torchs_own_attention_module_is_read_too():
    model, seen = torchvision.models.VisionTransformer(16, 8, 1, 2, 16, 32), []
    block = model.encoder.layers[0]
    block.ln_1.register_forward_hook(lambda *call: seen.append(call[2]))
    found = attention(model, "encoder.layers.encoder_layer_0", torch.randn(3, 3, 16, 16))
    assert found.allclose(block.self_attention(*[seen[-1]] * 3)[1], atol=1e-6)


def test_attention_kl_is_the_mean_over_real_rows():
    teacher, student = torch.tensor([[[0.5, 0.5], [0, 0]]]), torch.tensor([[[0.25, 0.75], [1, 0]]])
    assert losses.attention_kl(student, teacher).item() == pytest.approx(0.143841, abs=1e-5)
    assert losses.vector(
        torch.tensor([[3.0, 0]]), torch.tensor([[3.0, 4]])
    ).item() == pytest.approx(0.64)


def test_a_vit_teaches_its_attention_to_one_of_another_width_and_head_count(images, tmp_path):
    teacher, cache = vit(width=32, heads=4), tmp_path / "cache"
    torch.nn.init.normal_(teacher.blocks[0].attn.qkv.weight, std=0.3)
    given = {"image_size": 16, "normalize": "imagenet", "views": 2, "ignore_labels": True}
    kdcache.build_cache(
        teacher, images, cache, feature="blocks.0:distribution", logits="none", **given
    )
    options = {"loss": "attention_kl@blocks.0:blocks.0", "epochs": 20, "lr": 1e-2}
    epochs = kdcache.distill(cache, vit(0), tmp_path / "run", **options)["epochs"]
    assert epochs[-1]["loss"] < 0.7 * epochs[0]["loss"]
    with pytest.raises(KdcacheError, match="as many tokens"):
        kdcache.distill(cache, vit(0, patch=4), tmp_path / "other", **options)
