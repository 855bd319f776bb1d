"""Generates with and without capture, on a tiny model of each of Transformers' causal types.

`python captured_types.py` sweeps them all, or those that are named. It fails if captured steps give
other scores than one plain process, and lists the types that decode eagerly.
"""

import argparse
import contextlib
import copy
import gc
import sys
import tempfile
import warnings
from collections import Counter

import torch
import transformers
from model_types import ARGUMENTS, ATTEMPTS, CLASSES, shrink

import funcol
from dtensor import CaptureWarning, ShardingError
from dtensor.huggingface import from_pretrained

MOST_ELEMENTS = 20_000_000
WINDOWS = dict.fromkeys(("sliding_window", "attention_chunk_size", "window_size"), 6)
PROMPTS = torch.tensor([[15, 17, 42, 8, 23], [1, 1, 61, 13, 30]])
OPTIONS = {"do_sample": False, "eos_token_id": None, "pad_token_id": 1, "use_cache": True}


def generated(model, tokens=8):
    ids = PROMPTS.to(model.device)
    output = model.generate(
        ids,
        attention_mask=ids.ne(1).long(),
        max_new_tokens=tokens,
        output_logits=True,
        return_dict_in_generate=True,
        **OPTIONS,
    )
    return output.sequences, torch.stack(output.logits)


def tiny(class_name, folder):
    """Saves a model that runs, and returns what it generates."""
    cls, failure = getattr(transformers, class_name), None
    for limits in ATTEMPTS:
        try:
            shrink(config := cls.config_class(**ARGUMENTS.get(class_name, {})), limits | WINDOWS)
            with torch.device("meta"):
                if (elements := cls(copy.deepcopy(config)).num_parameters()) > MOST_ELEMENTS:
                    raise MemoryError(f"it has {elements} elements")
            torch.manual_seed(0)
            model = cls(config).eval()
            for weight in (each for each in model.parameters() if each.ndim == 2):
                weight.data.normal_(std=weight.shape[-1] ** -0.5)  # So that attention matters.
            model.save_pretrained(folder)
            return generated(cls.from_pretrained(folder, use_kernels=False))
        except Exception as error:
            failure = failure or error
    raise LookupError(f"{type(failure).__name__}: {failure}")


def captured(folder, expected):
    """Compares, and returns the number of replays."""
    model = from_pretrained(folder, capture=True)
    tokens, scores = generated(model)
    assert tokens.tolist() == expected[0].tolist(), "other tokens"
    torch.testing.assert_close(scores.cpu(), expected[1], rtol=1e-3, atol=1e-3)
    return model.forward.counts.replays if "forward" in vars(model) else 0


def verdict(class_name, ranks):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", CaptureWarning)
        try:
            expected = tiny(class_name, folder)
        except LookupError as error:
            return "not built", error
        try:
            job = (folder, expected)
            replays = funcol.simulate(captured, ranks, args=job)[0] if ranks > 1 else captured(*job)
        except ShardingError as error:
            return "not sharded", error
        except Exception as error:
            return "FAILED", f"{type(error).__name__}: {error}"
    return "captured" if replays and not said else "eager", said[0].message if said else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="such as llama; by default all")
    parser.add_argument("--ranks", type=int, default=2)
    options, names = parser.parse_args(), CLASSES["causal"]
    if unknown := set(options.types) - names.keys():
        parser.error(f"Transformers has no causal type {min(unknown)!r}.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    counts = Counter()
    for kind in options.types or names:
        with contextlib.redirect_stdout(None):  # Some models print.
            outcome, reason = verdict(names[kind], options.ranks)
        counts[outcome] += 1
        print(f"{kind}: {outcome}", *str(reason)[:400].split(), flush=True)
        gc.collect()
    print(f"Transformers {transformers.__version__}: {dict(counts)}")
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main())
