"""`nanochat export`: a model as a folder that transformers loads, with no need of this package."""

from nanochat.export.settings import ExportSettings


def main(settings: ExportSettings) -> None:
    from nanochat.export.folder import export

    export(settings)
