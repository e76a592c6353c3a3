"""Our tokenizer in the files that transformers reads. They are plain JSON, so writing them needs no library.

tiktoken joins the adjacent pair whose bytes are the earliest token. The `tokenizers` library wants a list of
pairs instead. So we list every way to cut each token into two others, in the order of the tokens.
"""

from typing import Any

from nanochat.tokenizer.bpe import SPECIAL_TOKENS, Tokenizer

BOS, ASSISTANT_END = "<|bos|>", "<|assistant_end|>"

# That library spells bytes as GPT-2 did: a visible byte is its own character, and the others follow from 256 on.
VISIBLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
STAND_INS = {byte: 256 + number for number, byte in enumerate(sorted(set(range(256)) - VISIBLE))}


def tokenizer_json(tokenizer: Tokenizer) -> dict[str, Any]:
    ids = {token.decode("latin-1").translate(STAND_INS): number for number, token in enumerate(tokenizer.tokens)}
    cuts = ((token[:cut], token[cut:]) for token in ids for cut in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    exactly = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": tokenizer.pattern}, "behavior": "Isolated", "invert": False}
    bos = {"SpecialToken": {"id": BOS, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, "special": True, **exactly}
            for number, token in enumerate(SPECIAL_TOKENS, tokenizer.bos)
        ],
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, as_bytes]},
        "post_processor": {  # every document that the model has seen starts with <|bos|>
            "type": "TemplateProcessing",
            "single": [bos, first],
            "pair": [bos, first, bos, second],
            "special_tokens": {BOS: {"id": BOS, "ids": [tokenizer.bos], "tokens": [BOS]}},
        },
        "decoder": as_bytes,
        # ignore_merges: a piece that is a token is taken whole, as tiktoken takes it.
        "model": {"type": "BPE", "ignore_merges": True, "vocab": ids, "merges": merges},
    }


TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "bos_token": BOS,
    "eos_token": ASSISTANT_END,
    "pad_token": BOS,  # never a target, so fine-tuning code that leaves padding out of the loss loses nothing
    "padding_side": "left",  # which batched generation needs
    "model_input_names": ["input_ids", "attention_mask"],
    "clean_up_tokenization_spaces": False,
    "sanitize_control_tokens": True,  # a message that spells a special token stays text
}
