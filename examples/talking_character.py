"""A gatekeeper who listens, answers and speaks. Talk or type to him, even while he is talking.

    python examples/talking_character.py SMOLLM2 [WHISPER [SPEECH.wav]]

The first two are folders: see docs/generating.md. With WHISPER he listens to the microphone, or to
the file. That needs `pip install --no-deps silero-vad`, and his voice needs the program espeak-ng.
"""

import sys
from pathlib import Path

import hearing
import numpy as np
import pygame
import trio
from character import VOICE_CONFIG, Character
from frame_graph import FrameGraph

import asyncinfer

SIZE = 800, 520


async def play(samples):
    mouth.queue(pygame.mixer.Sound(buffer=np.int16(samples.clip(-1, 1) * 32767)))
    while mouth.get_queue():
        await trio.sleep(0.02)


def hush():
    character.interrupt()
    mouth.stop()


def ask(text):
    global heard
    print("You:", repr(heard := text), flush=True)
    hush()
    character.answer(text)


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
        font.render(
            character.words or character.mind.status.phase + "...", True, "yellow", wraplength=540
        ),
        (230, 30),
    )
    screen.fill("black", (0, 390, *SIZE))
    screen.blit(font.render(f"You: {typed or heard}_", True, "white"), (10, 400))
    graph.draw(screen)


mind, whisper, recording, *_ = *(sys.argv[1:] or sys.exit(__doc__)), None, None
if not all(Path(folder).is_dir() for folder in (mind, whisper) if folder):
    sys.exit(__doc__)
pygame.font.init()
pygame.mixer.init(VOICE_CONFIG["audio"]["sample_rate"], channels=1, allowedchanges=0)
screen, font, mouth = pygame.display.set_mode(SIZE), pygame.Font(size=30), pygame.mixer.Channel(0)

with asyncinfer.Runtime(fps=60) as runtime:
    character, typed, graph = Character(runtime, mind, play), "", FrameGraph(runtime, SIZE[0])
    ask("Good evening. May I come in?")
    if whisper:
        ears = hearing.Ears(runtime.load(hearing.silero()), hearing.Whisper(runtime, whisper))
        runtime.spawn(ears.listen, hush, ask)
        device = (
            hearing.play_file(recording, ears.hear) if recording else hearing.microphone(ears.hear)
        )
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
                    ask(typed)
                    typed = ""
            draw(pygame.time.get_ticks() / 1000)
        pygame.display.flip()
        graph.wait()
