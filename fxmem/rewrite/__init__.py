"""Find what can be rewritten in a model, and rewrite it as a recipe says. Nothing here chooses regions."""

from fxmem.rewrite import saving
from fxmem.rewrite.graph_module import apply
from fxmem.rewrite.legality.legal_regions import LegalRegions, find_legal_regions

__all__ = ["LegalRegions", "apply", "find_legal_regions", "saving"]
