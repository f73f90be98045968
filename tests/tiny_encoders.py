"""Encoders with random weights, which are quick to build and need no download."""

import string

import torch
from transformers import BertConfig, BertModel, BertTokenizer

LETTERS = [*string.ascii_lowercase, *string.digits, ".", ","]


def save_tiny_bert(folder, width=32):
    """A text encoder that reads letter by letter. Its folder serves as its name."""
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS]
    pieces += [f"##{letter}" for letter in LETTERS]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    config = BertConfig(
        vocab_size=len(pieces),
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    torch.manual_seed(0)
    BertModel(config).save_pretrained(folder)
    return str(folder)
