"""What does a larger vocabulary buy?"""

from lab import documents, expect, figure

from nanochat.tokenizer.bpe import Tokenizer

texts = {"train": documents("train"), "val": documents("val")}
sizes = [265, 512, 1024, 2048, 4096, 8192]
ratios: dict[str, list[float]] = {"train": [], "val": []}
for size in sizes:
    tokenizer = Tokenizer.train(texts["train"], size)
    for split, ratio in ratios.items():
        text = "\n".join(texts[split])
        ratio.append(len(text.encode()) / len(tokenizer.encode(text)))
    pieces = "|".join(tokenizer.decode([token]) for token in tokenizer.encode("Return the 2048 largest objects"))
    print(f"{size:5} tokens: {ratios['val'][-1]:.2f} bytes each   {pieces}")

with figure() as axes:
    axes.semilogx(sizes, ratios["train"], "o-", label="the text it learned from")
    axes.semilogx(sizes, ratios["val"], "o-", label="held-out text")
    axes.set(xlabel="vocabulary", ylabel="bytes a token")
expect(ratios["val"][0] == 1, "with no merges, a token is a byte")
expect(
    ratios["val"] == sorted(ratios["val"]) and ratios["val"][-1] < 5, "31 times the tokens cover under 5 times as much"
)
