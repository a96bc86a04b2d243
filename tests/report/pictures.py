"""What the tests of the pictures share."""

from collections import OrderedDict
from xml.etree import ElementTree

import torch
from torch import nn

import fxmem
from fxmem.analysis import predict
from fxmem.step import Step

SVG = "{http://www.w3.org/2000/svg}"

NAMES = [
    'say "hi"',
    "back\\slash\\",
    "\\N\\G\\l",
    "a:b:n",
    "<b>x</b>",
    "</svg><script>ran=1</script>",
    '"><img src=x onerror=ran=1>',
    "&amp;",
    "&nothing;",
    "]]>-->",
    "{a|b}",
    "a->b;",
    "$x^$ $\\bad{$",
    "слой",
    "层",
    "طبقة",
    "'",
]


def odd_report(name="Odd"):
    """A report with no advice, on a model of the class `name` whose modules have all the NAMES."""
    pairs = (
        (key, nn.Sequential(OrderedDict(first=nn.Linear(4, 4), second=nn.Linear(4, 4)))) for key in NAMES
    )
    model = type(name, (nn.Sequential,), {})(OrderedDict(pairs))
    return fxmem.Report(predict(Step.parse(model, torch.randn(2, 4), {"optimizer": None}, "cpu")))


def texts(element):
    return [text.text.strip().replace("\xa0", " ") for text in element.iter(f"{SVG}text") if text.text]


class Drawn:
    """What Graphviz made of a heatmap: boxes by their first words, with the edges between them."""

    def __init__(self, picture):
        root = ElementTree.fromstring(picture.pipe(format="svg"))
        self.texts = texts(root)
        self.tooltips = [link.get("{http://www.w3.org/1999/xlink}title") for link in root.iter(f"{SVG}a")]
        self.boxes, self.fills, self.lefts, self.dashed, self.doubled = {}, {}, {}, set(), set()
        names, self.edge_list = {}, []
        for group in root.iter(f"{SVG}g"):
            if group.get("class") == "node":
                name, outlines = texts(group)[0], list(group.iter(f"{SVG}path"))
                names[group.find(f"{SVG}title").text] = name
                self.boxes[name], self.fills[name] = " ".join(texts(group)), outlines[0].get("fill")
                self.lefts[name] = float(next(group.iter(f"{SVG}text")).get("x"))
                if outlines[0].get("stroke-dasharray"):
                    self.dashed.add(name)
                if len(outlines) == 2:
                    self.doubled.add(name)
            elif group.get("class") == "edge":
                self.edge_list.append(group.find(f"{SVG}title").text.split("->"))
        self.edges = {(names[source], names[reader]) for source, reader in self.edge_list}
