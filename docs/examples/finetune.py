"""Fine-tune a language model on a text file, on a mesh of --pp, --dp, --ep, --cp and --tp ranks.

Every mesh gives the losses of one process, but with --pp dropout draws other numbers.
The script starts its own ranks, unless torchrun has.
To resume, run it again with the same --out, on any mesh and with as many --steps as you like.
"""

import argparse
import hashlib
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist
import transformers
from tqdm import tqdm

import funcol
from dtensor import ShardingError, checkpoint, init_device_mesh
from dtensor.huggingface import distribute_batch, from_pretrained

# The flags that decide the losses. A run can resume only with the same values.
SETTINGS = ("batch", "length", "lr", "warmup", "clip", "seed")
# The mesh's dimensions. Neighbouring ranks differ in the last, which sends the most.
DIMS = ("pp", "dp", "ep", "cp", "tp")
DTYPES = ("float32", "bfloat16")


class Refusal(Exception):
    """Something that the user can put right. It is shown as one line."""


class Job(NamedTuple):
    """The checked input, which `prepare` makes and every rank gets."""

    sequences: torch.Tensor
    settings: dict


# Training. This part shows how to write a loop of your own.


def batch_at(step, sequences, args):
    """Each pass over the text has an order of its own, so the step is all the data's position."""
    epoch, index = divmod(step, len(sequences) // args.batch)
    order = torch.randperm(
        len(sequences), generator=torch.Generator().manual_seed(args.seed + epoch)
    )
    return sequences[order[index * args.batch : (index + 1) * args.batch]]


def train(args, job):
    """What each rank runs. One process uses plain tensors throughout."""
    mesh = None
    if sizes := {name: size for name, size in args.mesh.items() if size > 1}:
        mesh = init_device_mesh(args.device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    first = mesh is None or funcol.get_rank() == 0
    causal = transformers.AutoModelForCausalLM
    model = from_pretrained(
        args.model, mesh, auto_class=causal, dtype="float32", microbatches=args.microbatches
    )
    model.to(args.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    # The rate does not depend on --steps, so a finished run can go on along the same curve.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / args.warmup, math.sqrt(args.warmup / (step + 1)))
    )
    state = {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "generator": torch.manual_seed(args.seed),
        "settings": dict(job.settings),
        "losses": [],
    }
    if (folder := args.out / "checkpoint").exists():
        checkpoint.load(state, folder)
    losses = state["losses"]

    with (
        open(args.losses if first and args.losses else os.devnull, "w", buffering=1) as log,
        tqdm(initial=len(losses), total=args.steps, unit="step", disable=not first) as bar,
    ):
        log.writelines(f"{step} {loss!r}\n" for step, loss in enumerate(losses, 1))
        for step in range(len(losses) + 1, args.steps + 1):
            batch = batch_at(step - 1, job.sequences, args).to(args.device)
            inputs = {"input_ids": batch, "labels": batch}
            if mesh is not None:
                inputs = distribute_batch(inputs, mesh)
            if args.device == "cuda":  # So that a checkpoint holds nothing of one kind of device.
                torch.cuda.manual_seed(step * 2**32 + args.seed)
            with torch.autocast(args.device, torch.bfloat16, enabled=args.dtype == "bfloat16"):
                loss = model(**inputs, use_cache=False).loss
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), args.clip)
            if not norm.isfinite():
                raise Refusal(f"the gradients of step {step} are not finite. Try a lower --lr.")
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

            losses.append(loss.item())
            log.write(f"{step} {losses[-1]!r}\n")
            bar.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
            bar.update()
            if step % args.save_every == 0 or step == args.steps:
                checkpoint.async_save(state, folder)  # The next save raises if this one fails.

    checkpoint.save_safetensors(model, args.out)
    if first:
        transformers.AutoTokenizer.from_pretrained(args.model).save_pretrained(args.out)
        print(f"Loss {losses[-1]:.4f} at step {args.steps}. The model is in {args.out}.")


# Checking the input, so that a mistake shows before the run and not at its end


def read_text(path):
    """The lines that are not empty, whatever ends them."""
    fix = "Save it with the encoding UTF-8."
    try:
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}. Name a text file.") from None
    except UnicodeDecodeError as error:
        raise Refusal(f"{path} is not in UTF-8: see its byte {error.start + 1}. {fix}") from None
    if "\0" in text:
        raise Refusal(f"{path} has zero bytes, which no text in UTF-8 has. {fix}")
    # Files that were joined have a byte-order mark each.
    lines = map(str.rstrip, text.replace("\ufeff", "").split("\n"))
    return "".join(f"{line}\n" for line in lines if line)


