"""Writes a tiny model with seeded weights that sees or hears: `python -I seeded_senses.py SENSE TOKENIZER FOLDER`."""

import sys

import torch
import transformers as hf


def language(kind, tokenizer):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": len(tokenizer)}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return kind(**sizes, **heads, initializer_range=0.2, eos_token_id=tokenizer.eos_token_id)


def images(tokenizer):
    """Of a kind that vLLM loads without torchvision."""
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer.add_tokens([*marks, *places], special_tokens=True)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Idefics3Config(
        vision_config={**sizes, "image_size": 64, "patch_size": 16},
        text_config=language(hf.LlamaConfig, tokenizer),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    pictures = hf.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 64})
    processor = hf.Idefics3Processor(pictures, tokenizer, image_seq_len=4, chat_template=tokenizer.chat_template)
    return hf.Idefics3ForConditionalGeneration(config), processor


def audio(tokenizer):
    tokenizer.add_tokens(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], special_tokens=True)
    config = hf.Qwen2AudioConfig(
        audio_config={"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64},
        text_config=language(hf.Qwen2Config, tokenizer),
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
