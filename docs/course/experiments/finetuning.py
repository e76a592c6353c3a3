"""Which tokens does SFT teach, and what can a reward add?"""

import torch
import torch.nn.functional as F
from lab import TOKENIZER, WORKSPACE, expect, figure, load

from nanochat.cli import main
from nanochat.runtime.metrics import read_metrics
from nanochat.tasks.task import calculated_reply, exchange
from nanochat.tokenizer.chat import render

ids, mask = render(TOKENIZER, exchange("What is 482 times 17?", calculated_reply("482*17", "It is")))
tokens, learned = torch.tensor(ids), torch.tensor(mask[1:])
losses = {}
for run in ("base", "sft"):
    loss = losses[run] = F.cross_entropy(load(run)(tokens[None, :-1])[0], tokens[1:], reduction="none").detach()
    print(f"{run:4}: {loss[learned].mean():.2f} nats on the learned tokens, {loss[~learned].mean():.2f} on the rest")

flags = "--name course-rl --task stories --num-iterations 20 --num-samples 8 --matrix-lr 0.06 --max-tokens 32"
flags += " --eval-problems 100 --eval-samples 2"
main(["rl", "--model", str(WORKSPACE / "sft" / "model"), "--overwrite", *flags.split()])
lines = read_metrics(WORKSPACE / "course-rl" / "metrics.jsonl")
curves = {key: {line["step"]: line[key] for line in lines if key in line} for key in ("reward", "val_reward")}

with figure(2) as (left, right):
    for run, loss in losses.items():
        left.plot(loss, "o-", label=run, markersize=3)
    left.bar(range(len(learned)), learned * left.get_ylim()[1], width=1, color="0.9", label="learned")
    left.set_xticks(range(len(learned)), [TOKENIZER.decode([i]).strip("<|>") for i in ids[1:]], rotation=90, size=7)
    left.set(ylabel="loss, nats")
    right.plot(*zip(*curves["reward"].items(), strict=True), label="the step's own rollouts")
    right.plot(*zip(*curves["val_reward"].items(), strict=True), "o", label="held out")
    right.set(xlabel="RL step", ylabel="reward")
expect(losses["sft"][learned].mean() < 0.5 < losses["sft"][~learned].mean(), "SFT teaches the assistant's tokens alone")
expect(curves["val_reward"][20] > curves["val_reward"][0] + 0.05, "right and wrong alone raise the held-out reward")
