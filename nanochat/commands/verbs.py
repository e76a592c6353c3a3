"""The table of verbs. Only the chosen verb's module is imported, so `--help` does not wait for torch."""

import importlib

VERBS = {
    "quickstart": "run every stage at laptop size, then chat",
    "data": "gather text into a corpus",
    "tokenizer": "train a tokenizer on the corpus",
    "pack": "tokenize the corpus and pack it into rows",
    "fetch": "download what evaluation and fine-tuning will need",
    "pretrain": "train a model on the rows",
    "sft": "fine-tune a model on conversations",
    "eval": "score a model: CORE or bits per byte",
    "generate": "continue a text",
    "chat": "talk to a model in the terminal",
    "import": "convert a checkpoint of karpathy/nanochat",
}
MODULES = {"eval": "evaluate", "import": "convert"}  # names that Python has taken


def usage() -> str:
    verbs = "\n".join(f"  {verb:<11} {summary}" for verb, summary in VERBS.items())
    return f"usage: nanochat VERB [FLAGS]\n\n{verbs}\n\n`nanochat VERB --help` lists a verb's flags."


def run_verb(verb: str, flags: list[str]) -> None:
    import tyro

    command = importlib.import_module(f"nanochat.commands.{MODULES.get(verb, verb)}")
    config = tyro.cli(
        command.Config,
        args=flags,
        prog=f"nanochat {verb}",
        description=VERBS[verb].capitalize() + ".",
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )
    command.main(config)