def prepare(args):
    """Read and check all input, before any weight is loaded."""
    text = read_text(args.text)
    try:
        config = transformers.AutoConfig.from_pretrained(args.model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        tokens = tokenizer(text, add_special_tokens=False)["input_ids"]
    except Exception as error:  # Each file format and the Hub's client have their own classes.
        reason = str(error).strip().partition("\n")[0]
        fix = "Give a language model's Hub name or folder."
        raise Refusal(f"cannot load {args.model!r}. {fix} ({reason})") from error
    check_model(args, config)
    if text and not 0 <= max(tokens, default=-1) < config.get_text_config().vocab_size:
        raise Refusal(f"{args.model!r} has no tokenizer that fits it. Add its tokenizer's files.")
    if len(tokens) < args.batch * args.length:
        raise Refusal(
            f"{args.text} has too little text: {len(tokens)} tokens, and one batch takes "
            f"{args.batch} x {args.length}. Give more text, or lower --batch or --length."
        )
    settings = {f"--{name}": getattr(args, name) for name in SETTINGS}
    settings["--model"] = os.path.realpath(args.model) if os.path.isdir(args.model) else args.model
    settings["the text"] = hashlib.sha256(text.encode()).hexdigest()[:16]
    check_checkpoint(args, settings)
    check_outputs(args)
    whole = len(tokens) - len(tokens) % args.length
    return Job(torch.tensor(tokens[:whole]).view(-1, args.length), settings)


def check_model(args, config):
    # A masked model such as BERT would load too, and see the tokens that it is to predict.
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if causal is None or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise Refusal(f"{args.model!r} does not predict the next token. Name a model like GPT-2.")
    if args.length > (limit := getattr(config, "max_position_embeddings", math.inf)):
        raise Refusal(f"--length is {args.length}, but the model has only {limit} positions.")
    if args.tp > (heads := getattr(config, "num_attention_heads", args.tp)):
        raise Refusal(f"--tp is {args.tp}, but the model has only {heads} heads.")
    if args.pp > (blocks := getattr(config, "num_hidden_layers", args.pp)):
        raise Refusal(f"--pp is {args.pp}, but the model has only {blocks} blocks. Give fewer.")


def check_checkpoint(args, settings):
    if not (folder := args.out / "checkpoint").exists():
        return
    saved = {"settings": dict(settings), "losses": []}
    try:
        checkpoint.load(saved, folder, no_dist=True)
    except checkpoint.CheckpointError as error:
        raise Refusal(f"cannot resume from {folder}. Give another --out. ({error})") from error
    for name, value in saved["settings"].items():
        if value != settings[name]:
            raise Refusal(
                f"{folder} is from another run, in which {name} was {value}, not {settings[name]}. "
                "Use the same to resume, or another --out to start afresh."
            )
    if (done := len(saved["losses"])) > args.steps:
        raise Refusal(f"{folder} is at step {done} already. Raise --steps, or give another --out.")


def check_outputs(args):
    if os.path.realpath(args.out) == os.path.realpath(args.model):
        raise Refusal("--out is the folder of --model, which would be lost. Give another.")
    if args.losses and args.losses.resolve() == args.text.resolve():
        raise Refusal("--losses is the text file, which would be lost. Give another.")
    for option, path in (("--out", args.out), ("--losses", args.losses)):
        try:
            if option == "--out":
                path.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=path).close()
            elif path and os.environ.get("RANK", "0") == "0":
                path.open("a").close()
        except OSError as error:
            raise Refusal(f"cannot write {option} {path}: {error.strerror}.") from None


# Starting the ranks


