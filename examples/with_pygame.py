"""pygame-ce, with no OpenGL: the frame marks go around everything but flip() and tick()."""

import numpy as np
import pygame
from demo import SIZE, edge_finder

import asyncinfer

screen, clock, overlay = pygame.display.set_mode(SIZE), pygame.Clock(), pygame.Surface(SIZE)

with asyncinfer.Runtime(edge_finder(), fps=60) as runtime:
    stream = runtime.stream()
    while not any(event.type == pygame.QUIT for event in pygame.event.get()):
        with runtime.frame():
            screen.fill((13, 15, 30))
            for i in range(5):
                phase = pygame.time.get_ticks() / 1000 * np.array([0.5, 0.35]) + [1.3 * i, 2.4 * i]
                pygame.draw.circle(screen, (51, 128, 255), (0.5 + 0.36 * np.sin(phase)) * SIZE, 36)
            if stream.wants_input:
                stream.push(asyncinfer.Picture(screen, fit="stretch", scale=1 / 255))
            if job := stream.poll():
                yellow = job.result()[0, 0].T.clip(0, 1)[..., None] * (255, 230, 0)
                overlay = pygame.transform.smoothscale(pygame.surfarray.make_surface(yellow), SIZE)
            screen.blit(overlay, special_flags=pygame.BLEND_RGB_ADD)
        pygame.display.flip()
        clock.tick(60)
