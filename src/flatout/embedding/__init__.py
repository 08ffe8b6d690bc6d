"""Embedding tables compressed as tensor trains."""

from flatout.embedding.collection import TTEmbeddingBagCollection
from flatout.embedding.conversion import CompressionReport, TableReport, compress
from flatout.embedding.drop_ins import Embedding, EmbeddingBag
from flatout.embedding.modules import TTEmbedding, TTEmbeddingBag

__all__ = [
    "CompressionReport",
    "Embedding",
    "EmbeddingBag",
    "TTEmbedding",
    "TTEmbeddingBag",
    "TTEmbeddingBagCollection",
    "TableReport",
    "compress",
]
