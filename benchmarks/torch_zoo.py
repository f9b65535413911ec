"""Ten models of different families, built from the configurations of `transformers` with random weights."""

import torch
import transformers as T

TOKENS, PIXELS = 128, 224


def _text(batch):
    return {"input_ids": torch.randint(1000, (batch, TOKENS)), "attention_mask": torch.ones(batch, TOKENS).long()}


def _image(batch):
    return {"pixel_values": torch.randn(batch, 3, PIXELS, PIXELS)}


def _llama():  # the sizes of SmolLM2-135M
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    return T.LlamaModel(T.LlamaConfig(num_hidden_layers=30, vocab_size=49152, use_cache=False, **sizes))


MODELS = {
    "bert-base": (lambda: T.BertModel(T.BertConfig()), _text),
    "t5-small-encoder": (lambda: T.T5EncoderModel(T.T5Config()), _text),
    "gpt2": (lambda: T.GPT2Model(T.GPT2Config(use_cache=False)), _text),
    "llama-135m": (_llama, _text),
    "resnet-50": (lambda: T.ResNetModel(T.ResNetConfig()), _image),
    "convnext-tiny": (lambda: T.ConvNextModel(T.ConvNextConfig()), _image),
    "vit-base": (lambda: T.ViTModel(T.ViTConfig()), _image),
    "swin-tiny": (lambda: T.SwinModel(T.SwinConfig()), _image),
    "whisper-tiny-encoder": (
        lambda: T.WhisperModel(T.WhisperConfig()).encoder,
        lambda batch: {"input_features": torch.randn(batch, 80, 3000)},
    ),
    "wav2vec2-base": (
        lambda: T.Wav2Vec2Model(T.Wav2Vec2Config()),
        lambda batch: {"input_values": torch.randn(batch, 16000)},
    ),
}


def _small_bert():
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 4}
    return T.BertForSequenceClassification(T.BertConfig(**sizes))


def _small_resnet():
    sizes = {"embedding_size": 32, "hidden_sizes": [32, 64, 128], "depths": [1, 1, 1], "layer_type": "basic"}
    return T.ResNetForImageClassification(T.ResNetConfig(**sizes))


TRAINING_BATCH = 8
TRAINED = {"train-bert-mini": (_small_bert, _text), "train-resnet-8": (_small_resnet, _image)}


def build(name):
    """Return a module, and a function that takes it or its compiled form through one pass and gives what to compare."""
    torch.manual_seed(0)
    make, inputs_of = (MODELS | TRAINED)[name]
    module = make().train(name in TRAINED)
    inputs, labels = inputs_of(TRAINING_BATCH if name in TRAINED else 1), torch.randint(2, (TRAINING_BATCH,))

    @torch.no_grad()
    def infer(run):
        return [run(**inputs)[0]]

    def step(run):
        """Compute the loss and its gradients. The optimiser is left out: it is the same for every side."""
        module.zero_grad()
        torch.manual_seed(0)
        (loss := run(**inputs, labels=labels).loss).backward()
        return [loss.detach(), *(weight.grad for weight in module.parameters())]

    return module, step if name in TRAINED else infer
