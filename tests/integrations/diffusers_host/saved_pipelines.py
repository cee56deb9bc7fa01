"""Whole pipelines, text encoders included, built small with random weights, for programs that load a folder."""

import diffusers
import tokenizers
import transformers

from integrations.diffusers_host import models
from integrations.diffusers_host.models import CHANNELS, TEXT

_WORDS = {"<pad>": 0, "<unknown>": 1, "kite": 2}
_ENCODER = {"vocab_size": len(_WORDS), "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


def _tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(_WORDS, "<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")


def _with_text_encoder(pipe):
    config = transformers.UMT5Config(vocab_size=len(_WORDS), d_model=TEXT, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    pipe.register_modules(tokenizer=_tokenizer(), text_encoder=transformers.UMT5EncoderModel(config))
    return pipe


def wan21():
    return _with_text_encoder(models.wan21_text().pipe)


def wan22():
    return _with_text_encoder(models.wan22_text().pipe)


def wan22_5b():
    return _with_text_encoder(models.wan22_5b_text().pipe)


def hunyuan_video():
    clip = transformers.CLIPTextConfig(**_ENCODER, hidden_size=8, bos_token_id=1, eos_token_id=2)
    vae_sizes = {"block_out_channels": (2,) * 4, "layers_per_block": 1, "norm_num_groups": 1}
    return diffusers.HunyuanVideoPipeline(
        text_encoder=transformers.LlamaModel(transformers.LlamaConfig(**_ENCODER, hidden_size=TEXT)),
        tokenizer=_tokenizer(),
        text_encoder_2=transformers.CLIPTextModel(clip),
        tokenizer_2=_tokenizer(),
        transformer=models.hunyuan(),
        vae=diffusers.AutoencoderKLHunyuanVideo(latent_channels=CHANNELS, **vae_sizes),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7),
    )
