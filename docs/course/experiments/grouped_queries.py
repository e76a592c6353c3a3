"""What does it cost to let several query heads share one key and value, and what does it save?"""

from dataclasses import replace

from lab import expect, figure, shape, train_briefly, validate

standard = replace(shape(depth=2, width=64), architecture="qwen3", norm_scales=True, mlp_width=192)
heads, sizes, scores = [8, 2, 1], [], []
for kv_heads in heads:
    config = replace(standard, queries_per_key=standard.heads // kv_heads)
    sizes.append(config.cache_bytes(itemsize=2))
    scores.append(validate(train_briefly(config, steps=120)))
    print(f"K = {kv_heads}: {sizes[-1]:3} bytes of cache a token, {scores[-1]:.3f} bits per byte")

with figure(2) as (left, right):
    for axes, values, label in ((left, sizes, "bytes of cache a token"), (right, scores, "bits per byte")):
        axes.bar_label(axes.bar(list(map(str, heads)), values), fmt="%.4g")
        axes.set(xlabel="key and value heads, for 8 query heads", ylabel=label)
expect(sizes[0] == 8 * sizes[-1], "one shared head needs an eighth of the cache")
expect(max(scores) < 1.04 * min(scores), "the scores are within a few percent of one another")
