"""The manual's first model, from the hub, against sentence-transformers itself."""

import numpy as np
import pytest
import torch

from torchbook.recipes.deploy.pretrained_models import TEXTS, load_pretrained

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def test_minilm_gives_what_encode_gives_also_for_a_long_text():
    st = pytest.importorskip("sentence_transformers")
    try:
        theirs = st.SentenceTransformer(NAME, device="cpu")
    except OSError as error:
        pytest.skip(f"needs {NAME} from Hugging Face, and got {type(error).__name__}")
    texts, ours = ["Ein Kätzchen schläft.", " ".join(TEXTS * 9)], load_pretrained(f"hf:{NAME}")
    batch = ours.companions[1](texts, padding=True, truncation=True, return_tensors="pt")
    assert batch["input_ids"].shape == (2, 256)
    with torch.no_grad():
        found = ours.model(**batch).sentence_embedding
    np.testing.assert_allclose(found, theirs.encode(texts), atol=1e-5)
