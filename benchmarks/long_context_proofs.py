"""A QLoRA step at a fixed long length, predicted with every block recomputed, offloaded and tiled.

python -m benchmarks.long_context_proofs
"""

from benchmarks.long_context import MODELS, batch, qlora
from fxmem.planning.recapture import prove
from fxmem.recipes import Recipe, Region
from fxmem.rewrite.techniques import ChunkedLoss, Overlap, Tiling
from fxmem.step import Step

TILED = ("mlp", "input_layernorm", "post_attention_layernorm")

if __name__ == "__main__":
    for name, config in MODELS.items():
        model = qlora(config)
        blocks = [f"base_model.model.model.layers.{index}" for index in range(config.num_hidden_layers)]
        paths = (*(f"{block}.{part}" for block in blocks for part in TILED), "base_model.model.model.norm")
        regions = tuple(Region(block, offload=each) for block in blocks for each in (True, False))
        loss = ChunkedLoss(("base_model.model.lm_head",), config.vocab_size, 2048)
        recipe = Recipe(regions, (), (Overlap(), loss, Tiling(paths, (8,) * len(paths))))
        for gpu, length in (("RTX 4090", 120_000), ("H100", 550_000)):
            step = Step.parse(model, batch(length), {"device": gpu, "expandable_segments": True})
            proof = prove(step, recipe)
            sizes = (f"{size / 2**30:.1f}" for size in (proof.peak_bytes, proof.host_bytes))
            print(name, gpu, length, proof.verdict, *sizes, flush=True)
