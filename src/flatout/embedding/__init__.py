"""Embedding tables compressed as tensor trains."""

from flatout.embedding.collection import TTEmbeddingBagCollection
from flatout.embedding.configs import EmbeddingBagConfig
from flatout.embedding.conversion import CompressionReport, TableReport, compress
from flatout.embedding.drop_ins import Embedding, EmbeddingBag
from flatout.embedding.modules import TTEmbedding, TTEmbeddingBag
from flatout.embedding.named import EmbeddingBagCollection, PooledEmbeddings

__all__ = [
    "CompressionReport",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "PooledEmbeddings",
    "TTEmbedding",
    "TTEmbeddingBag",
    "TTEmbeddingBagCollection",
    "TableReport",
    "compress",
]
