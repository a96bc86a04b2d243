import re
import sys
from collections import OrderedDict
from itertools import pairwise

import pytest

pytest.importorskip("graphviz")
pytest.importorskip("pygraphviz", minversion="2")

import graphviz
import torch
from torch import nn

import fxmem
from benchmarks.workloads import UNet
from fxmem._utils.units import MIB
from fxmem.graph import Category
from fxmem.recipes import Recipe, Region
from fxmem.report.heatmap.draw import MOST_BOXES, SCALE
from fxmem.report.heatmap.zoom import zoom
from fxmem.rewrite import apply
from fxmem.rewrite.techniques.mixed_precision import Casts
from tests.recordings import op, recording, report_of, storage
from tests.report.pictures import NAMES, Drawn, odd_report


@pytest.fixture(scope="module")
def unet():
    return fxmem.analyze(UNet((8, 16, 32)), torch.randn(4, 3, 64, 64), device="cpu")


@pytest.fixture(scope="module")
def llama():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=32, intermediate_size=256, num_hidden_layers=32, num_attention_heads=2, vocab_size=64
    )
    ids = torch.zeros(2, 64, dtype=torch.long)
    return fxmem.analyze(
        transformers.LlamaForCausalLM(config), {"input_ids": ids, "labels": ids}, device="L4"
    )


def test_edges_are_the_data_flow_with_its_long_skips(unet):
    chain = ["inputs", "down.0", "down.1", "down.2", "up.0", "up.1", "head", "loss and loop"]
    assert Drawn(unet.heatmap()).edges == {*pairwise(chain), ("down.0", "up.1"), ("down.1", "up.0")}


def test_one_box_is_marked_as_the_peak(unet):
    marked = [name for name, words in Drawn(unet.heatmap()).boxes.items() if "PEAK" in words]
    assert len(marked) == 1
    assert unet.to_dict()["peak_operation"]["module"].startswith(marked[0])


def test_repeated_blocks_are_drawn_once_with_no_edge_back(llama):
    drawn = Drawn(llama.heatmap())
    assert "layers.[0-31] x32" in drawn.texts
    assert len(drawn.boxes) < 24
    assert {reader for source, reader in drawn.edges if source == "down_proj"} == {"norm"}
    assert {("q_proj", "LlamaAttention.forward"), ("LlamaAttention.forward", "o_proj")} <= drawn.edges


def test_depth_opens_one_level_at_a_time(llama):
    boxes = [set(Drawn(llama.heatmap(depth=depth)).boxes) for depth in (0, 1, 3, 99)]
    assert boxes[0] == {"inputs", "LlamaForCausalLM", "loss and loop"}
    assert {"model", "lm_head"} <= boxes[1]
    assert "layers.[0-31] x32" in boxes[2]
    assert "gate_proj" in boxes[3]


@pytest.mark.parametrize("depth", [-1, 1.5, "2", True])
def test_a_depth_that_is_no_level_is_refused(unet, depth):
    with pytest.raises(fxmem.InputError, match="depth"):
        unet.heatmap(depth=depth)


def test_a_repeated_pattern_of_layers_is_folded_too():
    layers = [layer for _ in range(20) for layer in (nn.Linear(8, 8), nn.Tanh())]
    drawn = Drawn(fxmem.analyze(nn.Sequential(*layers), torch.randn(4, 8), device="cpu").heatmap())
    assert set(pairwise(["inputs", "[0,2..38] x20", "[1,3..39] x20", "loss and loop"])) <= drawn.edges
    assert ("[1,3..39] x20", "[0,2..38] x20") not in drawn.edges


def test_a_dropout_used_in_two_places_makes_no_loop():
    first, dropout, second = nn.Linear(512, 512), nn.Dropout(), nn.Linear(512, 256)
    report = fxmem.analyze(nn.Sequential(first, dropout, second, dropout), torch.randn(1, 512), device="cpu")
    assert set(pairwise(["inputs", "0", "2", "loss and loop"])) <= Drawn(report.heatmap()).edges


def holding(sizes):
    weights = [storage(size, Category.PARAMETERS, module=name) for name, size in sizes.items()]
    modules = {"": "Model", **dict.fromkeys(sizes, "Linear")}
    return report_of(recording(weights, [op(module=name) for name in sizes], modules=modules), None)


def test_colours_follow_the_legend():
    drawn = Drawn(holding({"a": MIB, "b": 20 * MIB, "c": 21 * MIB, "d": 97 * MIB}).heatmap())
    assert [text for text in drawn.texts if text.startswith("up to")] == [
        f"up to {size} MiB" for size in (20, 40, 60, 80, 100)
    ]
    assert [drawn.fills[name] for name in "abcd"] == [SCALE[step][0] for step in (0, 0, 1, 4)]


