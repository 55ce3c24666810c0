"""The models of `bench.models.compiled`, with random weights. `tiny` ones only show that the code runs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from bench.models.networks import UNet3d, VaeDecoder


class Case(NamedTuple):
    make: Callable  # from `tiny` to the model and its input
    dtype: torch.dtype = torch.bfloat16
    convolutional: bool = True
    channels_last: bool = False
    trains: bool = False  # under autocast, with float32 weights


class FirstOutput(nn.Module):
    def __init__(self, model, **keywords):
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, x):
        return self.model(x, **self.keywords)[0]


class DecodeStep(nn.Module):
    """One token after the same context every time, so that any number of steps can be timed."""

    def __init__(self, model, batch, context):
        super().__init__()
        from transformers import DynamicCache

        config, self.model, self.make_cache = model.config, model, DynamicCache
        shape = (config.num_hidden_layers, 2, batch, config.num_key_value_heads, context, config.head_dim)
        self.register_buffer("context", torch.randn(shape))

    def forward(self, tokens):
        cache = self.make_cache()
        for layer, (keys, values) in enumerate(self.context):
            cache.update(keys, values, layer)
        return self.model(tokens, past_key_values=cache, use_cache=True)[0]


def vision(name, tiny, batch=32):
    import torchvision

    side = 32 if tiny else 224
    model = torchvision.models.get_model(name, **({"image_size": side} if name.startswith("vit") else {}))
    # These start at or near zero, which would hide a wrong result.
    for path, parameter in model.named_parameters():
        if path.endswith(("layer_scale", "heads.head.weight")):
            nn.init.normal_(parameter, std=0.1)
        if path.endswith("bn3.weight"):  # at 1, a residual network in training magnifies all rounding
            nn.init.constant_(parameter, 0.1)
    for path, buffer in model.named_buffers():
        if path.endswith("running_var"):  # at 1, a norm that was left out would not show
            buffer.uniform_(1.0, 2.0)
    return model, torch.randn(2 if tiny else batch, 3, side, side)


def segformer(tiny):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=150, depths=[1 if tiny else 2] * 4))
    return FirstOutput(model), torch.randn((1, 3, 64, 64) if tiny else (8, 3, 512, 512))


def llama(tiny, decodes):
    """Llama-1B's widths in 4 of its 16 layers, whose weights are still many times the L2 cache."""
    from transformers import LlamaConfig, LlamaForCausalLM

    width, vocabulary = (64, 100) if tiny else (2048, 128256)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=1 if tiny else 4,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    model = LlamaForCausalLM(config)
    if decodes:
        return DecodeStep(model, 8, 128), torch.randint(vocabulary, (8, 1))
    return FirstOutput(model, use_cache=False, logits_to_keep=1), torch.randint(
        vocabulary, (1, 8 if tiny else 2048)
    )


def whisper_encoder(tiny):
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    width, layers, positions = (32, 1, 10) if tiny else (512, 6, 1500)
    sizes = {"d_model": width, "encoder_ffn_dim": 4 * width, "max_source_positions": positions}
    model = WhisperEncoder(WhisperConfig(encoder_layers=layers, encoder_attention_heads=8, **sizes))
    return FirstOutput(model), torch.randn(8, 80, 2 * positions)


def gpt2(tiny):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_embd=24, n_layer=1) if tiny else GPT2Config()
    tokens = torch.randint(config.vocab_size, (2, 8) if tiny else (8, 512))
    return FirstOutput(GPT2LMHeadModel(config), use_cache=False), tokens


def vae_decoder(tiny):
    return (
        (VaeDecoder((64, 32), 1), torch.randn(1, 4, 4, 4))
        if tiny
        else (VaeDecoder(), torch.randn(1, 4, 64, 64))
    )


def unet3d(tiny):
    return (UNet3d((4, 8)), torch.randn(2, 1, 8, 8, 8)) if tiny else (UNet3d(), torch.randn(2, 1, 96, 96, 96))


CASES = {
    "segformer_b0": Case(segformer, torch.float16),
    "vae_decoder": Case(vae_decoder),
    "unet3d_training": Case(unet3d, trains=True),
    "efficientnet_b0": Case(partial(vision, "efficientnet_b0"), channels_last=True),
    "resnet50": Case(partial(vision, "resnet50"), channels_last=True),
    "resnet50_training": Case(partial(vision, "resnet50"), channels_last=True, trains=True),
    "convnext_tiny": Case(partial(vision, "convnext_tiny"), channels_last=True),
    "resnext50": Case(partial(vision, "resnext50_32x4d"), torch.float32),
    "vit_b_16": Case(partial(vision, "vit_b_16"), convolutional=False, channels_last=True),
    "whisper_encoder": Case(whisper_encoder, convolutional=False),
    "llama_decode": Case(partial(llama, decodes=True), convolutional=False),
    "llama_prefill": Case(partial(llama, decodes=False), convolutional=False),
    "gpt2": Case(gpt2, convolutional=False),
}


def build(case, device, tiny):
    torch.manual_seed(0)
    with torch.device(device):
        model, x = case.make(tiny)
    if case.channels_last:
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    if not case.trains:
        model, x = model.to(case.dtype), x.to(case.dtype) if x.is_floating_point() else x
    return model.train(case.trains), x
