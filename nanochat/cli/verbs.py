"""The table of verbs. Each has one dataclass of settings, whose fields are its flags, and a function to run.

Only a verb's own settings are imported to parse its flags, so `--help` and a mistyped flag answer at once. A verb
imports the rest when it runs, so that none waits for the libraries of another.
"""

import re
import shlex
import time
from collections import Counter
from contextlib import nullcontext
from itertools import pairwise
from pkgutil import resolve_name
from typing import Any

from nanochat.remote.mirror import mirrored
from nanochat.runtime.console import duration, is_main_process, print_table, say
from nanochat.runtime.logbook import as_stages_of, logged

VERBS = {
    "quickstart": "run every stage at laptop size, then chat",
    "doctor": "check this machine before paying for a run",
    "plan": "estimate the size, time and price of a run",
    "data": "gather text into a corpus",
    "tokenizer": "train a tokenizer on the corpus",
    "pack": "tokenize the corpus and pack it into rows",
    "inspect": "show the text, tokens and conversations that will be trained on",
    "fetch": "download what evaluation and fine-tuning will need",
    "pretrain": "train a model on the rows",
    "sft": "fine-tune a model on conversations",
    "rl": "improve a chat model by rewarding its right answers",
    "dpo": "teach a chat model which of two replies is better",
    "eval": "score a model: CORE, bits per byte or the chat tasks",
    "generate": "continue a text",
    "chat": "talk to a model in the terminal",
    "serve": "offer a model as a chat page and as the OpenAI API",
    "import": "convert a published model, or a checkpoint of karpathy/nanochat",
    "export": "write a model for transformers, or as GGUF for llama.cpp",
    "report": "sum up a workspace in one HTML page",
    "compare": "test whether an edit or a set of flags trains better",
    "sweep": "train many sizes, and fit scaling laws",
}
SETTINGS = {
    "quickstart": "nanochat.cli.quickstart:QuickstartSettings",
    "doctor": "nanochat.cli.cost_verbs:DoctorSettings",
    "plan": "nanochat.costs.plan_flags:PlanSettings",
    "data": "nanochat.ingest.gather:DataSettings",
    "tokenizer": "nanochat.data.train_tokenizer:TokenizerSettings",
    "pack": "nanochat.data.pack:PackSettings",
    "inspect": "nanochat.cli.model_verbs:InspectSettings",
    "fetch": "nanochat.cli.model_verbs:FetchSettings",
    "pretrain": "nanochat.run.settings:PretrainSettings",
    "sft": "nanochat.run.finetune_settings:SFTSettings",
    "rl": "nanochat.run.finetune_settings:RLSettings",
    "dpo": "nanochat.run.finetune_settings:DPOSettings",
    "eval": "nanochat.model_flags:EvalSettings",
    "generate": "nanochat.model_flags:GenerateSettings",
    "chat": "nanochat.model_flags:ChatSettings",
    "serve": "nanochat.model_flags:ServeSettings",
    "import": "nanochat.model_flags:ImportSettings",
    "export": "nanochat.model_flags:ExportSettings",
    "report": "nanochat.cli.cost_verbs:ReportSettings",
    "compare": "nanochat.experiments.experiment_flags:CompareSettings",
    "sweep": "nanochat.experiments.experiment_flags:SweepSettings",
}
MODULES = {  # where a verb's `run_` function is, if not in `model_verbs`
    "quickstart": "quickstart",
    **dict.fromkeys(("plan", "doctor", "report"), "cost_verbs"),
    **dict.fromkeys(("compare", "sweep"), "experiment_verbs"),
}
TRAINING = "pretrain", "sft", "rl", "dpo"  # each is the function of that name in `train/`
LOGGED = "data", "tokenizer", "pack", "fetch", *TRAINING, "eval"  # they work on a workspace
SCORES = {
    "val_bpb": ", val_bpb {:.4f}",
    "core": ", core {:.4f}",
    "val_reward": ", held-out reward {:.3f}",
    "val_accuracy": ", held-out preference accuracy {:.3f}",
}


def usage() -> str:
    verbs = "\n".join(f"  {verb:<11} {summary}" for verb, summary in VERBS.items())
    return f"usage: nanochat VERB [FLAGS]\n\n{verbs}\n\n`nanochat VERB --help` lists a verb's flags."


def settings_of(verb: str) -> type:
    return resolve_name(SETTINGS[verb])


