"""llama.cpp as a peer: `llama-bench`, on a Llama's weights in the dtype that we run them in."""

import json
import shutil
import subprocess

import gguf
import torch

PROGRAM = "llama-bench"
_TYPES = {torch.float32: gguf.LlamaFileType.ALL_F32, torch.bfloat16: gguf.LlamaFileType.MOSTLY_BF16}


def is_installed():
    return shutil.which(PROGRAM) is not None


def write(model, path):
    """The file has no tokenizer, since `llama-bench` makes up its tokens."""
    config, architecture = model.config, gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_file_type(_TYPES[model.dtype])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        name, weight = names.get_name(name, try_suffixes=[".weight"]), weight.detach()
        if weight.ndim == 2 and weight.dtype == torch.bfloat16:
            bits = weight.view(torch.uint8).numpy()
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds(path, threads, prompt, count):
    """Its own time for a prompt of this length and `count` more tokens, after a warm-up."""
    # The prompt's pass gives the first new token.
    work = ["-p", "0", "-n", "0", "-pg", f"{prompt},{count - 1}"]
    command = [PROGRAM, "-m", path, "-t", str(threads), *work, "-r", "1", "-o", "json"]
    (run,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return run["avg_ns"] / 1e9
