"""Writes a tiny model with seeded weights that sees or hears: `python -I seeded_senses.py SENSE TOKENIZER FOLDER`."""

import sys

import torch
import transformers as hf


def language(tokenizer):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": len(tokenizer)}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return hf.Qwen2Config(**sizes, **heads, initializer_range=0.2, eos_token_id=tokenizer.eos_token_id)


def images(tokenizer):
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**sizes, image_size=32, patch_size=16),
        text_config=language(tokenizer),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    pictures = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    options = {"patch_size": 16, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    processor = hf.LlavaProcessor(pictures, tokenizer, chat_template=tokenizer.chat_template, **options)
    return hf.LlavaForConditionalGeneration(config), processor


def audio(tokenizer):
    tokenizer.add_tokens(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], special_tokens=True)
    config = hf.Qwen2AudioConfig(
        audio_config={"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64},
        text_config=language(tokenizer),
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    sounds = hf.WhisperFeatureExtractor(feature_size=128, return_attention_mask=True)
    processor = hf.Qwen2AudioProcessor(sounds, tokenizer, chat_template=tokenizer.chat_template)
    return hf.Qwen2AudioForConditionalGeneration(config), processor


if __name__ == "__main__":
    sense, source, folder = sys.argv[1:]
    torch.manual_seed(0)
    for part in {"images": images, "audio": audio}[sense](hf.AutoTokenizer.from_pretrained(source)):
        part.save_pretrained(folder)
