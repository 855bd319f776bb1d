"""The options that the sweeps of dtensor and proxy_trace both take."""

import argparse
import fnmatch
import random
from pathlib import Path

import torch


def new_parser(description):
    """A parser of the shared options, to which a sweep adds its own."""
    parser = argparse.ArgumentParser(prog="python -m conformance", description=description)
    add = parser.add_argument
    add("operators", nargs="*", help="names or patterns, such as 'linalg.*' (default: all)")
    add("--pick", type=positive, metavar="N", help="only N of these operators, by the seed")
    add("--seed", type=int, default=0, help="decides every random choice (0)")
    add("--dtype", type=_dtype, help="default: float32, or else one that the operator has")
    add("--jobs", type=positive, default=2, help="operators that run at once (2)")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="where the samples lie (cpu)")
    add("--time-limit", type=positive, metavar="S", help="stop after S seconds, and report")
    add("--log", type=Path, metavar="FILE", help="write a line of JSON as each result comes in")
    return parser


def parse(parser, argv, operators):
    """The options, and the names that they pick from `operators`. The log is emptied."""
    options = parser.parse_args(argv)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch finds none.")
    names = set()
    for pattern in options.operators or ["*"]:
        if not (matches := fnmatch.filter(operators, pattern)):
            parser.error(f"op_db has no operator like {pattern!r}. Try a pattern such as '*norm*'.")
        names.update(matches)
    if options.log is not None:
        try:
            options.log.write_text("")
        except OSError as error:
            parser.error(f"--log cannot be written: {error}")
    count = min(options.pick or len(names), len(names))
    return options, sorted(random.Random(options.seed).sample(sorted(names), count))


def positive(text):
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def count_or_all(text):
    return None if text == "all" else positive(text)


def _dtype(text):
    if not isinstance(dtype := getattr(torch, text, None), torch.dtype):
        raise argparse.ArgumentTypeError(f"{text!r} is not a dtype, such as bfloat16 or int64")
    return dtype
