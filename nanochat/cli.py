"""The table of verbs. Only the chosen verb's module is imported, so `--help` does not wait for torch."""

import importlib
import os
import sys

from nanochat.runtime.errors import RunError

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


def run(verb: str, flags: list[str]) -> None:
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


def main(arguments: list[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if "--" in arguments[:2]:  # it hides our flags from torchrun, which may pass it on
        arguments.remove("--")
    if not arguments or arguments[0] in ("-h", "--help"):
        print(usage())
        return
    verb, *flags = arguments
    if verb not in VERBS:
        print(f"error: there is no verb {verb!r}.\n\n{usage()}", file=sys.stderr)
        sys.exit(2)
    try:
        run(verb, flags)
    except RunError as error:
        if not error.echo:
            print(f"{error.label}: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except BrokenPipeError:  # `nanochat generate | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:  # a full disk or a forbidden folder is no bug of ours: spare the traceback
        if error.errno is None:
            raise
        print(f"error: {error}. Mend that and run the same command again.", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command again to go on.", file=sys.stderr)
        sys.exit(130)