def fail(message) -> NoReturn:
    sys.exit("error: " + " ".join(message.split()))


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.error = lambda message: fail(f"{message}. See --help.")
    add = parser.add_argument
    add("text", type=Path, help="a text file in UTF-8")
    add("--model", default="distilbert/distilgpt2", help="Hub name, or a folder")
    add("--out", type=Path, default="finetuned", help="folder for the model and the checkpoint")
    add("--dp", type=int, help="ranks of fully_shard; by default 1, or as many as torchrun's fill")
    add("--tp", type=int, default=1, help="ranks of tensor parallelism")
    add("--cp", type=int, default=1, help="ranks that share the tokens of each sequence")
    add("--ep", type=int, default=1, help="ranks that share a mixture's experts, and the batch")
    add("--pp", type=int, default=1, help="stages of a pipeline")
    add(
        "--microbatches", type=int, help="parts of a batch in a pipeline; by default up to 4 x --pp"
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", choices=("cpu", "cuda"), default=device, help="cuda if there is a GPU")
    add("--dtype", choices=DTYPES, default="float32", help="to compute in; weights stay float32")
    add("--steps", type=int, default=100, help="the step to stop at")
    add("--batch", type=int, default=4, help="sequences in a step, over all ranks")
    add("--length", type=int, default=128, help="tokens in a sequence")
    add("--lr", type=float, default=5e-5, help="the highest learning rate")
    add("--warmup", type=int, default=10, help="steps until it; then it falls as 1/sqrt(step)")
    add("--clip", type=float, default=1.0, help="the largest norm of the gradients")
    add("--seed", type=int, default=0, help="for dropout and the order of the sequences")
    add("--save-every", type=int, default=50, help="steps between checkpoints")
    add("--losses", type=Path, help="a file to write each step and its loss to")
    args = parser.parse_args(arguments)
    if args.dp is None:
        others = args.pp * args.ep * args.cp * args.tp
        args.dp = max(1, int(os.environ.get("WORLD_SIZE", 1)) // max(1, others))
    for name in (*DIMS, "steps", "batch", "microbatches", "lr", "warmup", "clip", "save_every"):
        if (value := getattr(args, name)) is not None and not value > 0:
            fail(f"--{name.replace('_', '-')} is {value}. Give more than 0.")
    args.mesh = {name: getattr(args, name) for name in DIMS}
    if args.batch % (args.microbatches or 1):
        fail(
            f"--microbatches {args.microbatches} does not divide --batch {args.batch}. Change one."
        )
    if args.device == "cuda" and not torch.cuda.is_available():
        fail("--device is cuda, but PyTorch finds no GPU. Give --device cpu.")
    if args.length < 2:
        fail(f"--length is {args.length}, which leaves no token to predict. Give 2 or more.")
    if not 0 <= args.seed < 2**32:
        fail(f"--seed is {args.seed}. Give a number from 0 to {2**32 - 1}.")
    return args


def attempt(work, *args):
    """What `work` returns, and what the user must put right if it does not."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return work(*args), None
    except (Refusal, ShardingError, checkpoint.CheckpointError) as error:
        return None, str(error)


def run_alone(args):
    job, problem = attempt(prepare, args)
    if problem or (ranks := math.prod(args.mesh.values())) == 1:
        return problem or attempt(train, args, job)[1]
    threads = max(1, torch.get_num_threads() // ranks)
    return funcol.spawn(attempt, ranks, args=(train, args, job), threads=threads)[0][1]


def run_in_job(args):
    """Each host reads its own files. If one cannot, the others must not wait for it."""
    if math.prod(args.mesh.values()) != (ranks := dist.get_world_size()):
        shown = (name for name in DIMS if args.mesh[name] > 1 or name == "dp")
        job, mesh = None, " x ".join(f"--{name} {args.mesh[name]}" for name in shown)
        problem = f"{mesh} is not the {ranks} ranks that torchrun started. Change either."
    else:
        job, problem = attempt(prepare, args)
    resumes = (args.out / "checkpoint").exists()
    flags = args.mesh, args.microbatches, args.dtype, args.steps, args.save_every
    own = job and (job.settings, flags, resumes)
    reports = [None] * ranks
    dist.all_gather_object(reports, (problem, own))
    for rank, (found, _) in enumerate(reports):
        if found:
            return found if found == problem else f"rank {rank}: {found}"
    if any(theirs != own for _, theirs in reports):
        return "the hosts differ in their text, flags or checkpoint. Give all the same."
    return attempt(train, args, job)[1]


def main(arguments=None):
    args = parse_arguments(arguments)
    if "WORLD_SIZE" not in os.environ:
        if problem := run_alone(args):
            fail(problem)
        return 0
    # The first mesh chooses this rank's GPU, and starts a process group that suits the ranks.
    init_device_mesh(args.device, (int(os.environ["WORLD_SIZE"]),))
    problem = run_in_job(args)
    if problem and os.environ.get("LOCAL_RANK", "0") == "0":
        print("error:", *problem.split(), file=sys.stderr, flush=True)
    # torchrun stops a host's ranks as soon as one of them has failed.
    dist.all_reduce(torch.zeros(()))
    dist.destroy_process_group()
    return 1 if problem else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes from the last checkpoint.")
