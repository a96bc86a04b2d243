"""A contrastive step of 1,024 pairs, whole and in micro-batches of 32: true peak, FLOPs and gradient."""

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import fxmem
from benchmarks.meter import true_peak

PAIRS, MICRO_BATCH = 1024, 32


def example():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.CLIPConfig(
        text_config={**sizes, "vocab_size": 500, "bos_token_id": 1, "eos_token_id": 499},
        vision_config={**sizes, "image_size": 16, "patch_size": 4},
        projection_dim=32,
    )
    ids, images = torch.randint(2, 499, (PAIRS, 16)), torch.randn(PAIRS, 3, 16, 16)
    ids[:, -1] = 499
    return transformers.CLIPModel(config), {"input_ids": ids, "pixel_values": images, "return_loss": True}


def measured(backward):
    def build():
        model, batch = example()
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            backward(model, batch)
            optimizer.step()
            optimizer.zero_grad()

        return step

    model, batch = example()
    backward(model, batch)  # accumulate checks the step once, on stand-ins
    model.zero_grad()
    with FlopCounterMode(display=False) as counter:
        backward(model, batch)
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return true_peak(build), counter.get_total_flops(), gradient


def main():
    peak, flops, whole = measured(lambda model, batch: model(**batch).loss.backward())
    lean, more, cached = measured(
        lambda model, batch: fxmem.accumulate(model, batch, micro_batch=MICRO_BATCH)
    )
    print(f"Peak: {lean / 2**20:.1f} MiB of {peak / 2**20:.1f} MiB, or {lean / peak:.1%}")
    print(f"FLOPs: {more / flops:.3f} times")
    print(f"Relative error of the gradient: {(cached - whole).norm() / whole.norm():.1e}")


if __name__ == "__main__":
    main()