def rewritten(verb: str, flags: list[str]) -> list[str]:
    """Spellings that people type and the parser would not take."""
    if verb in ("data", "doctor"):
        return join_lists(flags, "--source", "--mix", "--include")
    if verb == "compare":
        return attach_values(flags, "--a", "--b", "--both")
    if verb == "sweep":
        return attach_values(flags, "--flags")
    if verb == "eval":
        return respell_eval(flags)
    if verb in TRAINING:
        return respell_upstream(flags)
    return flags


def join_lists(flags: list[str], *names: str) -> list[str]:
    """`--source A --source B` becomes `--source A B`, or the parser would keep only B."""
    others: list[str] = []
    lists: dict[str, list[str]] = {}
    current = others
    for word in flags:
        name, equals, value = word.partition("=")
        if name in names:
            current = lists.setdefault(name, [name])
            current += [value] if equals else []
        else:
            current = others if word.startswith("--") else current
            current.append(word)
    return others + [word for words in lists.values() for word in words]


def attach_values(flags: list[str], *names: str) -> list[str]:
    """`--a --fp8` becomes `--a=--fp8`: the parser takes a value that looks like a flag only when it is attached."""
    words: list[str] = []
    for word in flags:
        if words and words[-1] in names:
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def respell_eval(flags: list[str]) -> list[str]:
    """`--task` is how `rl` spells it, and `--samples` may come without a file."""
    from nanochat.model_flags import NO_FILE

    words = []
    for word, following in pairwise([*flags, "--"]):
        words.append(re.sub(r"^--task(?==|$)", "--tasks", word))
        if word == "--samples" and following.startswith("--"):
            words.append(NO_FILE)
    return words


def respell_upstream(flags: list[str]) -> list[str]:
    """karpathy/nanochat says `--run` for `--wandb`, and `dummy` or -1 for "not given". They are respelled here, and not
    in `scripts/`, because a stopped run must resume under the command that began it."""
    sizes = "num-iterations", "target-flops", "target-param-data-ratio", "total-batch-size"
    unset = {"--run": "dummy", "--wandb": "dummy"} | {f"--{name}": "-1" for name in sizes}
    words: list[str] = []
    for word in attach_values(flags, *unset):
        name, _, value = word.partition("=")
        if unset.get(name) != value:
            words.append(f"--wandb={value}" if name == "--run" else word)
    return words


def parse_flags(verb: str, flags: list[str]) -> Any:
    import tyro

    return tyro.cli(
        settings_of(verb),
        args=rewritten(verb, flags),
        prog=f"nanochat {verb}",
        description=VERBS[verb][0].upper() + VERBS[verb][1:] + ".",
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )


def warn_of_repeats(words: list[str]) -> None:
    """The last one wins, which lets a script's user override its flags. But it must not win in silence."""
    names = Counter(word.partition("=")[0].replace("_", "-") for word in words if word.startswith("--"))
    for name in (name for name, times in names.items() if times > 1):
        say(f"warning: {name} is given more than once, and only the last counts. A list goes after a single flag.")


def run_verb(verb: str, flags: list[str]) -> None:
    start = time.time()  # importing torch is paid for too
    settings = parse_flags(verb, flags)
    warn_of_repeats(rewritten(verb, flags))
    entry = logged(verb, flags, settings, start) if verb in LOGGED else nullcontext()
    if verb == "quickstart":
        entry = as_stages_of(shlex.join(["nanochat", verb, *flags]))
    if verb in (*LOGGED, "report") and getattr(settings, "remote", None):
        entry = mirrored(verb, settings, entry)
    with entry:
        if getattr(settings, "profile", False):
            resolve_name("nanochat.cli.experiment_verbs:run_profile")(settings)
        elif verb in TRAINING:
            run_training(verb, settings)
        else:
            resolve_name(f"nanochat.cli.{MODULES.get(verb, 'model_verbs')}:run_{verb}")(settings)


def run_training(verb: str, settings: Any) -> None:
    result = resolve_name(f"nanochat.train.{verb}:{verb}")(settings)
    scores = "".join(form.format(result.summary[key]) for key, form in SCORES.items() if key in result.summary)
    if is_main_process():
        print(f"{result.model_path}: trained for {duration(result.summary['training_seconds'])}{scores}")
    if verb == "sft":
        from nanochat.run.forgetting import table_of

        if table := table_of(result.metrics):
            print_table(table[0], table[1:])