def luminance(colour):
    channels = (int(part, 16) / 255 for part in re.findall("..", colour[1:]))
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def contrast(light, dark):
    return (luminance(light) + 0.05) / (luminance(dark) + 0.05)


def test_the_scale_reads_without_seeing_hue():
    assert all(contrast(lighter, darker) > 1.15 for (lighter, _), (darker, _) in pairwise(SCALE))
    assert all(max(contrast(fill, ink), contrast(ink, fill)) > 4.5 for fill, ink in SCALE)


def test_odd_module_names_stay_text():
    report = odd_report()
    assert set(pairwise(NAMES)) <= Drawn(report.heatmap(depth=1)).edges
    opened = Drawn(report.heatmap(depth=2))
    assert set(NAMES) <= set(opened.texts)
    assert set(NAMES) <= {tooltip.rpartition(": ")[0] for tooltip in opened.tooltips}
    for name in NAMES:
        assert any(text.startswith(f"{name} holds") for text in Drawn(report.heatmap(module=name)).texts)


def test_a_very_long_name_is_cut_in_the_middle():
    (name,) = [name for name in Drawn(holding({f"a{'x' * 40000}z": MIB}).heatmap()).boxes if "..." in name]
    assert (name[0], name[-1]) == ("a", "z") and len(name) < 80


def test_control_characters_in_a_name_are_spelled_out():
    assert "a\\x00\\nb" in Drawn(holding({"a\x00\nb": MIB}).heatmap()).boxes


