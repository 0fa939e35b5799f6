"""A training step and a generation of a real model: the program that `harness check` is tried on.

    harness check -- python benchmarks/real_models.py distilgpt2 bfloat16

It needs transformers, or timm for the ResNet, which classifies a batch in place of generating.
With `--random` it builds the same architecture with random weights, and downloads nothing.
"""

import argparse
import hashlib
from typing import Any

import torch

MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "resnet18": "timm/resnet18.a1_in1k",
}
_TEXTS = (
    "The harness judges each call of a program on the inputs that the call really had, so that an",
    "A kernel that is right on random numbers may still be wrong on the outliers of a model, as",
)
_TOKENS, _NEW_TOKENS = 16, 6


def language_model(name: str, is_random: bool) -> tuple[Any, torch.Tensor]:
    import transformers

    if not is_random:
        tokens = transformers.AutoTokenizer.from_pretrained(MODELS[name])(list(_TEXTS)).input_ids
        model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name])
        return model, torch.tensor([row[:_TOKENS] for row in tokens])
    config: Any = transformers.GPT2Config(n_layer=6)
    if name == "smollm2":
        config = transformers.LlamaConfig(
            vocab_size=49152,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
        )
    model = transformers.AutoModelForCausalLM.from_config(config)
    return model, torch.randint(config.vocab_size, (2, 8 * _TOKENS))


def images(count: int, size: int) -> torch.Tensor:
    """Return smooth random pictures, normalised as a photograph would be."""
    coarse = torch.randn(count, 3, 8, 8)
    smooth = torch.nn.functional.interpolate(coarse, size=(size, size), mode="bicubic")
    return smooth + 0.1 * torch.randn(count, 3, size, size)


def run(model: Any, inputs: torch.Tensor, tasks: list[str]) -> list[torch.Tensor]:
    """Do the tasks, and return what they computed."""
    is_language, results = not inputs.is_floating_point(), []
    if "generate" in tasks and is_language:
        lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
        mask = torch.ones_like(inputs)
        results.append(
            model.eval().generate(inputs, attention_mask=mask, pad_token_id=0, **lengths)
        )
    elif "generate" in tasks:
        with torch.inference_mode():
            results.append(model.eval()(inputs))
    if "train" in tasks:
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
        if is_language:
            loss = model(inputs, labels=inputs).loss
        else:
            labels = torch.arange(len(inputs), device=inputs.device)
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        results += [loss.detach(), *(weight.detach() for weight in model.parameters())]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("dtype", choices=["float32", "bfloat16", "float16"])
    parser.add_argument(
        "--task", choices=["generate", "train"], help="default: one, then the other"
    )
    parser.add_argument("--random", action="store_true", help="use random weights")
    parser.add_argument("--flag-gems", action="store_true", help="enable FlagGems")
    parser.add_argument("--unused", nargs="*", help="the ops of FlagGems to switch off")
    options = parser.parse_args()
    torch.manual_seed(0)
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", getattr(torch, options.dtype)
    if options.model == "resnet18":
        import timm

        model = timm.create_model("resnet18.a1_in1k", pretrained=not options.random)
        inputs = (images(2, 96) if device == "cpu" else images(8, 224)).to(dtype)
    else:
        model, inputs = language_model(options.model, options.random)
    model, inputs = model.to(device, dtype), inputs.to(device)
    if options.flag_gems:
        import flag_gems

        flag_gems.enable(unused=options.unused)
    digest = hashlib.sha256()
    for result in run(model, inputs, [options.task] if options.task else ["generate", "train"]):
        digest.update(result.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    print(f"the digest of the results is {digest.hexdigest()[:16]}")


if __name__ == "__main__":
    main()
