"""Finding the passages that answer a question: load, split, embed, index, search and fuse."""

from plait.retrieval.bases import Embedder, Index, Loader, Retriever, Splitter
from plait.retrieval.document import Document, LoadError, RetrievalError
from plait.retrieval.fastembed import FastEmbedder
from plait.retrieval.files import FileLoader
from plait.retrieval.fusion import FusedRetriever, fuse
from plait.retrieval.indexer import Indexer, IndexReport
from plait.retrieval.keyword import KeywordIndex
from plait.retrieval.openai import OpenAIEmbedder
from plait.retrieval.qdrant import QdrantIndex
from plait.retrieval.splitter import TextSplitter

__all__ = [
    "Document",
    "Embedder",
    "FastEmbedder",
    "FileLoader",
    "FusedRetriever",
    "Index",
    "IndexReport",
    "Indexer",
    "KeywordIndex",
    "LoadError",
    "Loader",
    "OpenAIEmbedder",
    "QdrantIndex",
    "RetrievalError",
    "Retriever",
    "Splitter",
    "TextSplitter",
    "fuse",
]
