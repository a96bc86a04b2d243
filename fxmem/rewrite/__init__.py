"""Find what can be rewritten in a model, and rewrite it as a recipe says. Nothing here chooses regions."""

from fxmem.rewrite import saving
from fxmem.rewrite.graph_module import RewrittenModel, apply
from fxmem.rewrite.legality.legal_regions import LegalRegions, find_legal_regions
from fxmem.rewrite.legality.trace_check import ForwardGraph, Node

__all__ = ["ForwardGraph", "LegalRegions", "Node", "RewrittenModel", "apply", "find_legal_regions", "saving"]
