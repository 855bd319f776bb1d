import glob, pathlib, peft, sys, torch, transformers as hf  # noqa: E401, I001
from dtensor import huggingface, init_device_mesh

name, text, dp, tp, steps = *sys.argv[1:3], *map(int, sys.argv[3:])
mesh = init_device_mesh("cpu", (dp, tp), mesh_dim_names=("dp", "tp"))
hf.set_seed(0)
model = huggingface.from_pretrained(name, mesh, dtype="float32")
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
ids = hf.AutoTokenizer.from_pretrained(name).encode(pathlib.Path(text).read_text("utf-8-sig"))
rows = [{"input_ids": row, "labels": row} for row in torch.tensor(ids).unfold(0, 32, 32)]
options = {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "logging_steps": 1}
args = hf.TrainingArguments("run", max_steps=steps, per_device_train_batch_size=4 // dp, **options)
trainer = huggingface.Trainer(model, args, train_dataset=rows)
trainer.train(resume_from_checkpoint=bool(glob.glob("run/checkpoint-*")))
trainer.save_model("adapter")
