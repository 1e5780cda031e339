"""A gatekeeper whose words appear as they come, and are spoken. Type to him, and press RETURN.

    python examples/talking_character.py FOLDER

FOLDER has SmolLM2-135M-Instruct: see docs/generating.md. Piper needs the program espeak-ng.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pygame
import trio
from frame_graph import FrameGraph
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import asyncinfer

SIZE = 800, 520
VOICE = "rhasspy/piper-voices", "en/en_US/john/medium/en_US-john-medium.onnx"
SYSTEM = "You are Aldric, who guards a castle's gate. Answer travellers in two short sentences."


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>"


async def answer(question):
    global words, reply
    is_cut_off = chat.tokens[-1:] not in ([], [END])
    text = f"{'<|im_end|>' * is_cut_off}\n{turn('user', question)}\n<|im_start|>assistant\n"
    ids = tokenizer.encode(text).ids
    reply = chat.generate(ids, max_tokens=60, temperature=0.6, top_p=0.9, stop=[END])
    sentences, unspoken = trio.open_memory_channel(100)
    tokens, spoken, words = [], 0, ""
    async with trio.open_nursery() as nursery, sentences:
        nursery.start_soon(speak, unspoken)
        async for token in reply:
            tokens.append(token)
            words = tokenizer.decode(tokens)  # A letter may take several tokens.
            if end := re.search(r"[.!?]\s", words[spoken:]):
                sentences.send_nowait(words[spoken : (spoken := spoken + end.end())])
        sentences.send_nowait(words[spoken:])
        print(repr(words), flush=True)


async def speak(sentences):
    async for sentence in sentences:
        command = "espeak-ng", "-q", "--ipa", "-v", "en-us", "--stdin"
        done = await trio.run_process(command, stdin=sentence.encode(), capture_stdout=True)
        table, sounds = voice_config["phoneme_id_map"], ", ".join(done.stdout.decode().splitlines())
        ids = [table[s][0] for sound in f"^{sounds}." if sound in table for s in (sound, "_")]
        feeds = {
            "input": [ids + table["$"]],
            "input_lengths": [len(ids) + 1],
            "scales": [0.667, 1, 0.8],
        }
        samples = await voice.infer(feeds, priority=1)
        while mouth.get_queue():
            await trio.sleep(0.02)
        mouth.queue(pygame.mixer.Sound(buffer=np.int16(samples.clip(-1, 1) * 32767)))


def draw(seconds):
    screen.fill((24, 28, 48))
    for x in range(0, SIZE[0], 80):
        screen.fill((70, 70, 84), (x, 250 + 30 * (x // 80 % 2), 80, 170))
    x, y = 130, 190 + 4 * np.sin(2 * seconds)
    pygame.draw.rect(screen, (150, 40, 40), (x - 60, y + 50, 120, 200), border_radius=30)
    pygame.draw.circle(screen, (230, 185, 150), (x, y), 55)
    for eye in (-20, 20):
        pygame.draw.circle(screen, "black", (x + eye, y - 12), 6)
    opening = 4 + 14 * abs(np.sin(12 * seconds)) * mouth.get_busy()
    pygame.draw.ellipse(screen, (90, 20, 20), (x - 16, y + 18, 32, opening))
    screen.blit(
        font.render(words or runtime.status.phase + "...", True, "yellow", wraplength=540),
        (230, 30),
    )
    screen.fill("black", (0, 390, *SIZE))
    screen.blit(font.render(f"You: {typed}_", True, "white"), (10, 400))
    graph.draw(screen)


folder = Path(sys.argv[1] if sys.argv[1:] else sys.exit(__doc__))
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
(END,) = tokenizer.encode("<|im_end|>").ids
voice_config = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_bytes())
pygame.font.init()
pygame.mixer.init(voice_config["audio"]["sample_rate"], channels=1, allowedchanges=0)
screen, font, mouth = pygame.display.set_mode(SIZE), pygame.Font(size=30), pygame.mixer.Channel(0)

with asyncinfer.Runtime(folder / "model.onnx", fps=60) as runtime:
    voice, chat = runtime.load(hf_hub_download(*VOICE)), runtime.generator()
    chat.generate(tokenizer.encode(turn("system", SYSTEM)).ids, max_tokens=0)
    words, typed, graph = "", "", FrameGraph(SIZE[0])
    talking = runtime.spawn(answer, "Good evening. May I come in?")
    while True:
        with runtime.frame():
            for event in pygame.event.get():
                if event.type == pygame.QUIT:
                    sys.exit()
                if event.type == pygame.TEXTINPUT:
                    typed += event.text
                elif event.type == pygame.KEYDOWN and event.key == pygame.K_BACKSPACE:
                    typed = typed[:-1]
                elif event.type == pygame.KEYDOWN and event.key == pygame.K_RETURN and typed:
                    reply.cancel()  # He remembers as much as he has said.
                    talking.cancel()
                    mouth.stop()
                    talking, typed = runtime.spawn(answer, typed), ""
            draw(pygame.time.get_ticks() / 1000)
        pygame.display.flip()
        graph.wait()
