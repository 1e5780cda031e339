"""Rank sentences by meaning with all-MiniLM-L6-v2, without blocking the event loop.

Needs: pip install huggingface_hub "tokenizers>=1"
"""

import numpy as np
import trio
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import asyncinfer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MODEL = hf_hub_download(REPOSITORY, "onnx/model.onnx")
recipe = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
recipe.padding = None
tokenizer = recipe.compile()


async def embed(runtime, text):
    ids = np.array([tokenizer.encode(text).ids])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
    vector = (await runtime.infer(inputs))[0].mean(axis=0)
    return vector / np.linalg.norm(vector)


async def main():
    async with asyncinfer.Runtime(MODEL) as runtime:
        question = await embed(runtime, "Why does my game stutter?")
        for text in ("The frame rate drops.", "Bread needs time to rise.", "It rained all day."):
            print(f"{question @ await embed(runtime, text):5.2f}  {text}")


if __name__ == "__main__":
    trio.run(main)
