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


def _letters(transformers, **special):
    tokenizers = pytest.importorskip("tokenizers")
    words = ["<s>", "<pad>", "</s>", "<unk>", *"abcdefghijklmnopqrstuvwxyz"]
    made = tokenizers.models.BPE({word: n for n, word in enumerate(words)}, [], unk_token="<unk>")
    names = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(made), extra_special_tokens=special, **names
    )


def _vision():
    sizes = {name: size for name, size in _SIZES.items() if "hidden" in name or "_heads" in name}
    return sizes | {"intermediate_size": 32, "image_size": 16, "patch_size": 4}


def save_reader(folder, decoder="trocr"):
    """A ViT with TrOCR's decoder or with GPT-2. The decoder is narrower, so they need a bridge."""
    transformers = _library()
    sizes = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 40, "use_cache": False, "bos_token_id": 0}
    sizes |= {"eos_token_id": 2, "init_std": 0.3, "initializer_range": 0.3, "decoder_ffn_dim": 32}
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**_vision()), transformers.AutoConfig.for_model(decoder, **sizes)
    )
    config.decoder_start_token_id, config.pad_token_id = 2, 1
    transformers.VisionEncoderDecoderModel(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    _letters(transformers).save_pretrained(folder)


def save_vision_language(folder, family="Llava"):
    """LLaVA and Idefics3 put features in place of placeholders. PaliGemma also unmasks them."""
    transformers = _library()
    tokenizer = _letters(transformers, image_token="<image>")
    square, vision, options = {"height": 16, "width": 16}, _vision(), {}
    if family == "Llava":
        images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=square)
        settings = {"patch_size": 4, "num_additional_image_tokens": 1}
        settings["vision_feature_select_strategy"] = "default"
        vision["model_type"], options = "clip_vision_model", {"vision_feature_layer": -1}
    elif family == "Idefics3":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        images, settings = transformers.Idefics3ImageProcessor(**sizes), {"image_seq_len": 4}
    else:
        images, settings = transformers.SiglipImageProcessor(size=square, image_seq_length=16), {}
        options = {"projection_dim": 32}
    processor = getattr(transformers, f"{family}Processor")(images, tokenizer, **settings)
    processor.save_pretrained(folder)
    kind = "gemma" if family == "PaliGemma" else "llama"
    text = _SIZES | {
        "model_type": kind,
        "num_key_value_heads": 1,
        "initializer_range": 0.3,
        "pad_token_id": 1,
    }
    text |= {"max_position_embeddings": 128, "vocab_size": len(tokenizer)}
    config = getattr(transformers, f"{family}Config")(
        vision_config=vision, text_config=text, initializer_range=0.3, **options
    )
    config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    getattr(transformers, f"{family}ForConditionalGeneration")(config).save_pretrained(folder)


def save_t5(folder):
    transformers = _library()
    sizes = {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_heads": 4, "num_layers": 1}
    config = transformers.T5Config(vocab_size=80, decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