def test_it_renders_and_displays_itself_with_no_dot_program(unet, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    picture = unet.heatmap()
    assert isinstance(picture, graphviz.Digraph)
    assert picture.render("map", tmp_path, format="png") == str(tmp_path / "map.png")
    picture.copy().render(outfile=tmp_path / "other.pdf", cleanup=True)
    starts = {path.name: path.read_bytes()[:4] for path in tmp_path.iterdir()}
    assert starts == {"map": b"digr", "map.png": b"\x89PNG", "other.pdf": b"%PDF"}
    assert "<svg" in picture._repr_mimebundle_()["image/svg+xml"]
    with pytest.raises(fxmem.FxmemError, match="'docx'"):
        picture.pipe(format="docx")


def test_with_no_renderer_the_error_says_what_to_install(unet, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    (tmp_path / "map.svg").write_text("mine")
    with pytest.raises(fxmem.FxmemError, match="pip install"):
        unet.save(tmp_path / "map.svg")
    assert (tmp_path / "map.svg").read_text() == "mine"
    assert "digraph" in unet.save(tmp_path / "map.dot").read_text("utf-8")
    assert "The heatmap is left out" in odd_report().save(tmp_path / "report.html").read_text("utf-8")


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for dot is a shell script")
def test_without_pygraphviz_the_dot_on_the_path_draws(unet, tmp_path, monkeypatch):
    (tmp_path / "dot").write_text('#!/bin/sh\nwhile read -r line; do :; done\necho "$@"\n')
    (tmp_path / "dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    assert b"-Tpng" in unet.save(tmp_path / "map.png").read_bytes()


def test_a_zoom_goes_down_to_single_operations(llama):
    norm = Drawn(llama.heatmap(module="model.layers.3.input_layernorm"))
    assert {*pairwise(["input", "pow", "mean", "add", "rsqrt", "mul"]), ("weights", "mul")} <= norm.edges
    assert "float32[2,64,1]" in norm.boxes["rsqrt"]
    mlp = Drawn(llama.heatmap(module="model.layers.3.mlp"))
    assert set(mlp.boxes) == {"input", "gate_proj", "act_fn", "up_proj", "mul", "down_proj"}
    assert "128.0 KiB" in mlp.boxes["mul"]
    assert "4.0 MiB" in Drawn(llama.heatmap(module="model.layers.[0-31].mlp")).boxes["mul"]
    assert "mm" in Drawn(llama.heatmap(module="model.layers.3.mlp", depth=2)).boxes


def test_a_zoom_has_a_box_for_each_call_of_a_shared_layer():
    first, tanh, second = nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)
    report = fxmem.analyze(nn.Sequential(first, tanh, second, tanh), torch.randn(2, 8), device="cpu")
    assert {"Tanh", "Tanh, call 2"} <= set(Drawn(report.heatmap(module="")).texts)


@pytest.mark.parametrize("seed", range(4))
def test_a_zoom_holds_what_the_table_says_at_any_depth(seed):
    model, x = blocks(), torch.randn(8 ** (1 + seed % 3), 16)
    model = fxmem.transform(model) if seed % 2 else model
    report = fxmem.analyze(model, x, device=["cpu", "T4"][seed // 2], accumulation=1 + seed % 3)
    peak = report.to_dict()["peak_operation"]["module"]
    for row in report.to_dict()["modules"]:
        for depth in (None, 0, 1, 9):
            scene, _ = zoom(report._timeline, report._tree, row["path"], depth)
            assert sum(box.bytes for box in scene.boxes) == row["bytes"]
            assert row["path"] or (scene.peak in scene.boxes) == (peak is not None)


@pytest.mark.parametrize(
    ("module", "cause"), [("down.7", "nearest are: 'down"), ("?", "Try one of: 'down'"), (3, "not int")]
)
def test_a_module_that_is_not_there_is_answered_with_some_that_are(unet, module, cause):
    with pytest.raises(fxmem.InputError, match=cause):
        unet.heatmap(module=module)


def blocks():
    def block():
        return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16), nn.Tanh())

    return nn.Sequential(OrderedDict(body=nn.Sequential(*(block() for _ in range(4))), head=nn.Linear(16, 2)))


def analysed(recipe):
    return fxmem.analyze(apply(blocks(), recipe), torch.randn(4096, 16), device="A100-40GB")


def test_only_what_runs_in_a_region_is_outlined():
    assert not Drawn(analysed(Recipe()).heatmap()).dashed
    report = analysed(Recipe((Region("body.0"), Region("body.2"))))
    drawn = Drawn(report.heatmap(depth=2))
    assert drawn.dashed == {"body.[0-3] x4"} and not drawn.doubled
    assert "2 of 4 in regions" in drawn.boxes["body.[0-3] x4"]
    assert any("checkpoint region" in text for text in drawn.texts)
    assert "gelu" in "".join(Drawn(report.heatmap(module="body.0", depth=2)).dashed)
    assert not Drawn(report.heatmap(module="body.1", depth=2)).dashed


def test_an_offloaded_region_says_so():
    drawn = Drawn(analysed(Recipe((Region("body.1", offload=True),))).heatmap(depth=2))
    assert "1 of 4 offloaded" in drawn.boxes["body.[0-3] x4"]


def test_only_what_casts_is_outlined_twice():
    drawn = Drawn(analysed(Recipe(techniques=(Casts(torch.bfloat16),))).heatmap(depth=3))
    assert drawn.doubled == {name for name, words in drawn.boxes.items() if "Linear" in words}
    assert len(drawn.doubled) == 3 and "casts to bfloat16" in drawn.texts


def test_before_and_after_share_one_scale():
    before, after = holding({"a": 100 * MIB}), holding({"b": 25 * MIB})
    assert Drawn(after.heatmap()).fills["b"] == SCALE[-1][0]
    both = Drawn(after.heatmap(before=before))
    assert (both.fills["a"], both.fills["b"]) == (SCALE[-1][0], SCALE[1][0])
    assert both.lefts["a"] < both.lefts["b"]
    assert "Model: predicted peak from 100.0 MiB to 25.0 MiB (-75%)" in both.texts
    with pytest.raises(fxmem.InputError, match="before="):
        after.heatmap(before=nn.Linear(1, 1))


def test_too_many_boxes_are_refused_with_a_way_out(tmp_path):
    report = holding({f"part{at}x": 1 + at for at in range(MOST_BOXES + 1)})
    with pytest.raises(fxmem.InputError, match=r"1001 boxes.*depth=.*module="):
        report.heatmap()
    assert "Model" in Drawn(report.heatmap(depth=0)).boxes
    assert "1001 boxes" in report.save(tmp_path / "report.html").read_text("utf-8")


def test_arrows_do_not_grow_with_the_square_of_a_dense_model():
    class Dense(nn.ModuleList):
        def forward(self, x):
            features = [x]
            for layer in self:
                features.append(layer(torch.cat(features, 1)))
            return features[-1]

    model = Dense(nn.Linear(at + 1, 1) for at in range(40))
    drawn = Drawn(fxmem.analyze(model, torch.randn(2, 1), device="cpu").heatmap(module=""))
    assert len(drawn.edge_list) < 4 * 81 and any("long arrows are left out" in text for text in drawn.texts)
    assert {reader for _, reader in drawn.edges} >= {str(at) for at in range(40)}
