"""The LoRA loop of diffusers' examples, whose frozen VAE and text encoders are no part of the model."""

import pytest
import torch
import torch.nn.functional as F

import fxmem
from benchmarks.meter import true_peak

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def fine_tune():
    torch.manual_seed(0)
    small = {"norm_num_groups": 2, "layers_per_block": 1, "block_out_channels": (8, 8)}
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **small
    )
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = transformers.CLIPTextConfig(vocab_size=2000, bos_token_id=0, eos_token_id=1, **sizes)
    encoders = [transformers.CLIPTextModel(text), transformers.CLIPTextModelWithProjection(text)]
    unet = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=2,
        **small,
    )
    for module in (vae, *encoders, unet):
        module.requires_grad_(False)
    unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"]))
    optimizer = torch.optim.AdamW([parameter for parameter in unet.parameters() if parameter.requires_grad])
    with torch.device("cpu"):
        scheduler = diffusers.DDPMScheduler()
        batch = {"pixel_values": torch.randn(2, 3, 32, 32), "input_ids": torch.randint(2, 2000, (2, 9))}

    def step(unet, batch, optimizer):
        latents = vae.encode(batch["pixel_values"]).latent_dist.sample() * vae.config.scaling_factor
        noise = torch.randn_like(latents)
        times = torch.randint(scheduler.config.num_train_timesteps, (len(latents),), device=latents.device)
        prompt = torch.cat([encoder(batch["input_ids"]).last_hidden_state for encoder in encoders], -1)
        loss = F.mse_loss(unet(scheduler.add_noise(latents, noise, times), times, prompt).sample, noise)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return unet, batch, {"step": step, "optimizer": optimizer}, [vae, *encoders]


def test_the_peak_is_that_of_a_real_run_with_the_frozen_models_weights():
    def build():
        unet, batch, loop, _ = fine_tune()
        return lambda: loop["step"](unet, batch, loop["optimizer"])

    unet, batch, loop, frozen = fine_tune()
    report = fxmem.analyze(unet, batch, device="cpu", **loop)
    true = true_peak(build)
    weights = sum(parameter.nbytes for module in (unet, *frozen) for parameter in module.parameters())
    assert report.peak_bytes == pytest.approx(true, rel=0.03)
    assert report.breakdown["parameters"] == weights


def test_weightless_models_give_the_same_figures_for_a_gpu():
    with torch.device("meta"):
        weightless = fine_tune()
    first, second = (
        fxmem.analyze(unet, batch, device="T4", **loop) for unet, batch, loop, _ in (weightless, fine_tune())
    )
    assert first.peak_bytes == second.peak_bytes and first.fits
