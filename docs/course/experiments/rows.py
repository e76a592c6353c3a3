"""How much text does each kind of packing keep?"""

import numpy as np
from lab import TOKENIZER, documents, expect, figure

from nanochat.data.best_fit import pack_documents

tokens, lengths = [np.array(TOKENIZER.encode(text)) for text in documents("train")], [64, 128, 256, 512, 1024, 2048]
kept: dict[str, list[float]] = {"lossless": [], "cropped": []}
for length in lengths:
    for kind, shares in kept.items():
        rows = pack_documents(tokens, TOKENIZER.bos, length + 1, crop=kind == "cropped")
        shares.append(100 * sum(int((row != TOKENIZER.bos).sum()) for row in rows) / sum(map(len, tokens)))
    print(f"rows of {length:4}: lossless keeps {kept['lossless'][-1]:.0f}%, cropped {kept['cropped'][-1]:.0f}%")

with figure(2) as (left, right):
    left.hist([len(document) for document in tokens], np.geomspace(10, 10_000, 30))
    left.set(xscale="log", xlabel="tokens in a document", ylabel="documents")
    for kind, shares in kept.items():
        right.semilogx(lengths, shares, "o-", label=kind)
    right.set(xlabel="tokens in a row", ylabel="% of the text kept", ylim=(0, 105))
expect(set(kept["lossless"]) == {100}, "lossless packing keeps every token")
expect(kept["cropped"][0] < 50 < kept["cropped"][-1], "cropping into short rows drops most of the text")
