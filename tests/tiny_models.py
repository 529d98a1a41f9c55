"""Folders as transformers saves them, with random weights, so that no test needs the hub."""

import pytest

_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIZES |= {"intermediate_size": 64, "max_position_embeddings": 40, "vocab_size": 200}


def _library():
    pytest.importorskip("torch").manual_seed(0)
    return pytest.importorskip("transformers")


def save_bert(folder):
    transformers, letters = _library(), "abcdefghijklmnopqrstuvwxyz"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    tokenizer.save_pretrained(folder)
    transformers.BertModel(transformers.BertConfig(**_SIZES)).save_pretrained(folder)


def save_llama(folder):
    transformers = _library()
    config = transformers.LlamaConfig(initializer_range=0.3, **_SIZES)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
