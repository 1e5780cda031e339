"""Tokens beside frames, with onnxruntime-genai as a rival too; then forks, sharing and memory.

    python bench/generate.py frames FOLDER [options of `asyncinfer bench`]
    python bench/generate.py conversations FOLDER

FOLDER is one that .ci/export-language-models makes. The rival needs one from genai's builder,
and: pip install --no-deps onnxruntime-genai
"""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from common import bench_report, cell, heading, row, slowed, take_turns, timed_ms

import asyncinfer
from asyncinfer._bench.process import IdleProcess
from asyncinfer._bench.replies import REPLY_TOKENS, Prompted, settle


@dataclass(frozen=True, kw_only=True)
class WithGenai(Prompted):
    def plain_session(self, threads=0, *, spins=True):
        loop = GenaiLoop(self.path.parent, threads or self.threads, spins)
        loop.run(None, self.feeds(0))
        return loop


class GenaiLoop:
    def __init__(self, folder, threads, spins):
        import onnxruntime_genai as genai

        options = {
            "intra_op_num_threads": threads,
            "session.intra_op.allow_spinning": str(int(spins)),
        }
        config = genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
        self.genai, self.model, self.generator = genai, genai.Model(config), None

    def run(self, _, feeds):
        if prompt := feeds["prompt"]:
            if self.generator is None:
                length = len(prompt) + 2 * REPLY_TOKENS + 1
                search = self.genai.GeneratorParams(self.model)
                search.set_search_options(max_length=length, min_length=length, do_sample=False)
                self.generator = self.genai.Generator(self.model, search)
            self.generator.rewind_to(0)
            self.generator.append_tokens(np.int32(prompt))
        self.generator.generate_next_token()


def genai_rivals(subject):
    if (subject.path.parent / "genai_config.json").exists():
        for settings in ("idle process", "idle process, one thread", "idle process, spinning"):
            rival = IdleProcess(settings, WithGenai(**vars(subject)))
            rival.name = settings.replace("idle process", "genai")
            yield rival


def frames(path, options):
    report = bench_report([str(path), *options], genai_rivals)
    scenes, verdicts = report.pop("scenes"), report.pop("verdicts")
    print(report)
    columns = {
        "added_late": "+.1f",
        "per_second": ".0f",
        "ratio": ".2f",
        "age_ms": ".0f",
        "sooner": ".2f",
    }
    heading(
        "scene",
        "strategy",
        "adds late",
        "tokens/s",
        "ours over it",
        "first token, ms",
        "ours sooner",
        "late frames on a slowed core",
    )
    for title, (_, *strategies) in scenes.items():
        for figures in strategies:
            cells = (
                cell(figures[key], spec) if figures[key] else "" for key, spec in columns.items()
            )
            row(title, figures["strategy"], *cells, slowed(figures))
    print(*(f"{title}: {v['outcome']}, {v['words']}" for title, v in verdicts.items()), sep="\n")


def conversations(path, _):
    def ids(count):
        return dice.integers(100, 20000, count).tolist()

    def first_token_ms(chat, prompt):
        return timed_ms(lambda: chat.generate(prompt, max_tokens=1).wait())

    dice = np.random.default_rng(0)
    with asyncinfer.Runtime(path) as runtime:
        settle(runtime.model, system := ids(500))
        (base := runtime.generator()).generate(system, max_tokens=0).wait()
        heading("after a system prompt of 500 tokens", "forked, ms", "read again, ms", "ratio")
        for length in (10, 20, 50):
            question = ids(length)
            medians, ratios = take_turns(
                7,
                forked=lambda q=question: first_token_ms(base.fork(), q),
                again=lambda q=question: first_token_ms(runtime.generator(), system + q),
            )
            row(f"first token after {length} more", *medians.values(), ratios["again"])

        heading("characters at once", "tokens in 4 s, each", "together, per second")
        for count in (1, 2, 4):
            replies = [base.fork().generate(ids(10), max_tokens=2000) for _ in range(count)]
            time.sleep(1)
            for reply in replies:
                reply.poll()
            time.sleep(4)
            counts = [len(reply.poll()) for reply in replies]
            for reply in replies:
                reply.cancel()
            row(count, ", ".join(map(str, counts)), sum(counts) / 4)

        heading("replies, a third of them cancelled", "worker's PSS, MB", "host's")
        processes = psutil.Process(runtime.statistics().worker_pid), psutil.Process()
        for number in range(1, 1001):
            if number % 5 == 1:
                chat = base.fork()
            reply = chat.generate(ids(dice.integers(1, 12)), max_tokens=4, temperature=0.8)
            if number % 3:
                reply.wait()
            else:
                time.sleep(dice.random() * 0.05)
                reply.cancel()
            if number in (100, 250, 500, 750, 1000):
                row(number, *(process.memory_full_info().pss / 1e6 for process in processes))


if __name__ == "__main__":
    suite, folder, *options = sys.argv[1:]
    {"frames": frames, "conversations": conversations}[suite](Path(folder, "model.onnx"), options)
