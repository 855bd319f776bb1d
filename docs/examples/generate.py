"""Generate text with a language model sharded over local processes, of which none holds it whole.

With --compare one process runs it too, and the exit status is 0 if both give the same tokens. In 16
bits, where another order of summation can change a token, it is enough that the ranks agree.
"""

import argparse
import sys
import time
from typing import NamedTuple, NoReturn

import torch
import transformers

import funcol
from dtensor import DTensor, ShardingError, init_device_mesh
from dtensor.checkpoint import CheckpointError
from dtensor.huggingface import from_pretrained
from dtensor.parallel import infer_plan

MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "Why is the sky blue?"
DTYPES = ("float32", "bfloat16", "float16")
WARM_UP_TOKENS = 4


class Run(NamedTuple):
    tokens: list[int]
    tokens_a_second: float
    parameter_bytes: int


def fail(message) -> NoReturn:
    sys.exit("error: " + " ".join(message.split()))


def load_sharded(name, device="cpu", dtype="float32", capture=False):
    # The mesh gives each rank a GPU of its own, as far as there are enough.
    mesh = init_device_mesh(device, (funcol.get_world_size(),))
    auto = transformers.AutoModelForCausalLM
    return from_pretrained(name, mesh, auto_class=auto, dtype=dtype, capture=capture)


def load_whole(name, dtype="float32"):
    # On a GPU, Transformers would fetch kernels from the Hub, which the ranks do not use.
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_kernels=False)


def be_quiet():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def encode(tokenizer, prompt):
    if not tokenizer.chat_template:
        return tokenizer(prompt)["input_ids"]
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def generate(model, prompt_ids, count, warm_up=True):
    ids = torch.tensor([prompt_ids], device=model.device)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False}
    if warm_up:
        model.generate(ids, max_new_tokens=min(count, WARM_UP_TOKENS), **options)
    start = time.perf_counter()
    tokens = model.generate(ids, max_new_tokens=count, **options)[0, len(prompt_ids) :].tolist()
    seconds = time.perf_counter() - start
    parts = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
    return Run(tokens, len(tokens) / seconds, sum(part.nbytes for part in parts))


def generate_sharded(name, prompt_ids, count, way, device="cpu", dtype="float32"):
    """What each rank runs."""
    be_quiet()
    model = load_sharded(name, device, dtype, capture=way == "captured")
    if way == "compiled":
        # The warm-up makes all graphs: for the prompt, the next token, and a cache of any length.
        model.forward = torch.compile(model.forward)
    return generate(model, prompt_ids, count)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.error = lambda message: fail(f"{message}. See --help.")
    add = parser.add_argument
    add("--model", default=MODEL, help="Hub name, or a folder")
    add("--prompt", default=PROMPT, help="what to answer or continue")
    add("--ranks", type=int, default=2, help="number of processes, each with one thread")
    add("--tokens", type=int, default=48, help="the most tokens to generate")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", choices=("cpu", "cuda"), default=device, help="cuda if there is a GPU")
    add("--dtype", choices=DTYPES, default="float32", help="of the weights")
    add("--compare", action="store_true", help="also run the whole model in one process")
    ways = parser.add_mutually_exclusive_group()
    ways.add_argument("--eager", action="store_true", help="do not capture the decoding step")
    ways.add_argument("--compile", action="store_true", help="run it under torch.compile instead")
    add("--show-plan", action="store_true", help="print how the model is sharded")
    args = parser.parse_args()
    for option in ("ranks", "tokens"):
        if getattr(args, option) < 1:
            fail(f"--{option} is {getattr(args, option)}. Give 1 or more.")
    if args.device == "cuda" and not torch.cuda.is_available():
        fail("--device is cuda, but PyTorch finds no GPU. Give --device cpu.")
    if not args.prompt.strip():
        fail("--prompt is empty. Give some text.")
    return args


def unloadable(name, error) -> NoReturn:
    reason = str(error).strip().partition("\n")[0]
    fail(f"cannot load {name!r}. Give a language model's Hub name or folder. ({reason})")


def checked_prompt(args):
    """The tokenizer and the prompt's tokens. A mistake shows before any weight is loaded."""
    try:
        config = transformers.AutoConfig.from_pretrained(args.model).get_text_config()
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        prompt_ids = encode(tokenizer, args.prompt)
    except Exception as error:  # Each file format and the Hub's client have their own classes.
        unloadable(args.model, error)
    if args.ranks > (heads := getattr(config, "num_attention_heads", args.ranks)):
        fail(f"--ranks is {args.ranks}, but the model has {heads} heads. Give at most that many.")
    if not prompt_ids:
        fail(f"the prompt gives no tokens. Check that {args.model!r} has its tokenizer's files.")
    if len(prompt_ids) + args.tokens > (limit := getattr(config, "max_position_embeddings", 2**31)):
        fail(
            f"the prompt's {len(prompt_ids)} tokens and {args.tokens} new ones exceed the model's "
            f"{limit} positions. Shorten --prompt or lower --tokens."
        )
    return tokenizer, prompt_ids


def show_plan(name, ranks):
    config, tokens = transformers.AutoConfig.from_pretrained(name), torch.zeros(1, 2).long()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    print(infer_plan(model, ranks, (tokens,)), end="\n\n")


def main():
    args = parse_arguments()
    torch.set_num_threads(1)
    be_quiet()
    tokenizer, prompt_ids = checked_prompt(args)
    try:
        way = "compiled" if args.compile else "eager" if args.eager else "captured"
        job = (args.model, prompt_ids, args.tokens, way, args.device, args.dtype)
        runs = funcol.spawn(generate_sharded, args.ranks, args=job)
    except funcol.RankFailedError as error:
        if isinstance(error.__cause__, CheckpointError):
            unloadable(args.model, error.__cause__)
        if isinstance(error.__cause__, ShardingError):
            fail(str(error.__cause__))
        raise
    if args.show_plan:
        show_plan(args.model, args.ranks)

    # A model with no chat template continues the prompt.
    shown = runs[0].tokens if tokenizer.chat_template else prompt_ids + runs[0].tokens
    print(tokenizer.decode(shown, skip_special_tokens=True), end="\n\n")
    speed = f"{min(run.tokens_a_second for run in runs):.1f} sharded"
    sizes = ", ".join(f"{run.parameter_bytes:,}" for run in runs)
    is_right = all(run.tokens == runs[0].tokens for run in runs)
    if args.compare:
        model = load_whole(args.model, args.dtype).to(args.device)
        alone = generate(model, prompt_ids, args.tokens)
        is_equal = all(run.tokens == alone.tokens for run in runs)
        is_right = is_equal or (is_right and args.dtype != "float32")
        verdict = "yes" if is_equal else f"no, as {args.dtype} may round" if is_right else "NO"
        print(f"Equal to one process:   {verdict} ({len(alone.tokens)} tokens)")
        speed += f", {alone.tokens_a_second:.1f} in one process"
        sizes += f" (one process: {alone.parameter_bytes:,})"
    print(f"Tokens a second:        {speed}")
    print(f"Parameter bytes a rank: {sizes}")
    print(f"Collectives:            {'native' if funcol.native_funcol_enabled() else 'legacy'}")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
